"""A batch that requests join and leave, against a plain pass."""

from dataclasses import replace

import pytest

from probestack.engine.open_batch import OpenBatch
from probestack.engine.requests import Request, StopCriteria
from tests.support.engine import as_letters, assert_equals_plain_pass, make_engine, random_prompts
from tests.support.plain import load_plain


@pytest.mark.parametrize("backend", ["packed", "stock"])
def test_requests_join_and_leave_without_disturbing_the_others(tiny_model, backend):
    stop = StopCriteria(6, frozenset(), (), as_letters)
    engine = make_engine(tiny_model, stop_criteria=stop, backend=backend)
    prompts = random_prompts(6)
    batch = OpenBatch.after(engine, prompts[0][:13])
    assert all(batch.suits(Request(prompt)) for prompt in prompts)
    assert batch.suits(Request([1] * 20)) == (backend == "stock")
    limits = [6, 9, 3, 6, 2, 6]
    stops = [replace(stop, max_new_tokens=limit) for limit in limits]
    tickets = [batch.add(Request(prompts[n]), stops[n]) for n in range(3)]
    batch.step()
    tickets += [batch.add(Request(prompts[n]), stops[n]) for n in range(3, 6)]
    batch.withdraw(tickets[0])
    batch.withdraw(tickets[3])
    batch.step()
    assert len(dict(batch.growing_answers())[tickets[1]].ids) == 2
    kept = [1, 2, 4, 5]
    while any(tickets[n].n_open for n in kept):
        batch.step()
    generation = batch.generation([tickets[n] for n in kept])
    assert [len(answer.ids) for answer in generation.answers] == [limits[n] for n in kept]
    assert_equals_plain_pass(generation, load_plain(tiny_model), [prompts[n] for n in kept])


@pytest.mark.parametrize(
    ("text", "settled"),
    [("ab", "ab"), ("ab\nQ", "ab"), ("ab\nR", "ab\nR"), ("a\ufffd", "a"), ("ax\ufffd", "a")],
)
def test_text_that_may_begin_a_stop_string_or_a_character_is_not_settled(text, settled):
    assert StopCriteria(9, frozenset(), ("\nQ:", "xé"), as_letters).settled(text) == settled

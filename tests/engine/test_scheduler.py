"""One batch across calls, and a cache whose size follows the rows."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from probestack.cluster.worker_state import compute
from probestack.engine.backends.cache import pool_for
from probestack.engine.batch import Batch
from probestack.engine.loop import Engine
from probestack.engine.requests import Budget, Request, StopCriteria
from probestack.engine.strategy import Strategy
from tests.support.engine import as_letters, assert_equals_plain_pass, make_engine, random_prompts
from tests.support.plain import load_plain


def watch_batches(monkeypatch, measure):
    """Return a list that gets a measurement of the batch after each of its passes."""
    forward, seen = Batch.forward, []

    def watched(batch, new_rows):
        logits = forward(batch, new_rows)
        seen.append(measure(batch))
        return logits

    monkeypatch.setattr(Batch, "forward", watched)
    return seen


def shared_engine(folder, n_new_tokens):
    engine = make_engine(
        folder, stop_criteria=StopCriteria(n_new_tokens, frozenset(), (), as_letters)
    )
    return Engine(engine.backend, engine.spec, engine.stop, engine.budget, executor=compute)


def start_second_during_first(engine, first, second, on_rows_done=int):
    """Make two calls from two threads. The first pauses after a step until the second has begun."""
    first_began, second_began = threading.Event(), threading.Event()

    def pause(_):
        first_began.set()
        assert second_began.wait(60)

    def resume(n_done):
        second_began.set()
        on_rows_done(n_done)

    with ThreadPoolExecutor(2) as threads:
        earlier = threads.submit(engine.generate, list(map(Request, first)), on_rows_done=pause)
        assert first_began.wait(60)
        later = threads.submit(engine.generate, list(map(Request, second)), on_rows_done=resume)
    return earlier, later


def test_a_second_call_joins_the_batch_of_the_first(tiny_model, monkeypatch):
    sizes, prompts = watch_batches(monkeypatch, lambda batch: len(batch.rows)), random_prompts(7)
    calls = start_second_during_first(shared_engine(tiny_model, 12), prompts[:3], prompts[3:])
    assert sizes == [3] + [7] * 12 + [4]
    for call, asked in zip(calls, (prompts[:3], prompts[3:]), strict=True):
        assert_equals_plain_pass(call.result(), load_plain(tiny_model), asked)


def test_a_call_with_another_prefix_waits_for_its_own_batch(tiny_model):
    first, second = random_prompts(3, shared=30), random_prompts(3, shared=30, seed=1)
    calls = start_second_during_first(shared_engine(tiny_model, 4), first, second)
    for call, asked in zip(calls, (first, second), strict=True):
        assert_equals_plain_pass(call.result(), load_plain(tiny_model), asked)


def test_a_call_that_finds_no_memory_beside_a_batch_frees_it(tiny_model):
    first, second = random_prompts(3, shared=30), random_prompts(3, shared=50, seed=1)
    engine, failed = shared_engine(tiny_model, 4), []

    def fail_the_second_prefix_once(_, args):
        if args[0].numel() == 50 and not failed:
            failed.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory.")

    engine.model.get_input_embeddings().register_forward_pre_hook(fail_the_second_prefix_once)
    calls = start_second_during_first(engine, first, second)
    assert failed
    for call, asked in zip(calls, (first, second), strict=True):
        assert_equals_plain_pass(call.result(), load_plain(tiny_model), asked)


def test_a_cancelled_call_leaves_the_other_whole(tiny_model):
    prompts = random_prompts(6)
    engine = shared_engine(tiny_model, 8)
    kept, cancelled = start_second_during_first(engine, prompts[:3], prompts[3:], lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cancelled.result()
    assert_equals_plain_pass(kept.result(), load_plain(tiny_model), prompts[:3])


def test_an_engine_works_again_after_a_failed_step(tiny_model):
    class Failing(Strategy):
        def choose(self, batch, logits):
            raise ValueError

    engine, prompts = make_engine(tiny_model), random_prompts(3)
    with pytest.raises(ValueError):  # noqa: PT011
        engine.generate(list(map(Request, prompts)), Failing())
    decoded = engine.generate(list(map(Request, prompts)))
    assert_equals_plain_pass(decoded, load_plain(tiny_model), prompts)


def test_pools_waste_at_most_a_third_of_a_long_slot():
    assert sorted({pool_for(n) for n in range(1, 800)}) == [64, 128, 192, 256, 384, 512, 768, 1024]


def test_rows_that_outgrow_their_pool_move_on_unchanged(tiny_model):
    prompts = [[n, *range(length)] for n, length in enumerate([3, 50, 57, 60, 63, 120, 126, 190])]
    stop = StopCriteria(16, frozenset(range(0, 256, 32)), (), as_letters)
    decoded = make_engine(tiny_model, Budget(rows=5), stop).generate(list(map(Request, prompts)))
    assert len({len(answer.ids) for answer in decoded.answers}) > 1
    assert_equals_plain_pass(decoded, load_plain(tiny_model), prompts)


def test_one_long_prompt_does_not_widen_the_slots_of_short_ones(tiny_model, monkeypatch):
    seen = watch_batches(monkeypatch, lambda batch: (batch.cache.pools.n_bytes, len(batch.rows)))
    engine = make_engine(tiny_model, Budget(prompt_tokens=4096))
    engine.generate([Request([1] * 2000), *map(Request, random_prompts(100))])
    n_bytes, n_rows = max(seen)
    assert n_rows > 80
    assert n_bytes <= engine.backend.cache_bytes(2048) + 150 * engine.backend.cache_bytes(64)


def test_no_more_rows_run_than_the_budget_holds(tiny_model, monkeypatch):
    sizes = watch_batches(monkeypatch, lambda batch: len(batch.rows))
    engine = make_engine(tiny_model)
    row_bytes = engine.backend.cache_bytes(64) + engine.spec.slot_bytes
    engine = make_engine(tiny_model, Budget(slot_bytes=3 * row_bytes + 100))
    engine.generate([Request(prompt) for prompt in random_prompts(20)])
    assert max(sizes) == 3

"""Reading given answers in one pass, against plain transformers and against decoding."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from probestack.engine.choice import CANDIDATES
from probestack.engine.decoders.iti import Iti
from probestack.engine.positions import REDUCTIONS
from probestack.engine.requests import Budget, Request
from tests.support.engine import assert_equals_plain_pass, make_engine, random_prompts
from tests.support.plain import load_plain, plain_pass
from tests.support.tiny import save_tiny_model


@pytest.fixture(scope="module", params=["gpt2", "gemma2"])
def folder(request, tmp_path_factory):
    """Gemma 2 caps its logits after the output head, and has windows."""
    return save_tiny_model(tmp_path_factory.mktemp("model"), request.param)


def passes_of(engine):
    """Return a list that gets the number of tokens in each of the model's passes."""
    sizes = []
    embeddings = engine.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    return sizes


@pytest.mark.parametrize("backend", ["packed", "stock", "stock, without a cache or padding"])
def test_reading_equals_a_plain_pass(folder, backend):
    assert backend in CANDIDATES
    prompts = random_prompts(7)
    prompts += [prompts[0], prompts[0][:-1], [*prompts[0], 3]]
    answers = [list(range(3 * n, 3 * n + n * n % 23)) for n in range(len(prompts))]
    budget = Budget(prompt_tokens=10, reading_tokens=60)
    read = make_engine(folder, budget, backend=backend).generate(
        list(map(Request, prompts, answers))
    )
    assert [answer.ids for answer in read.answers] == answers
    assert_equals_plain_pass(read, load_plain(folder), prompts)


def test_a_long_answer_takes_one_pass_and_its_logits_come_in_chunks(tiny_model):
    engine, n_logits = make_engine(tiny_model, Budget(prompt_tokens=64)), []
    engine.longest_prefix, passes = 0, passes_of(engine)
    engine.model.lm_head.register_forward_hook(lambda _, __, out: n_logits.append(out.shape[-2]))
    engine.generate([Request([7] * 100, list(range(200)))])
    assert passes == [300]
    assert (max(n_logits), sum(n_logits)) == (32, 201)


def test_answers_to_one_source_share_its_pass(tiny_model):
    engine = make_engine(tiny_model, Budget(reading_tokens=128))
    passes = passes_of(engine)
    engine.generate([Request([source] * 100, [n] * 20) for n in range(6) for source in (1, 2)])
    assert passes == [99 + 6 * 21] * 2


def test_the_states_of_a_pass_stay_within_the_budget(tiny_model):
    engine = make_engine(tiny_model)
    row_bytes = 4 * engine.spec.width * 20 + engine.spec.slot_bytes
    engine = make_engine(tiny_model, Budget(slot_bytes=2 * row_bytes))
    passes = passes_of(engine)
    engine.generate([Request([n], [n] * 20) for n in range(5)])
    assert passes == [42, 42, 21]


def test_both_contrast_endings_share_one_pass(folder):
    endings = {"contrast_yes": [5, 6], "contrast_no": [5, 7, 8]}
    engine = make_engine(folder, positions=("max", *endings), endings=endings)
    prompts, plain, passes = random_prompts(3), load_plain(folder), passes_of(engine)
    read = engine.generate([Request(prompt, [1, 2]) for prompt in prompts])
    assert len(passes) == 3  # They read the prefix, the answers and the endings.
    for name, ending in endings.items():
        expected = [plain_pass(plain, p, [1, 2, *ending])[0]["mlp", "last"] for p in prompts]
        np.testing.assert_allclose(read.activations["mlp", name], expected, atol=2e-4)


@pytest.mark.parametrize("backend", ["packed", "stock"])
def test_a_steered_answer_is_read_with_its_steering(tiny_model, backend):
    engine, prompts = make_engine(tiny_model, backend=backend), random_prompts(6)
    prompts.append([*prompts[0], 4])
    iti = Iti(2, {1: np.ones((4, 8))})
    made = engine.generate(list(map(Request, prompts)), iti)
    read = engine.generate(
        [Request(p, a.ids) for p, a in zip(prompts, made.answers, strict=True)], iti
    )
    for name, values in made.activations.items():
        np.testing.assert_allclose(read.activations[name], values, atol=2e-4)


def test_stored_probabilities_pick_the_least_likely_token(tiny_model):
    engine, request = make_engine(tiny_model), Request([1, 2, 3], [4, 5, 6])
    stored = [replace(request, given_logprobs=np.roll([-9, -1, -1], n).tolist()) for n in (1, 2)]
    read = engine.generate(stored).activations
    np.testing.assert_array_equal(read["mlp", "least_likely"], read["mlp", "tokens"][[0, 4]])


@pytest.mark.parametrize("backend", ["packed", "stock"])
def test_an_answer_whose_states_exceed_the_budget_is_reduced_layer_by_layer(folder, backend):
    positions, prompts = tuple(REDUCTIONS), random_prompts(3)
    requests = [Request(prompt, list(range(40 * n))) for n, prompt in enumerate(prompts)]
    expected = make_engine(folder, backend=backend, positions=positions).generate(requests)
    engine = make_engine(folder, Budget(slot_bytes=1), backend=backend, positions=positions)
    for name, values in engine.generate(requests).activations.items():
        np.testing.assert_allclose(values, expected.activations[name], atol=2e-4)


def test_no_tensor_of_a_pass_has_rows_times_the_longest_row(tiny_model):
    """One long prompt stands among short ones, and many answers share one long source."""

    class Largest(TorchFunctionMode):
        n_elements = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if isinstance(result := func(*args, **kwargs or {}), torch.Tensor):
                self.n_elements = max(self.n_elements, result.numel())
            return result

    requests = [Request([1] * 1500, [n] * 40) for n in range(100)]
    requests += [Request([2, n], [3]) for n in range(100)]
    budget = Budget(reading_tokens=8192)
    engine = make_engine(tiny_model, budget, positions=("max",), components=("mlp",))
    with Largest() as largest:
        engine.generate(requests)
    assert largest.n_elements <= 2**21

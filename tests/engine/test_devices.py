"""The engine on simulated GPUs, where a tensor on the wrong device fails as it would on CUDA."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from probestack.engine.choice import CANDIDATES
from probestack.engine.decoders.base import SkipEarly
from probestack.engine.decoders.cad import Cad
from probestack.engine.decoders.dola import Dola
from probestack.engine.decoders.greedy import Sampling
from probestack.engine.decoders.iti import Iti
from probestack.engine.decoders.opera import Opera
from probestack.engine.requests import Budget, Request, StopCriteria
from probestack.models.architectures import Architecture
from probestack.models.loading import load_weights
from tests.support.devices import CPU, GPUS, SimulatedGpus
from tests.support.engine import END_IDS, as_letters, engine_on, random_prompts
from tests.support.tiny import save_tiny_model

PROMPTS = random_prompts(4)
PLAIN = [Request(prompt) for prompt in PROMPTS]
GIVEN = [Request(prompt, list(range(n))) for n, prompt in enumerate(PROMPTS)]
CALLS = {
    "sampling": (
        lambda: Sampling(1, 20, 0.9),
        [PLAIN[0], replace(PLAIN[0], seed=1), *PLAIN[1:], *GIVEN],
    ),
    "cad": (lambda: Cad(1), [replace(r, unconditional_prompt_ids=r.prompt_ids[5:]) for r in PLAIN]),
    "dola": (lambda: Dola((0, 2), 1.2), PLAIN),
    "iti": (lambda: Iti(1, dict.fromkeys((0, 2), np.ones((4, 8)))), PLAIN + GIVEN),
    "opera": (lambda: Opera(0.01, 2), PLAIN[:2]),
    "skip": (lambda: SkipEarly(lambda states: states["mlp", "prompt_last"][:, 0, 0] > 0), PLAIN),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "mistral")


def on_two_gpus(folder, dtype="float32"):
    model, gpus = load_weights(folder, dtype, CPU), SimulatedGpus()
    Architecture.of(model)
    gpus.spread(model, model.model.layers)
    return model, gpus


def test_the_simulation_refuses_what_cuda_refuses():
    with SimulatedGpus():
        first, second = (torch.ones(2, device=gpu) for gpu in GPUS)
        assert (first + second.to(first.device)).device == GPUS[0]
        for other in second, torch.ones(2):
            with pytest.raises(RuntimeError, match="got tensors on"):
                first + other
        with pytest.raises(TypeError):
            first.numpy()


@pytest.mark.parametrize(
    ("backend", "call"),
    [*(("packed", call) for call in CALLS), ("stock", "sampling"), ("stock", "iti")],
)
def test_a_model_on_two_gpus_gives_what_it_gives_on_a_cpu(folder, backend, call):
    make_decoder, requests = CALLS[call]
    stop = StopCriteria(3, END_IDS, ("ab",), as_letters)

    def run(model):
        engine = engine_on(CANDIDATES[backend](model), Budget(rows=4, prompt_tokens=8), stop)
        return make_decoder().generate(engine, requests, int)

    expected = run(load_weights(folder, "float32", CPU))
    model, gpus = on_two_gpus(folder)
    with gpus:
        found = run(model)
    assert [each.ids for each in found.answers] == [each.ids for each in expected.answers]
    for name, values in expected.activations.items():
        np.testing.assert_allclose(found.activations[name], values, atol=2e-4)


def test_a_step_copies_to_the_host_once_a_kind_and_never_upcasts_the_keys(folder):
    model, gpus = on_two_gpus(folder, "bfloat16")
    prompts = [[n, *range(200)] for n in range(8)]
    stop = StopCriteria(4, frozenset(), (), as_letters)
    steps = []

    def note_step(_):
        steps.append((gpus.n_host_copies, gpus.largest_upcast))
        gpus.n_host_copies = gpus.largest_upcast = 0

    with gpus:
        engine = engine_on(CANDIDATES["packed"](model), Budget(prompt_tokens=4096), stop)
        engine.generate([Request(prompt) for prompt in prompts], on_rows_done=note_step)
    copies, upcasts = zip(*steps[1:], strict=True)
    # They are the new tokens, the states for `tokens`, and at the end the finished rows' values.
    assert copies == (2, 2, 2, 3)
    assert max(upcasts) == len(prompts) * model.config.vocab_size

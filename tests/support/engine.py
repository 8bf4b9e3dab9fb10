"""Build an engine for a tiny model, and prompts for it. Both need only torch and transformers."""

import random
from itertools import pairwise

import numpy as np
import torch

from probestack.engine.capture import CaptureSpec
from probestack.engine.choice import CANDIDATES
from probestack.engine.loop import Engine
from probestack.engine.positions import REDUCTIONS
from probestack.engine.requests import Budget, StopCriteria
from probestack.engine.runner import prepare_model
from probestack.models.loading import best_device, load_weights
from probestack.sites import TOKENS
from tests.support.plain import plain_pass

COMPONENTS = ("residual", "mlp", "attention")
# One token in eight ends an answer, so that empty, short and cut-off answers all occur.
END_IDS = frozenset(range(0, 256, 8))
MAX_NEW_TOKENS = 6


def as_letters(ids):
    return "".join("abc"[token % 3] for token in ids)


def load_tiny(folder, dtype="float32"):
    # By way of the CPU, since loading straight onto a GPU takes the package accelerate.
    return prepare_model(load_weights(folder, dtype, torch.device("cpu")).to(best_device()))


def make_engine(
    folder, budget=None, stop_criteria=None, dtype="float32", backend="packed", **subset
):
    """Build an engine on one back end, without the check that would choose another."""
    return engine_on(CANDIDATES[backend](load_tiny(folder, dtype)), budget, stop_criteria, **subset)


def engine_on(backend, budget=None, stop_criteria=None, **subset):
    everything = {
        "components": COMPONENTS,
        "positions": (*(name for name, each in REDUCTIONS.items() if each.advance), TOKENS),
        "layers": tuple(range(backend.architecture.n_layers)),
    }
    stop_criteria = stop_criteria or StopCriteria(MAX_NEW_TOKENS, END_IDS, (), as_letters)
    spec = CaptureSpec(backend.architecture, **everything | subset)
    return Engine(backend, spec, stop_criteria, budget or Budget())


def random_prompts(n, shared=13, seed=0):
    draw = random.Random(seed)
    prefix = draw.choices(range(256), k=shared)
    return [prefix + draw.choices(range(256), k=draw.randint(1, 15)) for _ in range(n)]


def assert_equals_plain_pass(decoded, plain, prompts, only_tokens=False):
    offsets = np.cumsum([0, *(len(answer.ids) for answer in decoded.answers)])
    for row, (start, stop) in enumerate(pairwise(offsets)):
        answer = decoded.answers[row]
        arrays, logprobs, entropies = plain_pass(plain, prompts[row], answer.ids)
        np.testing.assert_allclose(answer.logprobs, logprobs, atol=1e-4)
        np.testing.assert_allclose(answer.entropies, entropies, atol=1e-4)
        if only_tokens:
            continue
        assert decoded.activations.keys() == arrays.keys()
        for site, expected in arrays.items():
            rows = slice(start, stop) if site[1] == "tokens" else row
            np.testing.assert_allclose(
                decoded.activations[site][rows], expected, atol=2e-4, rtol=1e-4, err_msg=str(site)
            )

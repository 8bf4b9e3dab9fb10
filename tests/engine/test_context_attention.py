"""Each head's attention on the context, against the eager attention weights of transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from probestack.engine.backends import context
from probestack.engine.requests import Budget, Request
from probestack.models.architectures import Architecture
from tests.engine.test_reading import passes_of
from tests.support.engine import make_engine, random_prompts
from tests.support.plain import load_plain, plain_context_attention, plain_pass
from tests.support.shrink import save_shrunk_model
from tests.support.tiny import save_tiny_model

SITES = {"components": ("residual", "context_attention"), "positions": ("max", "tokens")}
TOKENS = "context_attention", "tokens"


def requests_with_contexts():
    """The contexts lie in the shared prefix, after it and across its end, and one is empty."""
    prompts = random_prompts(4, seed=1)
    prompts += [prompts[0], [*prompts[0], 3]]
    contexts = [range(2, 9), range(10, len(prompts[1])), range(0), range(13, 14), range(2, 9)]
    return [
        Request(prompt, list(range(n, n + 11 * n % 23)), context=own)
        for n, (prompt, own) in enumerate(zip(prompts, [*contexts, range(14)], strict=True))
    ]


def expected_for(plain, requests):
    rows = [plain_context_attention(plain, r.prompt_ids, r.given_ids, r.context) for r in requests]
    return np.concatenate([row[1:] for row in rows]), np.stack([row.max(0) for row in rows])


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "gemma2", "gpt_oss", "lfm2"])
def test_mass_and_peak_equal_the_eager_weights(name, tmp_path, monkeypatch):
    """They have a scale by layer, windows, a soft cap, sinks, and layers without attention."""
    (save_shrunk_model if name in ("gpt_oss", "lfm2") else save_tiny_model)(tmp_path, name)
    monkeypatch.setattr(context, "_SCORES_ON_CPU", 1)
    monkeypatch.setattr(context, "_FEWEST_QUERIES", 5)
    requests, plain = requests_with_contexts(), load_plain(tmp_path)
    tokens, maxima = expected_for(plain, requests)
    for backend in ["stock"] if name == "lfm2" else ["packed", "stock"]:
        found = make_engine(tmp_path, backend=backend, **SITES).generate(requests).activations
        np.testing.assert_allclose(found[TOKENS], tokens, atol=1e-3)
        np.testing.assert_allclose(found["context_attention", "max"], maxima, atol=1e-3)
        alone = make_engine(tmp_path, backend=backend, components=("residual",)).generate(requests)
        for position in "max", "tokens":
            site = "residual", position
            np.testing.assert_allclose(found[site], alone.activations[site], atol=1e-3)


@pytest.mark.parametrize("backend", ["packed", "stock"])
def test_half_precision_and_a_lone_prompt_give_nearly_the_same(tiny_model, backend):
    requests = requests_with_contexts()[1:2]
    engine = make_engine(tiny_model, dtype="bfloat16", backend=backend, **SITES)
    expected, _ = expected_for(load_plain(tiny_model), requests)
    assert np.abs(engine.generate(requests).activations[TOKENS] - expected).mean() < 0.05


@pytest.mark.parametrize("backend", ["packed", "stock"])
def test_a_generated_answer_is_read_again_without_logits(tiny_model, backend):
    engine = make_engine(tiny_model, backend=backend, **SITES)
    requests = [replace(each, given_ids=None) for each in requests_with_contexts()]
    made = engine.generate(requests)
    given = [replace(r, given_ids=a.ids) for r, a in zip(requests, made.answers, strict=True)]
    expected, _ = expected_for(load_plain(tiny_model), given)
    np.testing.assert_allclose(made.activations[TOKENS], expected, atol=1e-3)


def test_reading_states_stops_at_the_last_layer_that_is_captured(tiny_model):
    layers = {"layers": (0,), "component_layers": {"context_attention": (0, 1)}}
    engine, requests, ran = make_engine(tiny_model, **SITES, **layers), requests_with_contexts(), []
    engine.longest_prefix, plain = 0, load_plain(tiny_model)
    for module in *engine.model.model.layers, engine.model.lm_head:
        module.register_forward_pre_hook(lambda module, _: ran.append(module))
    found = engine.read_states(requests)
    assert ran == list(engine.model.model.layers[:2])
    np.testing.assert_allclose(found[TOKENS], expected_for(plain, requests)[0][:, :2], atol=1e-3)
    states = [plain_pass(plain, r.prompt_ids, r.given_ids)[0]["residual", "max"] for r in requests]
    np.testing.assert_allclose(found["residual", "max"], np.stack(states)[:, :1], atol=1e-3)


def test_answers_longer_than_their_source_share_a_source_longer_than_a_pass(tiny_model):
    engine = make_engine(tiny_model, Budget(reading_tokens=128), **SITES)
    passes = passes_of(engine)
    sources = [1] * 600, [2] * 140
    engine.generate([Request(source, [n] * 150) for n in range(3) for source in sources])
    assert passes == [len(source) - 1 + 3 * 151 for source in sources]


def test_a_model_outside_the_attention_interface_lacks_it(tmp_path):
    save_shrunk_model(tmp_path, "bloom")
    with torch.inference_mode():
        architecture = Architecture.of(load_plain(tmp_path))
    assert "context_attention" not in architecture.components
    assert "a way of its own" in architecture.missing["context_attention"]

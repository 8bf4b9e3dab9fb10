"""Linear layers whose weights are prepacked, against torch's plain ones."""

import numpy as np
import pytest
import torch

from probestack.engine.backends.packed import PackedBackend
from probestack.engine.requests import Request
from probestack.models.loading import load_weights
from probestack.models.prepacking import can_prepack, prepack_linear_layers
from tests.support.engine import engine_on, random_prompts
from tests.support.tiny import CONFIGS, save_tiny_model


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("float32", 3e-5)])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_gives_what_it_gave(name, dtype, tolerance, tmp_path):
    model = load_weights(save_tiny_model(tmp_path, name), dtype, torch.device("cpu"))
    engine = engine_on(PackedBackend(model))
    if not can_prepack(engine.model):
        pytest.skip("nothing is prepacked for this dtype on this processor")
    requests = [Request(prompt, given_ids=[3, 4]) for prompt in random_prompts(6)]
    plain = engine.generate(requests)
    prepack_linear_layers(engine.model, min_weights=0)
    assert torch.nn.Linear not in map(type, engine.model.modules())
    prepacked = engine.capturing(engine.spec).generate(requests)
    for component in engine.spec.components:
        ours, theirs = (each.activations[component, "tokens"] for each in (prepacked, plain))
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())
    ours, theirs = ([answer.logprobs for answer in each.answers] for each in (prepacked, plain))
    np.testing.assert_allclose(ours, theirs, atol=tolerance * 10 / 3)


@pytest.mark.parametrize("stored_as", [torch.bfloat16, torch.float32])
def test_float32_weights_keep_every_bit(stored_as):
    layers = torch.nn.Sequential(torch.nn.Linear(40, 33, bias=False))
    weight = layers[0].weight.data = torch.randn(33, 40).to(stored_as).float()
    prepack_linear_layers(layers, min_weights=0)
    with torch.inference_mode():
        assert torch.equal(layers(torch.eye(40)), weight.T)

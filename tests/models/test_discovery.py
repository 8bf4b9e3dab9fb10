"""The sites that a trial pass finds, in models of their real size and without any weights."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from probestack.errors import ModelError
from probestack.models.architectures import Architecture
from tests.support.tiny import CONFIGS

NORMALISED = "post_feedforward_layernorm", "self_attn.o_proj"
RELEASE_1_MODULES = {
    "gemma2": NORMALISED,
    "gemma3": NORMALISED,
    "gemma3_text": NORMALISED,
    "gpt2": ("mlp", "attn.c_proj"),
    "gpt_neox": ("mlp", "attention.dense"),
    "olmo2": NORMALISED,
    "opt": ("fc2", "self_attn.out_proj"),
}


def architecture_of(model_type, **settings):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    return Architecture.of(model)


@pytest.mark.parametrize("name", CONFIGS)
def test_release_1s_families_are_read_where_it_read_them(name):
    model_type, settings = CONFIGS[name]
    architecture = architecture_of(model_type, **settings)
    expected = RELEASE_1_MODULES.get(model_type, ("mlp", "self_attn.o_proj"))
    for layer, block in enumerate(architecture.block_inputs):
        for component, module in zip(("mlp", "attention"), expected, strict=True):
            (tap,) = architecture.at(component, layer).taps
            assert tap.module == f"{block.module}.{module}"


def test_a_layer_of_a_huge_model_is_described_without_its_memory():
    """Each of DeepSeek-V3's expert layers has 11 billion weights."""
    architecture = architecture_of("deepseek_v3", num_hidden_layers=4)
    shapes = {name: architecture.padded_shape(name) for name in architecture.components}
    assert shapes == {
        "residual": (7168,),
        "mlp": (7168,),
        "attention": (128, 128),
        "context_attention": (128, 2),
    }


def test_a_recurrent_layer_has_no_heads():
    architecture = architecture_of("qwen3_5_text", num_hidden_layers=8)
    assert [n for n in range(8) if architecture.at("attention", n)] == [3, 7]
    assert architecture.mixes_without_attention


def test_a_bidirectional_model_is_refused():
    with pytest.raises(ModelError, match="both directions"):
        architecture_of("gemma3_text", use_bidirectional_attention=True)


def test_longrope_is_held_to_the_length_where_rows_do_not_affect_each_other():
    factors = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    architecture = architecture_of(
        "phi3",
        num_hidden_layers=2,
        max_position_embeddings=131072,
        original_max_position_embeddings=4096,
        rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors},
    )
    assert architecture.context_tokens == 4096

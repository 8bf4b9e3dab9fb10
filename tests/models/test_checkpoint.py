"""A checkpoint must hold exactly the weights that the model uses, apart from harmless extras."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForSequenceClassification

from probestack.errors import ModelError
from probestack.models.loading import load_weights
from probestack.models.pair_classifier import PairClassifier
from probestack.models.source import ModelSource
from tests.support.tiny import COMMON, save_tiny_model, tiny_tokenizer


def edit_weights(folder, added=(), removed=()):
    weights = load_file(folder / "model.safetensors") | {key: torch.ones(1) for key in added}
    kept = {key: value for key, value in weights.items() if key not in removed}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def load(folder):
    return load_weights(folder, "float32", torch.device("cpu"), "eager")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("llama", "model.layers.0.mlp.up_proj.weight_scale_inv"),
        ("llama", "model.layers.1.self_attn.q_proj.input_quantizer._amax"),
        ("llama", "model.layers.1.self_attn.q_proj.bias"),
        ("llama", "model.layers.3.input_layernorm.weight"),
        ("llama", "model.layers.1.mlp.score.weight"),
        ("llama", "lm_head.weight_scale"),
        ("qwen3_moe", "model.layers.1.mlp.experts.0.up_proj.weight_scale"),
        # Transformers leaves this one out of its own report.
        ("gpt2", "transformer.h.1.attn.c_attn.bias_scale"),
    ],
)
def test_a_weight_that_the_model_would_ignore_is_refused_by_name(tmp_path, name, key):
    with pytest.raises(ModelError, match=f"include {re.escape(key)}, which .* would ignore"):
        load(edit_weights(save_tiny_model(tmp_path, name), [key]))


HARMLESS = {
    "llama": [
        "vision_tower.encoder.layers.0.mlp.fc1.weight_scale",
        "model.audio_tower.conv1.weight",
        "model.mm_projector.0.weight",
        "multi_modal_projector.linear_1.bias",
        "mtp.layers.0.mlp.up_proj.weight",
        "model.mtp_layers.0.input_proj.weight",
        "v_head.summary.weight",
        "score.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
    ],
    "gpt2": ["transformer.h.0.attn.bias", "h.1.attn.masked_bias"],
    "gpt_neox": ["gpt_neox.layers.0.attention.bias", "gpt_neox.layers.0.attention.masked_bias"],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_towers_heads_and_old_buffers_are_allowed(tmp_path, name):
    ids = torch.tensor([[1, 2, 3]])
    expected = load(save_tiny_model(tmp_path / "plain", name))(ids).logits
    folder = edit_weights(save_tiny_model(tmp_path / "extra", name), HARMLESS[name])
    assert load(folder)(ids).logits.equal(expected)


def test_a_hidden_weight_is_found_in_the_older_file_format(tmp_path):
    path = edit_weights(save_tiny_model(tmp_path, "gpt2"), ["h.0.attn.c_attn.bias_scale"])
    torch.save(load_file(path / "model.safetensors"), path / "pytorch_model.bin")
    (path / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"include h\.0\.attn\.c_attn\.bias_scale, which"):
        load(path)


def test_a_wrong_shape_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"model\.norm\.weight is \[1\], not \[32\]"):
        load(edit_weights(save_tiny_model(tmp_path), ["model.norm.weight"]))


def test_a_pair_classifier_is_checked_too(tmp_path):
    def logits():
        return PairClassifier(ModelSource(str(tmp_path), "sha256:")).logits([("a", "b")])

    config = AutoConfig.for_model("roberta", **COMMON)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    edit_weights(tmp_path, ["roberta.pooler.dense.weight", "lm_head.bias"])
    assert logits().shape == (1, 2)
    edit_weights(tmp_path, removed=["classifier.out_proj.weight"])
    with pytest.raises(ModelError, match=r"lack classifier\.out_proj\.weight"):
        logits()
    edit_weights(tmp_path, ["classifier.dense.weight_scale"])
    with pytest.raises(ModelError, match="would ignore"):
        logits()

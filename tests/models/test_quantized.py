"""Checkpoints that are really quantised, on the CPU, against transformers' own pass over a row."""

import shutil

import numpy as np
import peft
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from probestack import open_store
from probestack.config.extract import ModelConfig
from probestack.errors import ModelError
from probestack.models.loading import load_causal_model
from probestack.models.quantization import describe_quantization
from probestack.models.source import find_model
from probestack.store.snapshot import Snapshot
from tests.support.adapters import logits_of, save_adapter
from tests.support.hub_cache import edit_json
from tests.support.stores import extract_here, questions
from tests.support.tiny import save_tiny_model, tiny_tokenizer

BLOCK = 32


def with_bitsandbytes(**settings):
    def save(base, folder):
        config = BitsAndBytesConfig(**settings)
        model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config)
        model.save_pretrained(folder)

    return save


def with_compressed_tensors(base, folder):
    """Round the weights to four bits with a scale for each row, and pack them."""
    model = AutoModelForCausalLM.from_pretrained(base)
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "channel"}}
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        layer.weight_scale.data = layer.weight.abs().amax(1, keepdim=True) / 7
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


def with_fp8(base, folder):
    """Round the weights to FP8 with a scale for each block, as DeepSeek and Qwen publish theirs."""
    shutil.copytree(base, folder)
    weights = load_file(folder / "model.safetensors")
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        blocks = weights[key].unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[key] = (blocks / scales).reshape(weights[key].shape).to(torch.float8_e4m3fn)
        weights[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    edit_json(folder / "config.json", quantization_config=settings)


NF4 = "bitsandbytes nf4"
METHODS = {
    NF4: with_bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    # With a threshold, the columns that are kept in 16 bits depend on all the tokens in a batch.
    "bitsandbytes int8": with_bitsandbytes(load_in_8bit=True, llm_int8_threshold=0.0),
    "compressed-tensors pack-quantized": with_compressed_tensors,
    "fp8": with_fp8,
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    base = save_tiny_model(folder / "base", hidden_size=64, intermediate_size=128)
    for method, save in METHODS.items():
        save(base, folder / method)
        tiny_tokenizer().save_pretrained(folder / method)
    return folder


def load(folder, dtype="float32"):
    return load_causal_model(find_model(ModelConfig(name=folder), None), dtype, torch.device("cpu"))


def tolerance_of(method):
    """Bitsandbytes rounds the activations too, which magnifies the least difference in them."""
    return 0.05 if method.startswith("bitsandbytes") else 2e-3


def assert_store_equals(model, store, tolerance):
    """Compare the log-probabilities, and the second block's output, with a pass over each row."""
    opened = open_store(store)
    states = opened.activations("residual", "last", layer=1)
    for row, state in zip(opened.samples().iter_rows(named=True), states, strict=True):
        ids, answer = torch.tensor([row["prompt_ids"] + row["response_ids"]]), row["response_ids"]
        with torch.no_grad():
            output = model(ids, output_hidden_states=True)
        logprobs = output.logits[0, -len(answer) - 1 : -1].log_softmax(-1)
        close = {"atol": tolerance, "rtol": tolerance}
        np.testing.assert_allclose(
            row["token_logprobs"], logprobs[range(len(answer)), answer], **close
        )
        np.testing.assert_allclose(state, output.hidden_states[2][0, -1], **close)


@pytest.mark.parametrize("method", METHODS)
def test_a_store_equals_transformers_pass_and_names_the_method(checkpoints, tmp_path, method):
    extract_here(checkpoints / method, questions(4), tmp_path / "store", shots=0)
    plain = AutoModelForCausalLM.from_pretrained(checkpoints / method, dtype=torch.float32)
    assert_store_equals(plain, tmp_path / "store", tolerance_of(method))
    assert Snapshot.open(tmp_path / "store").manifest.recipe.model.quantization == method
    assert (logits_of(plain) - logits_of(load(checkpoints / "base"))).abs().max() > 0.1


@pytest.mark.parametrize("method", METHODS)
def test_the_dtype_applies_to_all_that_is_not_quantised(checkpoints, tmp_path, method):
    assert logits_of(load(checkpoints / method, "bfloat16")).dtype == torch.bfloat16
    extract_here(checkpoints / method, questions(2), tmp_path / "store", shots=0, dtype="bfloat16")
    assert_store_equals(load(checkpoints / method), tmp_path / "store", tolerance=1)


@pytest.mark.parametrize("method", [NF4, "compressed-tensors pack-quantized"])
def test_an_adapter_on_a_quantised_base_is_not_rounded(checkpoints, tmp_path, method):
    config = peft.LoraConfig(target_modules="all-linear")
    trained = save_adapter(checkpoints / method, tmp_path / "adapter", config, scale=0.05)
    extract_here(tmp_path / "adapter", questions(4), tmp_path / "store", shots=0)
    assert_store_equals(trained, tmp_path / "store", tolerance_of(method))
    recipe = Snapshot.open(tmp_path / "store").manifest.recipe.model
    assert (recipe.quantization, recipe.adapter[:8]) == (method, "@sha256:")


@pytest.mark.parametrize("method", METHODS)
def test_a_scale_that_the_method_ignores_is_refused(checkpoints, tmp_path, method):
    path = shutil.copytree(checkpoints / method, tmp_path / "model") / "model.safetensors"
    extra = {"model.layers.0.mlp.up_proj.pre_quant_scale": torch.ones(1)}
    save_file(load_file(path) | extra, path, {"format": "pt"})
    with pytest.raises(ModelError, match=r"include .*pre_quant_scale, which .* would ignore"):
        load(path.parent)


@pytest.mark.parametrize(
    ("settings", "description", "message"),
    [
        ({"quant_method": "modelopt"}, "modelopt", "'modelopt', which transformers does not load"),
        ({"bits": 4, "group_size": 64}, "unknown 4-bit", "which transformers does not load"),
        ({"quant_method": "aqlm"}, "aqlm", r"by aqlm, which needs another package \(.*aqlm"),
        ({"load_in_4bit": True}, "bitsandbytes fp4", "its extra 'quantization'"),
    ],
)
def test_a_method_that_cannot_load_is_refused_before_a_store_is_made(
    tmp_path, monkeypatch, settings, description, message
):
    is_installed = "transformers.quantizers.quantizer_bnb_4bit.is_bitsandbytes_available"
    monkeypatch.setattr(is_installed, lambda: False)
    model = save_tiny_model(tmp_path / "model")
    edit_json(model / "config.json", quantization_config=settings)
    assert describe_quantization(model) == description
    with pytest.raises(ModelError, match=message):
        extract_here(model, questions(2), tmp_path / "store", shots=0)
    assert not (tmp_path / "store").exists()


def test_a_gguf_file_is_refused_by_name():
    with pytest.raises(ModelError, match="is a GGUF file"):
        find_model(ModelConfig(name="models/small-q4.gguf"), None)

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from probestack import open_store
from probestack.errors import DataError, ModelError, StoreError
from tests.support.plain import load_plain, plain_generate, plain_pass
from tests.support.stores import extract_here, questions
from tests.support.tiny import END, save_tiny_model


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def scale_weight(model, name, factor):
    weights = load_file(model / "model.safetensors")
    weights[name] = weights[name] * factor
    save_file(weights, model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "t5"}, "not a causal language model: its type, 't5', is an encoder-dec"),
        ({"model_type": "vit"}, "not a causal language model: its type, 'vit'"),
        ({"model_type": "somebodys_own"}, "'somebodys_own', which transformers .* does not know"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}, "--trust-remote-code"),
        ({"hidden_size": "wide"}, r"Cannot read the config\.json .*hidden_size"),
    ],
)
def test_another_architecture_is_refused_by_name_before_any_work(
    model, tmp_path, settings, message
):
    edit_json(model / "config.json", **settings)
    with pytest.raises(ModelError, match=message):
        extract_here(model, questions(20), tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("config.json", "no config.json"),
        ("tokenizer*", "tokenizer"),
        ("*.safetensors", "no weights"),
    ],
)
def test_an_incomplete_folder_is_named(model, tmp_path, lost, message):
    for path in model.glob(lost):
        path.unlink()
    with pytest.raises(ModelError, match=message):
        extract_here(model, questions(20), tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_weights_that_lack_a_tensor_are_not_filled_at_random(model, tmp_path):
    weights = load_file(model / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=r"model\.layers\.1\.mlp\.up_proj"):
        extract_here(model, questions(20), tmp_path / "store")


def test_a_folder_is_known_by_its_contents_and_not_its_path(model, tmp_path):
    extract_here(model, questions(20), tmp_path / "store")
    moved = model.rename(tmp_path / "moved")
    (moved / "eval_results.json").write_text("{}")
    assert extract_here(moved, questions(20), tmp_path / "store").n_missing == 0
    scale_weight(moved, "model.norm.weight", 2)
    with pytest.raises(StoreError, match=r"model\.revision"):
        extract_here(moved, questions(20), tmp_path / "store")


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_every_end_token_counts_and_sampling_defaults_do_not(name, tmp_path):
    """Traps 6 and 9."""
    model = save_tiny_model(tmp_path / "model", name)
    plain, ends = load_plain(model), [END, *range(0, 256, 4)]
    sampling = {"do_sample": True, "temperature": 3.0, "repetition_penalty": 5.0}
    edit_json(model / "generation_config.json", eos_token_id=ends, **sampling)
    extract_here(model, questions(30), tmp_path / "store", shots=0, stop=())
    samples = open_store(tmp_path / "store").samples()
    assert "eos" in samples["finish_reason"]
    for prompt, ids in samples.select("prompt_ids", "response_ids").iter_rows():
        assert ids == plain_generate(plain, prompt, 6, ends)


def test_states_are_those_of_the_generated_tokens_and_not_of_their_text(tiny_model, tmp_path):
    """Trap 5: a random model's bytes are not valid text, so would not survive a round trip."""
    extract_here(tiny_model, questions(12), tmp_path, shots=0)
    store, plain = open_store(tmp_path), load_plain(tiny_model)
    assert store.samples()["response"].str.contains("\ufffd").any()
    for row, state in zip(
        store.samples().to_dicts(), store.activations("mlp", "last"), strict=True
    ):
        expected = plain_pass(plain, row["prompt_ids"], row["response_ids"])[0]["mlp", "last"]
        np.testing.assert_allclose(state, expected, rtol=1e-3, atol=1e-4)


def test_an_array_too_large_for_float16_is_stored_wider(model, tmp_path):
    """Trap 8."""
    scale_weight(model, "model.layers.2.mlp.down_proj.weight", 1e6)
    extract_here(model, questions(8), tmp_path / "store", shots=0)
    arrays = json.loads((tmp_path / "store/commits/00000.json").read_text())["arrays"]
    assert (arrays["mlp/last"]["dtype"], arrays["attention/last"]["dtype"]) == (
        "float32",
        "float16",
    )
    values = open_store(tmp_path / "store").activations("mlp", "last")
    assert np.isfinite(values).all()
    assert np.abs(values).max() > torch.finfo(torch.float16).max


def test_a_model_that_overflows_its_dtype_stores_nothing(model, tmp_path):
    scale_weight(model, "model.layers.2.mlp.down_proj.weight", 1e6)
    with pytest.raises(ModelError, match="wider --dtype"):
        extract_here(model, questions(8), tmp_path / "store", shots=0, dtype="float16", layers=[0])
    assert not list(tmp_path.glob("store/shards/*")) + list(tmp_path.glob("store/commits/*"))


def test_a_row_past_the_context_is_named_and_one_that_just_fits_is_not(tmp_path):
    """Trap 9. The tiny tokenizer has one token a byte, and a start token."""
    model = save_tiny_model(tmp_path / "model", "gpt2", max_position_embeddings=64)
    settings = {"template": "{question}", "shots": 0, "max_new_tokens": 4, "stop": ()}
    rows = questions(2).with_columns(question=np.array(["x" * 59, "y" * 60]))
    with pytest.raises(DataError, match=r"64 tokens.* rows: q1 \('y+': 61 \+ 4 tokens\);"):
        extract_here(model, rows, tmp_path / "store", **settings)
    assert not (tmp_path / "store").exists()
    extract_here(model, rows[:1], tmp_path / "store", **settings)
    assert open_store(tmp_path / "store").samples()["finish_reason"].to_list() == ["length"]

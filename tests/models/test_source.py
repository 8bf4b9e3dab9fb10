"""Finding a model's files: in a cache while offline, behind a gate, and in Mistral's format."""

import json
import shutil
from base64 import b64encode
from unittest.mock import Mock

import pytest
from huggingface_hub.errors import GatedRepoError
from transformers import AutoModelForCausalLM

from probestack import open_store
from probestack.config.extract import ModelConfig
from probestack.errors import ConfigError, ModelError
from probestack.models.source import find_model, load_tokenizer
from tests.support.hub_cache import publish, use_offline_cache
from tests.support.stores import extract_here, questions
from tests.support.tiny import save_tiny_model, tiny_tokenizer

NAME, COMMIT = "someone/tiny", "a" * 40
NEVER_FETCHED = (
    "pytorch_model.bin.index.json",
    "pytorch_model-00001-of-00002.bin",
    "model.fp16.safetensors",
    "preprocessor_config.json",
    "tokenizer.model",
    "vocab.json",
)


@pytest.fixture
def offline_cache(tiny_model, tmp_path, monkeypatch):
    """Cache a sharded model as transformers does, with a listing of the whole repository."""
    use_offline_cache(tmp_path / "cache", monkeypatch)
    model = tmp_path / "sharded"
    AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained(model, max_shard_size="80KB")
    tiny_tokenizer().save_pretrained(model)
    return publish(model, NAME, COMMIT, tmp_path / "cache", NEVER_FETCHED)


def test_a_model_that_transformers_cached_loads_offline(offline_cache, tmp_path):
    plan = extract_here(NAME, questions(2), tmp_path / "store", shots=0)
    assert (plan.source.revision, len(open_store(tmp_path / "store"))) == (COMMIT, 2)


@pytest.mark.parametrize("lost", ["tokenizer_config.json", "model-00002-*"])
def test_a_cache_without_a_needed_file_is_refused(offline_cache, lost):
    next(offline_cache.glob(lost)).unlink()
    with pytest.raises(ModelError, match="cannot be fetched"):
        find_model(ModelConfig(name=NAME), None).weights_folder()


def test_a_gated_model_says_to_log_in(monkeypatch):
    refusal = GatedRepoError("401 Client Error.", response=Mock(headers={}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=refusal))
    with pytest.raises(ModelError, match=r"is gated; .* log in with `hf auth login`"):
        find_model(ModelConfig(name=NAME), None)


def test_an_unknown_users_home_folder_is_explained():
    with pytest.raises(ConfigError, match="unknown user"):
        find_model(ModelConfig(name="~nobody-here/model"), None)


def test_a_damaged_tokenizer_is_explained(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "tokenizer.json").write_text('{"added_tokens": []}')
    with pytest.raises(ModelError, match="Cannot load the tokenizer"):
        load_tokenizer(find_model(ModelConfig(name=str(model)), None))


def tekken():
    """Return a tekken.json with 20 ids for control tokens, followed by one token for each byte."""
    controls = (
        *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
        *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[PREFIX]", "[SUFFIX]"),
    )
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 276, "default_num_special_tokens": 20}
    return {
        "config": {"pattern": r"\s+|\S+", "version": "v3", **sizes},
        "vocab": [
            {"rank": n, "token_bytes": b64encode(bytes([n])).decode(), "token_str": None}
            for n in range(256)
        ],
        "special_tokens": [
            {"rank": n, "token_str": token, "is_control": True} for n, token in enumerate(controls)
        ],
    }


@pytest.mark.parametrize("chat", [False, True])
def test_a_folder_with_only_mistrals_tokenizer_file(tmp_path, chat):
    model = save_tiny_model(tmp_path / "model", "mistral", vocab_size=276)
    for path in model.glob("tokenizer*"):
        path.unlink()
    (model / "tekken.json").write_text(json.dumps(tekken()))
    if chat:
        template = "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]"
        (model / "chat_template.jinja").write_text(template)
    extract_here(model, questions(1), tmp_path / "store", shots=0, template="{question}")
    text = [20 + byte for byte in questions(1)["question"][0].encode()]
    expected = [1, 3, *text, 4] if chat else [1, *text]
    assert open_store(tmp_path / "store").samples()["prompt_ids"].to_list() == [expected]

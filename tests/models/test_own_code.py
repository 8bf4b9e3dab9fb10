"""A model's own code runs only when the caller allows it, and is part of the model's identity."""

import json
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch

from probestack import Detector, label_answers
from probestack.cli import main
from probestack.config.extract import ModelConfig
from probestack.detector.export import export_detector
from probestack.errors import ModelError, StoreError
from probestack.models.loading import load_causal_model
from probestack.models.source import find_model, load_tokenizer
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.adapters import logits_of, save_adapter
from tests.support.hub_cache import edit_json, publish, use_offline_cache
from tests.support.stores import assert_same_rows, extract_here, labelled_questions, questions
from tests.support.tiny import save_tiny_model

SETTINGS = {"components": ["residual"], "positions": ["last"], "layers": [2], "shots": 0}
FLAG = "needs its own Python code.*--trust-remote-code"
# This is Llama with twice its embeddings. It leaves a file behind when it is imported.
CODE = """\
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from .constants import FACTOR

Path({marker!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = {model_type!r}


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda _, __, states: FACTOR * states)


class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""
CLASSES = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}


@pytest.fixture(autouse=True)
def _private_modules_and_no_prompt(tmp_path_factory, monkeypatch):
    modules = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.setattr("builtins.input", prompt := Mock(return_value="n"))
    yield
    assert not prompt.called


def save_own_model(folder, model_type="own", **changes):
    save_tiny_model(folder)
    (folder / "own.py").write_text(CODE.format(marker=f"{folder}.ran", model_type=model_type))
    (folder / "constants.py").write_text("FACTOR = 2\n")
    edit_json(folder / "config.json", model_type=model_type, **{"auto_map": CLASSES} | changes)
    return folder


def has_run(folder):
    return Path(f"{folder}.ran").exists()


def find(name, trusted=None, stored=None):
    return find_model(ModelConfig(name=str(name), trust_remote_code=trusted), stored)


def load(source):
    return load_causal_model(source, "float32", torch.device("cpu"))


@pytest.fixture(scope="module")
def doubled(tmp_path_factory):
    """A plain Llama that computes the same as the model with its own code."""
    folder = save_tiny_model(tmp_path_factory.mktemp("doubled"))
    model = load(find(folder))
    model.model.embed_tokens.weight.data *= 2
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "changes", [{}, {"model_type": "llama", "architectures": ["OwnForCausalLM"]}]
)
def test_without_the_flag_nothing_runs_and_no_store_is_made(tmp_path, changes):
    model = save_own_model(tmp_path / "model", **changes)
    with pytest.raises(ModelError, match=FLAG):
        extract_here(model, questions(2), tmp_path / "store", **SETTINGS)
    with pytest.raises(ModelError, match="never run for a helper model"):
        label_answers(["?"], ["a"], ["b"], "judge", model=str(model))
    assert not has_run(model)
    assert not (tmp_path / "store").exists()


def test_neither_a_store_nor_a_detector_gives_consent(tmp_path, doubled, capsys):
    model = save_own_model(tmp_path / "model")
    store, out = tmp_path / "store", tmp_path / "detector"
    rows = labelled_questions(60)
    extract_here(model, rows, store, trust_remote_code=True, **SETTINGS)
    extract_here(doubled, rows, tmp_path / "expected", **SETTINGS)
    assert_same_rows(store, tmp_path / "expected", exactly=False)
    train_probes(store, workers=1)
    export_detector(Snapshot.open(store), str(out))
    with pytest.raises(ModelError, match=FLAG):
        extract_here(model, rows, store, **SETTINGS)
    with pytest.raises(ModelError, match=FLAG):
        Detector.load(out)
    capsys.readouterr()
    main(["ask", str(out), "What is 1 + 1?", "--json", "--trust-remote-code"])
    assert 0 < json.loads(capsys.readouterr().out)[0]["probability"] < 1

    (model / "train.py").write_text("# This is no part of the model.\n")
    assert extract_here(model, rows, store, trust_remote_code=True, **SETTINGS).n_missing == 0
    (model / "constants.py").write_text("FACTOR = 3\n")
    with pytest.raises(StoreError, match=r"model\.revision"):
        extract_here(model, rows, store, trust_remote_code=True, **SETTINGS)
    with pytest.raises(ModelError, match="fit only the same model"):
        Detector.load(out, trust_remote_code=True)


@pytest.mark.parametrize("on_the_hub", [False, True])
def test_a_model_that_transformers_has_adopted_runs_its_code_only_if_asked(
    tmp_path, tiny_model, doubled, monkeypatch, on_the_hub
):
    name = folder = save_own_model(tmp_path / "model", "llama")
    if on_the_hub:
        use_offline_cache(tmp_path / "cache", monkeypatch)
        publish(folder, name := "someone/own", "a" * 40, tmp_path / "cache")
    plain = find(name)
    assert logits_of(load(plain)).equal(logits_of(load(find(tiny_model))))
    assert find(name, True, plain.recipe("float32")) == plain
    assert not has_run(folder)

    own = find(name, True)
    torch.testing.assert_close(logits_of(load(own)), logits_of(load(find(doubled))))
    assert own.revision != plain.revision
    assert find(name, True, own.recipe("float32")) == own
    with pytest.raises(ModelError, match=FLAG):
        find(name, None, own.recipe("float32"))


def test_a_tokenizers_own_code_needs_the_flag_too(tmp_path):
    model = save_own_model(tmp_path / "model", "llama", auto_map={})
    classes = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    edit_json(model / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=classes)
    with pytest.raises(ModelError, match=FLAG):
        find(model)
    assert type(load_tokenizer(find(model, True))).__name__ == "OwnTokenizer"


def test_an_adapters_base_needs_the_flag_too(tmp_path, doubled):
    model, adapter = save_own_model(tmp_path / "model"), tmp_path / "adapter"
    trained = save_adapter(doubled, adapter, peft.LoraConfig(target_modules=["o_proj"]))
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(model))
    with pytest.raises(ModelError, match=FLAG):
        find(adapter)
    found = logits_of(load(find(adapter, True)))
    torch.testing.assert_close(found, logits_of(trained), atol=1e-4, rtol=0)


def test_code_from_another_repository_is_refused(tmp_path):
    model = save_own_model(tmp_path / "model", auto_map={"AutoConfig": "some/one--own.OwnConfig"})
    with pytest.raises(ModelError, match="takes its code from some/one"):
        find(model, True)

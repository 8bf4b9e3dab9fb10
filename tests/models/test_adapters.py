"""PEFT adapters, against peft's own models and against weights that are merged by hand."""

import shutil
from pathlib import Path

import numpy as np
import peft
import polars as pl
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from probestack import Detector, open_store
from probestack.config.extract import ModelConfig
from probestack.detector.export import export_detector
from probestack.errors import ModelError, StoreError
from probestack.models.adapters import ADAPTER_TYPES
from probestack.models.loading import load_causal_model
from probestack.models.revisions import hash_model
from probestack.models.source import find_model, load_tokenizer
from probestack.store.recipe import ModelRecipe
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.adapters import logits_of, save_adapter
from tests.support.hub_cache import edit_json, publish, use_offline_cache
from tests.support.stores import assert_same_rows, extract_here, labelled_questions, questions
from tests.support.tiny import VOCABULARY, save_tiny_model, tiny_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TARGETS = {"target_modules": ["q_proj", "o_proj", "down_proj"]}
FEW_SITES = {"components": ["residual"], "positions": ["last"], "layers": [2], "shots": 0}
ADAPTERS = {
    "lora": peft.LoraConfig(target_modules="all-linear", lora_dropout=0.5),
    "dora": peft.LoraConfig(use_dora=True, use_rslora=True, **TARGETS),
    "lora-with-whole-modules": peft.LoraConfig(modules_to_save=["lm_head", "norm"], **TARGETS),
    "lora-on-tied-embeddings": peft.LoraConfig(target_modules=["embed_tokens"]),
    "lora-on-a-tied-head": peft.LoraConfig(target_modules=["lm_head"]),
    "adalora": peft.AdaLoraConfig(total_step=1, **TARGETS),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "loha": peft.LoHaConfig(**TARGETS),
    "lokr": peft.LoKrConfig(**TARGETS),
    "oft": peft.OFTConfig(oft_block_size=4, **TARGETS),
    "vera": peft.VeraConfig(r=8, **TARGETS),
    "fourierft": peft.FourierFTConfig(n_frequency=20, **TARGETS),
    "hra": peft.HRAConfig(**TARGETS),
    "miss": peft.MissConfig(r=4, **TARGETS),
    "layer-norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "tokens": peft.TrainableTokensConfig(token_indices=[1, 2]),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base") / "tied", tie_word_embeddings=True)


@pytest.fixture
def adapter(base, tmp_path):
    save_adapter(base, tmp_path / "adapter", peft.LoraConfig(**TARGETS))
    return tmp_path / "adapter"


def find(name, stored=None):
    return find_model(ModelConfig(name=str(name)), stored)


def load(name, stored=None):
    return load_causal_model(find(name, stored), "float32", torch.device("cpu"))


def test_a_lora_adapter_gives_the_store_of_its_merged_weights(tmp_path):
    config = peft.LoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM", **TARGETS)
    save_adapter(SMOLLM2, tmp_path / "adapter", config, scale=0.03)
    merged = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    before, factors = logits_of(merged), load_file(tmp_path / "adapter/adapter_model.safetensors")
    for key in (key for key in factors if "lora_A" in key):
        layer = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        change = factors[key.replace("lora_A", "lora_B")] @ factors[key]
        merged.get_submodule(layer).weight.data += change * config.lora_alpha / config.r
    assert (logits_of(merged) - before).abs().max() > 0.5
    merged.save_pretrained(tmp_path / "merged")
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(tmp_path / "merged")

    asked = ["Who wrote Emma?", "What is the capital of Spain?", "Which is the longest river?"]
    rows = pl.DataFrame({"question": asked, "answer": ["Jane Austen", "Madrid", "Nile"]})
    for name in "adapter", "merged":
        extract_here(tmp_path / name, rows, tmp_path / f"{name}-store", shots=1)
    assert_same_rows(tmp_path / "adapter-store", tmp_path / "merged-store", exactly=False)
    model = Snapshot.open(tmp_path / "adapter-store").manifest.recipe.model
    assert model.adapter == f"{SMOLLM2}@{find(SMOLLM2).revision}"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_each_kind_of_adapter_equals_the_model_that_was_trained(base, tmp_path, name):
    trained = logits_of(save_adapter(base, tmp_path, ADAPTERS[name]))
    torch.testing.assert_close(logits_of(load(tmp_path)), trained, atol=1e-4, rtol=1e-4)
    assert (trained - logits_of(load(base))).abs().max() > 0.01


def test_every_allowed_type_is_compared():
    assert {config.peft_type.value for config in ADAPTERS.values()} == set(ADAPTER_TYPES)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_may_add_tokens(tmp_path, tied):
    base, folder = (
        save_tiny_model(tmp_path / "base", tie_word_embeddings=tied),
        tmp_path / "adapter",
    )
    trained = save_adapter(base, folder, peft.LoraConfig(**TARGETS), n_tokens=VOCABULARY + 1)
    (tokenizer := tiny_tokenizer()).add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    ids = torch.tensor([load_tokenizer(find(folder)).encode("a<tool>")])
    assert ids[0, -1] == VOCABULARY
    torch.testing.assert_close(
        logits_of(load(folder), ids), logits_of(trained, ids), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING, which adds virtual tokens"),
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING, which adds virtual tokens"),
        ({"peft_type": "XLORA"}, "XLORA, which is not one of LORA, "),
        ({"peft_type": None}, "is not a PEFT adapter"),
        ({"task_type": "SEQ_CLS"}, "for the task SEQ_CLS"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "sets layer_replication"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone/model"}, "base model .* no model folder /gone/model"),
        ({"base_model_name_or_path": "../adapter"}, "is an adapter too"),
        ({"use_novelty": True}, "use_novelty.*upgrade peft"),
        ({"target_modules": ["q_proj", "o_proj"]}, r"includes .*down_proj.* would ignore"),
        ({"target_modules": ["q_proj", "o_proj", "down_proj", "k_proj"]}, "lacks .*k_proj"),
        ({"target_modules": ["query"]}, "query.* not found"),
        ({"r": 2}, "size mismatch for .*lora_A"),
    ],
)
def test_an_adapter_that_cannot_be_served_exactly_is_refused(adapter, settings, message):
    edit_json(adapter / "adapter_config.json", **settings)
    with pytest.raises(ModelError, match=message):
        load(adapter)


def test_without_peft_the_extra_is_named_before_a_store_is_made(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr("probestack.models.adapters.find_spec", lambda name: None)
    with pytest.raises(ModelError, match="its extra 'adapters'"):
        extract_here(adapter, questions(2), tmp_path / "store", shots=0)
    assert not (tmp_path / "store").exists()


def test_an_adapter_beside_whole_weights_is_refused_unless_a_store_began_without_it(base, adapter):
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    with pytest.raises(ModelError, match="both a whole model and an adapter"):
        find(adapter)
    stored = ModelRecipe(name="adapter", revision=hash_model(adapter), dtype="float32")
    assert logits_of(load(adapter, stored)).equal(logits_of(load(base)))


def test_the_adapter_and_its_base_identify_a_store_and_a_detector(base, adapter, tmp_path):
    rows, store, out = labelled_questions(60), tmp_path / "store", str(tmp_path / "detector")
    extract_here(adapter, rows, store, **FEW_SITES)
    train_probes(store, workers=1)
    export_detector(Snapshot.open(store), out)
    expected = Detector.load(out).score(["What is 1 + 1?"], ["ab"])
    with pytest.raises(ModelError, match="fit only the same model"):
        Detector.load(out, model=base)

    moved = shutil.copytree(base, tmp_path / "moved")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="../moved")
    assert extract_here(adapter, rows, store, **FEW_SITES).n_missing == 0
    np.testing.assert_allclose(Detector.load(out).score(["What is 1 + 1?"], ["ab"]), expected)

    for path in moved / "model.safetensors", adapter / "adapter_model.safetensors":
        original = path.read_bytes()
        save_file({key: 2 * value for key, value in load_file(path).items()}, path)
        with pytest.raises(StoreError, match=r"model\.revision"):
            extract_here(adapter, rows, store, **FEW_SITES)
        with pytest.raises(ModelError, match="fit only the same model"):
            Detector.load(out)
        path.write_bytes(original)


def test_a_store_keeps_the_commits_of_a_hub_adapter_and_its_base(
    base, adapter, tmp_path, monkeypatch
):
    use_offline_cache(cache := tmp_path / "cache", monkeypatch)
    expected = logits_of(load(adapter))
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="someone/base")
    publish(base, "someone/base", "a" * 40, cache)
    publish(adapter, "someone/adapter", "b" * 40, cache)
    extract_here("someone/adapter", questions(2), tmp_path / "store", **FEW_SITES)
    stored = Snapshot.open(tmp_path / "store").manifest.recipe.model
    assert stored.adapter == f"someone/base@{'a' * 40}"

    publish(save_tiny_model(tmp_path / "later", seed=1), "someone/base", "c" * 40, cache)
    assert find("someone/adapter").revision != stored.revision
    extract_here("someone/adapter", questions(4), tmp_path / "store", **FEW_SITES)
    assert len(open_store(tmp_path / "store")) == 4
    assert logits_of(load("someone/adapter", stored)).equal(expected)


def test_the_docs_name_every_allowed_type():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert [kind for kind in ADAPTER_TYPES if f"`{kind}`" not in page] == []

"""Extraction with a model that the caller has loaded."""

import asyncio
import copy
import gc
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from probestack import ProbestackError, ProbestackWarning, open_store
from probestack.engine import runner
from probestack.errors import ModelError, StoreError
from probestack.extract import extract_activations
from probestack.store.snapshot import Snapshot
from tests.support.stores import capture_here, extract_here, questions
from tests.support.tiny import save_tiny_model

ASKED = ["Who wrote Emma?", "Why?", "What is the longest river of all?", "Why?"]
SHORT = {"max_new_tokens": 3, "positions": "prompt_last", "components": "residual"}

pytestmark = pytest.mark.filterwarnings("ignore:.*every generated answer so far")


@pytest.fixture
def model(tiny_model, monkeypatch):
    monkeypatch.setattr("probestack.flows.tasks.prefect_server", None)
    return AutoModelForCausalLM.from_pretrained(tiny_model)


def revision(store):
    return Snapshot.open(store).manifest.recipe.model.revision


def assert_states_of(model, store):
    """Compare with a plain pass over each stored prompt."""
    with torch.no_grad():
        plain = [
            model(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0, -1]
            for ids in store.samples()["prompt_ids"].to_list()
        ]
    found = store.activations("residual", "prompt_last", layer=1)
    np.testing.assert_allclose(found, torch.stack(plain), rtol=2e-3, atol=2e-3)


def state_of(model, tokenizer):
    return {
        "modules": [
            (path, id(each), each.training, [*each._forward_hooks], [*each._forward_pre_hooks])
            for path, each in model.named_modules()
        ],
        "weights": [(id(w), w.dtype, w.requires_grad, w.tolist()) for w in model.parameters()],
        "config": copy.deepcopy((vars(model.config), model.generation_config.to_dict())),
        "tokenizer": (tokenizer.backend_tokenizer.to_str(), tokenizer.padding_side),
        "torch": (torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.get_num_threads()),
    }


def test_a_list_becomes_an_array_in_its_order_inside_an_event_loop(model, tmp_path):
    async def cell():
        return extract_activations(model, ASKED, tmp_path / "s", **SHORT)

    store = asyncio.run(cell())
    assert store.samples()["question"].to_list() == ASKED
    assert_states_of(model, store)
    assert len(extract_activations(model, [*ASKED, "How?"], tmp_path / "s", **SHORT)) == 5
    with pytest.warns(ProbestackWarning, match="not in the order of this list"):
        extract_activations(model, ["How?", *ASKED], tmp_path / "s", **SHORT)


@pytest.mark.parametrize("fault", [None, KeyboardInterrupt, ZeroDivisionError])
def test_the_model_is_left_as_it_was_found(tmp_path, monkeypatch, fault):
    # This family's attention has to be changed, and these layers are large enough to be prepacked.
    folder = save_tiny_model(
        tmp_path / "m", "gemma2", intermediate_size=2048, attention_dropout=0.5
    )
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    model.model.layers[0].eval()
    model.config.output_hidden_states = True
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer(["a", "bb"], padding=True, truncation=True, max_length=2)

    def interrupt(*_):
        # The checks before it are over once the first decoder is built.
        if fault and building.called:
            raise fault

    monkeypatch.setattr(runner, "build_decoder", building := Mock(wraps=runner.build_decoder))
    model.model.layers[1].mlp.register_forward_hook(interrupt)
    before = state_of(model, tokenizer)
    if fault:
        with pytest.raises(fault):
            extract_activations((model, tokenizer), ASKED, tmp_path / "s", samples=1, **SHORT)
    else:
        extract_activations((model, tokenizer), ASKED, tmp_path / "s", samples=1, **SHORT)
        assert not revision(tmp_path / "s").endswith("in-memory")
    assert state_of(model, tokenizer) == before


def test_an_unchanged_model_is_its_checkpoint_and_is_not_kept_alive(tiny_model, tmp_path):
    extract_here(tiny_model, questions(3), tmp_path / "s", shots=0, **SHORT)
    model, tokenizer = (
        each.from_pretrained(tiny_model) for each in (AutoModelForCausalLM, AutoTokenizer)
    )
    tokenizer.pad_token, model.config.use_cache = tokenizer.eos_token, False
    data = questions(5).to_pandas()
    store = extract_activations(model, data, tmp_path / "s", tokenizer=tokenizer, shots=0, **SHORT)
    assert store.samples()["id"].to_list() == list(data["id"])
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def edit_weight(model, tokenizer):
    model.model.layers[0].mlp.down_proj.weight.data[-1, -1] += 3


def steer(model, tokenizer):
    model.model.layers[0].register_forward_hook(lambda module, args, output: output + 1)


def replace_forward(model, tokenizer):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda states, own=mlp.forward: 2 * own(states)


def add_token(model, tokenizer):
    tokenizer.add_tokens(["unused"])


@pytest.mark.parametrize("change", [edit_weight, steer, replace_forward, add_token])
def test_a_changed_model_does_not_pass_for_its_checkpoint(model, tiny_model, tmp_path, change):
    extract_here(tiny_model, questions(2), tmp_path / "old", shots=0, **SHORT)
    change(model, tokenizer := AutoTokenizer.from_pretrained(tiny_model))
    with pytest.raises(StoreError, match=r"model\.revision"):
        extract_activations((model, tokenizer), questions(3), tmp_path / "old", shots=0, **SHORT)
    for n in 1, 2:
        store = extract_activations((model, tokenizer), ASKED[:n], tmp_path / "new", **SHORT)
    assert_states_of(model, store)
    for name, message in (None, "was in memory"), (tiny_model, "only the same model"):
        with pytest.raises(ModelError, match=message):
            capture_here(tmp_path / "new", components="mlp", model=name)


def test_a_changed_model_is_recognised_once_it_is_saved(model, tiny_model, tmp_path):
    edit_weight(model, tokenizer := AutoTokenizer.from_pretrained(tiny_model))
    extract_activations(model, ASKED, tmp_path / "s", **SHORT)
    for each in model, tokenizer:
        each.save_pretrained(tmp_path / "saved")
    capture_here(tmp_path / "s", components="mlp", model=tmp_path / "saved")
    assert open_store(tmp_path / "s").activations("mlp", "prompt_last").shape == (4, 3, 32)


def test_an_adapter_is_neither_merged_nor_taken_for_its_base(model, tmp_path):
    import peft

    lora = peft.LoraConfig(target_modules=["o_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, lora)
    assert_states_of(adapted.eval(), extract_activations(adapted, ASKED, tmp_path / "s", **SHORT))
    assert not model.model.layers[0].mlp.down_proj.merged
    with adapted.disable_adapter(), pytest.raises(StoreError, match=r"model\.revision"):
        extract_activations(adapted, ASKED, tmp_path / "s", **SHORT)


def test_quantised_weights_are_not_reordered_so_their_store_resumes(tmp_path):
    folder = save_tiny_model(tmp_path / "m", hidden_size=64, intermediate_size=128)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, device_map="cpu")
    for n in 1, 2:
        assert len(extract_activations(model, ASKED[:n], tmp_path / "s", **SHORT)) == n
    assert revision(tmp_path / "s").endswith("+in-memory")


def test_what_a_loaded_model_cannot_do_is_refused_before_a_store_is_made(model, tmp_path):
    nameless = AutoModelForCausalLM.from_config(type(model.config)(**model.config.to_diff_dict()))
    for given, settings, message in [
        (model, {"dtype": "bfloat16"}, "is never cast"),
        (model, {"workers": 2}, "runs in this process"),
        (model, {"tokenizer": "gpt2"}, "Expected a transformers tokenizer"),
        (model.model, {}, "not LlamaModel"),
        (None, {}, "not NoneType"),
        (nameless, {}, "pass `tokenizer`"),
        ("a/b", {"tokenizer": object()}, "leave out `tokenizer`"),
    ]:
        with pytest.raises(ProbestackError, match=message):
            extract_activations(given, ASKED, tmp_path / "s", **settings)
    assert not (tmp_path / "s").exists()

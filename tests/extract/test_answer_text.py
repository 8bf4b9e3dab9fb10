"""How white space at the start of an answer, and between its tokens, is stopped at and stored."""

import shutil

import polars as pl
import pytest
import torch

from probestack import open_store
from probestack.engine.decoders.greedy import Sampling
from probestack.extract.decoder_probes import DecoderProbes
from probestack.extract.plan import plan_extraction
from probestack.models.detokenizer import Detokenizer
from probestack.models.source import ModelSource, load_tokenizer
from tests.support.release_1 import begin_like_release_1
from tests.support.stores import extract_here, questions, store_config
from tests.support.tiny import save_sentencepiece_model, tiny_tokenizer


@pytest.fixture(scope="module")
def sentencepiece_model(tmp_path_factory):
    return save_sentencepiece_model(tmp_path_factory.mktemp("sentencepiece"))


def make_model_say(monkeypatch, ids):
    def choose(decoder, batch, logits):
        return torch.tensor([ids[min(row.n_fed, len(ids) - 1)] for row in batch.rows])

    monkeypatch.setattr(Sampling, "choose", choose)


def answers(store):
    return set(open_store(store).samples().select("response", "finish_reason").rows())


def test_a_leading_new_line_ends_an_answer_only_in_a_release_1_store(
    tiny_model, tmp_path, monkeypatch
):
    make_model_say(monkeypatch, tiny_tokenizer().encode("\n \nok\nQ", add_special_tokens=False))
    settings = {"shots": 0, "max_new_tokens": 9}
    new = extract_here(tiny_model, questions(2), tmp_path / "new", **settings)
    assert answers(tmp_path / "new") == {("ok", "stop")}
    assert not any("release 1" in note for note in new.notes)

    config = store_config(tiny_model, questions(2), tmp_path / "old", **settings)
    old = begin_like_release_1(plan_extraction(config))
    grown = extract_here(tiny_model, questions(3), tmp_path / "old", **settings)
    assert answers(tmp_path / "old") == {("", "stop")}
    assert "release 1" in grown.notes[-1]
    assert grown.manifest.fingerprint == old.fingerprint != new.manifest.fingerprint
    assert old.release_1_behaviours == ("leading white space can end an answer",)


@pytest.mark.parametrize("stop", [(), (".", "\nQ:")])
def test_a_recipe_that_neither_change_touches_keeps_its_fingerprint(tiny_model, tmp_path, stop):
    plan = plan_extraction(store_config(tiny_model, questions(2), tmp_path, shots=0, stop=stop))
    assert begin_like_release_1(plan).fingerprint == plan.manifest.fingerprint


def test_probes_of_a_release_1_store_have_the_same_prompt(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    plan = plan_extraction(store_config(model, questions(2), tmp_path / "store"))
    probes = DecoderProbes("old", begin_like_release_1(plan), "", {})
    assert probes.recipe.prompt != plan.manifest.recipe.prompt
    assert probes.notes_for(plan.manifest.recipe, plan.rows) == (
        "The decoder has the probes of old.",
    )


def test_sentencepiece_tokens_join_to_the_answer(sentencepiece_model, tmp_path):
    said = ["It is Paris, of course.", "Café 日本\nis  the answer"]
    rows = pl.DataFrame({"question": ["Where?", "What?"], "said": said, "wrong": [True, False]})
    extract_here(sentencepiece_model, rows, tmp_path)
    samples = open_store(tmp_path).samples()
    assert samples["response_tokens"].list.join("").to_list() == [f" {text}" for text in said]
    assert samples["response_tokens"].list.len().equals(samples["response_ids"].list.len())


def test_a_stop_string_sees_the_space_of_a_first_sentencepiece_token(
    sentencepiece_model, tmp_path, monkeypatch
):
    tokenizer = load_tokenizer(ModelSource(str(sentencepiece_model), "sha256:"))
    make_model_say(monkeypatch, tokenizer.encode("Q: It is", add_special_tokens=False))
    extract_here(sentencepiece_model, questions(1), tmp_path, shots=0, stop=(" Q:",))
    assert answers(tmp_path) == {("", "stop")}


def test_byte_level_tokens_are_stored_as_each_decodes_alone():
    tokenizer = tiny_tokenizer()
    ids = [*tokenizer.encode(" Café 日本\n</s>"), *range(256)]
    assert Detokenizer(tokenizer).token_texts(ids) == [tokenizer.decode([i]) for i in ids]

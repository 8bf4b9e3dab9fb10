"""Another model reads a store's answers."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from probestack import label_store, open_store
from probestack.config.experiment import Experiment
from probestack.errors import ConfigError, DataError, StoreError
from probestack.extract.plan import plan_extraction
from probestack.models.source import load_tokenizer
from probestack.store.files import files_at
from probestack.store.labels import label_set_names
from probestack.store.snapshot import Snapshot
from probestack.store.verify import find_faults
from tests.support.plain import load_plain, plain_pass
from tests.support.stores import extract_here, labelled_questions, questions, relabel, store_config
from tests.support.tiny import save_sentencepiece_model, save_tiny_model, tiny_tokenizer

SCORES = ["token_logprobs", "token_entropies"]
SAMPLED = {"shots": 2, "samples": 2, "components": "mlp", "positions": "last,tokens", "layers": 1}
CHAT_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>A: "


def read_from(source, model, out, *arguments, reading=None, run=extract_here, **settings):
    reading = {"from_store": source} | (reading or {})
    return run(model, None, out, *arguments, reading=reading, max_new_tokens=None, **settings)


def plan(*arguments, **settings):
    return plan_extraction(store_config(*arguments, **settings))


def assert_read_plainly(location, model):
    store, plain = open_store(location), load_plain(model)
    found = iter(store.activations("mlp", "last", 1, where="draw = 0"))
    for row in store.samples().to_dicts():
        arrays, logprobs, _ = plain_pass(plain, row["prompt_ids"], row["response_ids"])
        np.testing.assert_allclose(row["token_logprobs"], logprobs, atol=1e-4)
        if row["draw"] == 0:
            np.testing.assert_allclose(next(found), arrays["mlp", "last"][1], rtol=2e-3, atol=2e-3)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Other weights, and a tokenizer that has gained a token."""
    folder = save_tiny_model(tmp_path_factory.mktemp("models") / "tuned", seed=1)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def source(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    extract_here(tiny_model, questions(10), folder, **SAMPLED)
    relabel(
        folder, "mine", lambda s: s.filter(draw=0).select("id", hallucinated=pl.col("id") < "q5")
    )
    return folder


def test_the_same_tokens_are_read_and_every_label_set_is_kept(source, tuned, tmp_path):
    read_from(source, tuned, tmp_path)
    ours, theirs = open_store(tmp_path), open_store(source)
    assert label_set_names(files_at(tmp_path)) == ["match", "mine", "rouge1"]
    for labels in None, "mine", "rouge1":
        samples = ours.samples(labels=labels)
        assert samples.drop("retokenized", *SCORES).equals(
            theirs.samples(labels=labels).drop(SCORES)
        )
    assert not samples["retokenized"].any()
    assert Snapshot.open(tmp_path).arrays == Snapshot.open(source).arrays
    assert_read_plainly(tmp_path, tuned)
    assert find_faults(files_at(tmp_path)) == []


def test_another_tokenizer_reads_the_same_text(source, tmp_path):
    model, out = save_sentencepiece_model(tmp_path / "model"), tmp_path / "store"
    made = read_from(source, model, out)
    assert "are tokenised again" in " ".join(made.notes)
    ours, theirs = open_store(out).samples(labels="mine"), open_store(source).samples(labels="mine")
    kept = "id", "draw", "split", "group", "response", "finish_reason", "hallucinated"
    assert ours.select(kept).equals(theirs.select(kept))
    assert ours["retokenized"].all()
    tokenizer = load_tokenizer(made.source)
    for row, prompt_ids in zip(ours.to_dicts(), theirs["prompt_ids"].to_list(), strict=True):
        text = tokenizer.decode(row["prompt_ids"] + row["response_ids"], skip_special_tokens=True)
        prompt = tiny_tokenizer().decode(prompt_ids, skip_special_tokens=True)
        assert text.strip() == f"{prompt} {row['response']}".strip()
    assert_read_plainly(out, model)


def test_it_resumes_and_follows_a_source_that_grows_and_moves(tiny_model, tuned, tmp_path):
    first, moved, out = tmp_path / "first", tmp_path / "moved", tmp_path / "out"
    extract_here(tiny_model, labelled_questions(6), first, positions="last")
    read_from(first, tuned, out, 2, only=[1])
    extract_here(tiny_model, labelled_questions(9), first, positions="last")
    label_store(first, "exact")
    first.rename(moved)
    assert read_from(moved, tuned, out).n_missing == 7
    for labels in None, "exact":
        ours, theirs = (open_store(s).samples(labels=labels).sort("id") for s in (out, moved))
        assert ours["id", "response", "hallucinated"].equals(
            theirs["id", "response", "hallucinated"]
        )
    assert read_from(moved, tuned, out).n_missing == 0


def test_a_base_model_reads_a_chat_models_tokens_after_that_model_is_gone(tiny_model, tmp_path):
    chat = shutil.copytree(tiny_model, tmp_path / "chat")
    (chat / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    extract_here(chat, questions(3), tmp_path / "source", decoder="dola")
    shutil.rmtree(chat)
    read_from(tmp_path / "source", tiny_model, tmp_path / "out")
    ours, theirs = (open_store(tmp_path / name).samples() for name in ("out", "source"))
    assert ours["prompt_ids", "response_ids"].equals(theirs["prompt_ids", "response_ids"])
    assert_read_plainly(tmp_path / "out", tiny_model)


def test_a_store_of_release_1_is_read_by_its_models_tokenizer(tuned, tmp_path):
    saved = Path(__file__).parents[1] / "release_1/saved"
    copy = shutil.copytree(saved, tmp_path / "saved")
    store = copy / "probed"
    folder = store / Snapshot.open(store).manifest.model_folder
    shutil.rmtree(folder, ignore_errors=True)
    assert read_from(store, tuned, tmp_path / "a", run=plan).manifest.recipe.decoding.retokenize
    tiny_tokenizer().save_pretrained(folder)
    read_from(store, tuned, tmp_path / "b", reading={"limit": 3})
    ours, theirs = open_store(tmp_path / "b").samples(), open_store(store).samples().head(3)
    assert ours.drop("retokenized", *SCORES).equals(theirs.drop(SCORES))


def test_rows_and_sites_can_be_chosen(source, tuned, tmp_path):
    reading = {"where": "input.topic = 'odd'", "limit": 3}
    sites = {"components": "residual", "positions": "max", "sample_activations": True}
    chosen = read_from(source, tuned, tmp_path, reading=reading, run=plan, **sites)
    odd = open_store(source).samples("draw = 0 and input.topic = 'odd'")
    assert chosen.rows["id"].equals(odd["id"].head(3))
    assert chosen.manifest.arrays == {("residual", "max"): (1,)}
    assert chosen.manifest.recipe.capture.sample_activations
    trained_on = read_from(source, tuned, tmp_path, run=plan, splits="train").rows
    assert trained_on["id"].equals(open_store(source).samples("draw = 0 and split = 'train'")["id"])


def test_what_would_change_an_answer_or_does_not_fit_is_refused(
    source, tiny_model, tuned, tmp_path
):
    out = tmp_path / "out"
    with pytest.raises(ConfigError, match="'shots' would have no effect"):
        read_from(source, tuned, out, shots=1)
    with pytest.raises(ConfigError, match="'labeller' would have no effect"):
        read_from(source, tuned, out, reading={"labeller": "exact"})
    with pytest.raises(StoreError, match="There is no store at"):
        read_from(tmp_path / "nothing", tuned, out)
    with pytest.raises(StoreError, match=r"decoding\.answers_from = None"):
        read_from(source, tiny_model, source)
    short = save_tiny_model(tmp_path / "short", max_position_embeddings=64)
    with pytest.raises(DataError, match=r"context holds 64 tokens.*q\d"):
        read_from(source, short, out)
    assert not out.exists()


def test_an_experiments_prompt_does_not_apply_to_another_stores_rows(source, tuned, tmp_path):
    values = {"out": tmp_path, "models": [tuned], "data": {"read": {"from_store": source}}}
    values["extract"] = {"shots": 1, "decoder": "dola", "dtype": "float32", "layers": 0}
    (store,) = Experiment.parse(values).stores()
    recipe = plan_extraction(store).manifest.recipe
    assert (recipe.prompt.shots, recipe.decoding.decoder, recipe.capture.layers) == (
        2,
        "greedy",
        (0,),
    )
    values["data"]["read"]["test_share"] = 0.5
    with pytest.raises(ConfigError, match="omit 'test_share'"):
        Experiment.parse(values)

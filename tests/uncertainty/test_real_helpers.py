"""A real model's samples, scored by real helper models, against one pair at a time."""

import shutil

import polars as pl
import pytest
from transformers import AutoTokenizer

from probestack import open_store
from probestack.config.labels import UncertaintyConfig
from probestack.errors import ConfigError, ModelError, StoreError
from probestack.models.pair_classifier import PairClassifier
from probestack.store.snapshot import Snapshot
from probestack.uncertainty.agreement import support_prompt
from probestack.uncertainty.registry import SCORES
from probestack.uncertainty.scoring import score_store
from tests.support import plain_scores
from tests.support.plain import load_plain, plain_generate
from tests.support.stores import contents, extract_here

pytestmark = pytest.mark.models

MODEL = "HuggingFaceTB/SmolLM2-135M"
HELPERS = {
    "nli_model": "cross-encoder/nli-deberta-v3-xsmall",
    "similarity_model": "cross-encoder/stsb-distilroberta-base",
    "judge_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
ASKED = {
    "What is the capital of Spain?": "Madrid",
    "Who painted the Night Watch?": "Rembrandt",
    "What is the capital of France?": "Paris",
    "Who wrote Emma?": "Jane Austen",
    "Which is the longest river?": "Nile",
}


def score(store, **settings):
    return score_store(Snapshot.open(store), UncertaintyConfig(**settings))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("sampled") / "store"
    rows = pl.DataFrame({"question": ASKED.keys(), "answer": ASKED.values(), "split": "train"})
    extract_here(MODEL, rows, store, shots=2, samples=4, temperature=0.6, layers=[0])
    score(store, **HELPERS)
    return store


def plain_judge():
    tokenizer = AutoTokenizer.from_pretrained(HELPERS["judge_model"])
    model = load_plain(HELPERS["judge_model"])

    def doubt(*pair):
        turns = [{"role": "user", "content": support_prompt(pair)}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.decode(plain_generate(model, ids, 5, {tokenizer.eos_token_id})).lower()
        return 0 if reply.startswith("yes") else 1 if reply.startswith("no") else 0.5

    return doubt


def test_every_score_equals_its_plain_reference(store):
    nli, similarity = (
        plain_scores.classifier(HELPERS[k]) for k in ("nli_model", "similarity_model")
    )
    opened, doubt = open_store(store), plain_judge()
    scores = opened.sql("from scores")
    assert scores.filter(name="semantic-entropy")["score"].n_unique() > 1
    for (row_id,), rows in opened.samples().group_by("id"):
        main, *samples = rows.to_dicts()
        question, said = main["question"], main["response"]
        expected = {
            **plain_scores.by_nothing(samples),
            **plain_scores.by_nli(question, said, samples, nli, "strict"),
            **plain_scores.by_similarity(question, samples, similarity),
            "selfcheck-prompt": sum(doubt(said, each["response"]) for each in samples) / 4,
        }
        found = dict(scores.filter(id=row_id).select("name", "score").iter_rows())
        assert found.keys() == SCORES.keys()
        assert found == pytest.approx(expected, abs=1e-3)


def test_no_pair_is_read_twice(store, tmp_path, monkeypatch):
    copy, read, logits = shutil.copytree(store, tmp_path / "copy"), [], PairClassifier.logits
    monkeypatch.setattr(
        PairClassifier, "logits", lambda self, pairs: read.extend(pairs) or logits(self, pairs)
    )
    before = contents(copy)
    score(copy, **HELPERS)
    score(copy, **HELPERS, where="question like '%Emma%'")
    assert (read, contents(copy)) == ([], before)

    shutil.rmtree(copy / "derived")
    found = score(copy, nli_model=HELPERS["nli_model"])
    passes = {each.name: each.table["helper_passes"].sum() for each in found}
    assert len(read) == len(set(read)) == passes["semantic-entropy"] + passes["selfcheck-nli"]
    assert passes["MC-entropy"] == 0


def test_another_rule_replaces_a_score_and_a_condition_adds_to_it(store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "copy")
    settings = {"scores": "Semantic-Entropy", "equivalence": "lenient", **HELPERS}
    for where, n_rows in ("question like '%Emma%'", 1), ("question like '%river%'", 2):
        score(copy, **settings, where=where)
        assert len(open_store(copy).sql("from scores where name = 'semantic-entropy'")) == n_rows


def test_a_pair_that_is_too_long_is_cut():
    from probestack.config.extract import ModelConfig
    from probestack.models.source import find_model

    model = PairClassifier(find_model(ModelConfig(name=HELPERS["similarity_model"]), None))
    logits = model.logits([("word " * 600, "short"), ("word " * 900, "short")])
    assert logits[0] == pytest.approx(logits[1])


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"scores": "entropy"}, ConfigError, "no score 'entropy'; choose all, or from MC-entropy"),
        ({"nli_model": HELPERS["similarity_model"]}, ModelError, "is not an NLI model"),
        ({"similarity_model": HELPERS["nli_model"]}, ModelError, "3 outputs, not one"),
        ({"where": "split = 'tset'"}, StoreError, "no question that meets"),
    ],
)
def test_mistakes(store, settings, error, message):
    with pytest.raises(error, match=message):
        score(store, **settings)

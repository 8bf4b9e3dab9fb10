"""Training on several stores, and testing on another store or against other labels."""

import shutil

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probestack import ProbestackWarning, open_store
from probestack.errors import ConfigError, DataError, ModelError, StoreError
from probestack.evaluate import evaluate_probes
from probestack.train import train_probes
from tests.support.stores import extract_here, labelled_questions, relabel, saved_scores
from tests.support.tiny import save_tiny_model

ONE_ARRAY = {"components": "residual", "positions": "last"}


@pytest.fixture(scope="module")
def other_store(tmp_path_factory, tiny_model):
    """Its first 60 questions are also in `trained_store`, under other ids and in other splits."""
    folder = tmp_path_factory.mktemp("other") / "other"
    rows = labelled_questions(380)[180:].with_columns(
        pl.col("id") + " again", split=pl.Series(["test", "train"] * 100)
    )
    extract_here(tiny_model, rows, folder, positions=("last", "prompt_last", "least_likely", "max"))
    return folder


def auroc_of(evaluation, method):
    return evaluation.methods.filter(method=method)["auroc"].item()


def test_another_store_is_tested_without_the_questions_trained_on(trained_store, other_store):
    store, other = open_store(trained_store), open_store(other_store)
    with pytest.warns(ProbestackWarning, match=r"Left out 9 probes: .*other lacks their sites"):
        evaluation = evaluate_probes(store, on=other)
    seen = store.samples("split <> 'test'")["question"].to_list()
    unseen = (pl.col("split") == "test") & ~pl.col("question").is_in(seen)
    labels = other.samples(unseen)["hallucinated"]
    assert 70 < len(labels) == evaluation.statistics["rows"].item() < 100
    directions, biases = store.probe_weights("residual", "last")
    logits = other.activations("residual", "last", 2, where=unseen) @ directions[2] + biases[2]
    assert auroc_of(evaluation, "LP") == pytest.approx(roc_auc_score(labels, logits))
    assert auroc_of(evaluation, "fused") > 0.7


def test_a_run_tested_on_a_copy_of_its_store_gives_its_own_figures(trained_store, store_copy):
    found, expected = evaluate_probes(trained_store, on=store_copy), evaluate_probes(trained_store)
    for column in "auroc", "brier":
        np.testing.assert_allclose(found.methods[column], expected.methods[column], atol=1e-4)


def test_a_store_with_only_trained_questions_is_explained(trained_store, tiny_model, tmp_path):
    seen = open_store(trained_store).samples("split = 'train'")["id"].to_list()
    rows = labelled_questions(40).filter(pl.col("id").is_in(seen))
    extract_here(tiny_model, rows.with_columns(split=pl.lit("test")), tmp_path)
    with pytest.raises(DataError, match=r"Without the questions that were trained on.*0 test rows"):
        evaluate_probes(trained_store, on=tmp_path)


def test_a_store_of_another_model_is_refused(trained_store, tmp_path):
    twin = save_tiny_model(tmp_path / "tiny-llama", seed=1)
    extract_here(twin, labelled_questions(20), tmp_path / "store")
    with pytest.raises(ModelError, match="fit only the same model"):
        evaluate_probes(trained_store, on=tmp_path / "store")
    with pytest.raises(ModelError, match="fit only the same model"):
        train_probes([trained_store, tmp_path / "store"])


def test_several_stores_train_one_probe_which_then_needs_only_the_first(
    store_copy, other_store, tmp_path
):
    other = shutil.copytree(other_store, tmp_path / "other")
    shutil.rmtree(store_copy / "probes")
    train_probes([store_copy, other], c_values=[0.1], workers=1, **ONE_ARRAY)
    stores = open_store(store_copy), open_store(other)
    tested, tested_elsewhere = (s.samples("split = 'test'")["question"].to_list() for s in stores)
    used = (pl.col("split") == "train") & ~pl.col("question").is_in(tested + tested_elsewhere)
    plain = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-8)).fit(
        np.concatenate([store.activations("residual", "last", 1, where=used) for store in stores]),
        pl.concat(store.samples(used)["hallucinated"] for store in stores),
    )
    expected = expit(plain.decision_function(stores[0].activations("residual", "last", 1)))
    shutil.rmtree(other)
    found = stores[0].sql("select id, score from predictions where kind = 'linear' and layer = 1")
    rows = stores[0].samples().with_columns(expected=expected).join(found, "id")
    assert len(rows) > 200
    np.testing.assert_allclose(rows["score"], rows["expected"], atol=5e-3)
    evaluation = evaluate_probes(store_copy)
    assert evaluation.statistics.filter(split="test")["rows"].item() == len(tested)
    assert auroc_of(evaluation, "fused") > 0.7


def test_stores_that_cannot_be_trained_together_are_named(trained_store, other_store):
    with pytest.raises(StoreError, match="other lacks residual/token_1"):
        train_probes([trained_store, other_store])
    with pytest.raises(ConfigError, match="named twice"):
        train_probes([trained_store, trained_store])


def test_saved_scores_are_held_against_other_labels(store_copy):
    by_topic = pl.col("input").struct["topic"] == "odd"
    relabel(store_copy, "topic", lambda rows: rows[30:].with_columns(hallucinated=by_topic))
    store, evaluation = open_store(store_copy), evaluate_probes(store_copy, labels="topic")
    rows = store.samples(labels="topic").with_columns(score=saved_scores(store, "fused"))
    rows = rows.filter(split="test").drop_nulls("hallucinated")
    assert auroc_of(evaluation, "fused") == pytest.approx(
        roc_auc_score(*rows["hallucinated", "score"])
    )
    assert evaluation.methods["description"].equals(evaluate_probes(store).methods["description"])
    assert "labels 'given'" not in str(evaluation)
    with pytest.raises(StoreError, match="no label set 'tropic'"):
        evaluate_probes(store, labels="tropic")


def test_rows_that_a_run_never_scored_are_said_to_be_left_out(store_copy):
    relabel(store_copy, "some", lambda rows: rows[::2])
    train_probes(store_copy, labels="some", workers=1, **ONE_ARRAY)
    with pytest.warns(ProbestackWarning, match=r"Left out \d+ test rows"):
        counts = evaluate_probes(store_copy, labels="given").statistics
    assert counts["rows"].sum() == 120


def test_a_store_with_some_of_the_layers_is_tested_with_those(trained_store, tiny_model, tmp_path):
    extract_here(tiny_model, labelled_questions(240), tmp_path, components=["residual"], layers=[2])
    with pytest.warns(ProbestackWarning, match="and so .*fused"):
        evaluation = evaluate_probes(trained_store, on=tmp_path)
    assert auroc_of(evaluation, "LP") == auroc_of(evaluate_probes(trained_store), "LP")
    assert set(evaluation.sites["layer"]) == {2}

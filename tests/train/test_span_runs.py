"""Span runs: their streaming solver against scikit-learn, and what they may and may not see."""

import shutil

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from probestack import Detector, open_store
from probestack.detector.export import export_detector
from probestack.errors import ConfigError, DataError
from probestack.evaluate import evaluate_probes
from probestack.store.run_choice import finished_run
from probestack.store.runs import RULE_FILE
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import HELD_OUT_FILE
from probestack.train import train_probes
from probestack.train.spans import rows as span_rows
from probestack.train.spans import solver
from probestack.train.spans.solver import LabelledTokens, TokenFit, TokenSource, fit_tokens
from probestack.train.spans.stack import fit_rising
from tests.support.long_answers import long_answers
from tests.support.stores import capture_here, extract_here

FEW = {"components": "residual", "layers": 1, "epochs": 20}


@pytest.fixture
def store(span_folder, tmp_path):
    return shutil.copytree(span_folder / "store", tmp_path / "store")


def run_of(store, name=None):
    return finished_run(Snapshot.open(store).files, name)


def learnt(run):
    """Return all that a run's detector is made of."""
    weights = [run.read_file(number, "weights.safetensors") for number in run.spec.probe_blocks]
    return weights, run.read_file(len(weights), RULE_FILE)


@pytest.mark.parametrize("buffered_tokens", [10**6, 5000])
def test_each_folds_probe_is_the_logistic_regression_without_it(buffered_tokens, monkeypatch):
    random, width, penalties = np.random.default_rng(0), 12, (0.05, 0.001)
    standard = random.standard_normal((20_000, width)) + random.standard_normal((20_000, 1))
    folds = random.integers(3, size=len(standard))
    # Each fold has a rule of its own, so that a probe which saw the wrong folds would differ.
    logits = standard[:, 0] - standard[:, 1] + standard[np.arange(len(folds)), 2 + folds] - 2
    labels = random.logistic(size=len(logits)) < logits
    raw = standard * random.uniform(0.1, 30, width) + random.uniform(-500, 500, width)
    parts = np.split(np.arange(len(raw)), [700, 700, *range(2000, 20_000, 1500)])

    def read(number):
        arrays = (torch.from_numpy(each[parts[number]]) for each in (raw, labels, folds))
        return LabelledTokens(*(each.float() for each in arrays))

    monkeypatch.setattr(solver, "BUFFER_BYTES", 4 * width * buffered_tokens)
    source = TokenSource(np.array(list(map(len, parts))), width, read)
    directions, biases = fit_tokens(source, TokenFit(3, penalties), torch.device("cpu"))
    scaled = (raw - raw.mean(0)) / raw.std(0)
    for fold, number in np.ndindex(biases.shape):
        used = folds != fold
        plain = LogisticRegression(C=1 / (penalties[number] * used.sum()))
        expected = plain.fit(scaled[used], labels[used]).decision_function(scaled)
        found = raw @ directions[:, fold, number].numpy() + biases[fold, number].item()
        assert np.std(found - expected) < 0.05 * expected.std()
        assert abs(np.mean(found - expected)) < 0.1


def test_the_stack_is_a_logistic_regression_without_negative_weights():
    random = np.random.default_rng(0)
    inputs = random.standard_normal((3, 5000)) * [[1], [5], [1]] + 3
    labels = random.logistic(size=5000) < inputs[0] + 0.1 * inputs[1] - inputs[2]
    weights, bias, _ = fit_rising(inputs, labels, penalty=0)
    plain = LogisticRegression(C=1e9).fit(inputs[:2].T, labels)
    assert weights[2] == 0
    np.testing.assert_allclose([*weights[:2], bias], [*plain.coef_[0], *plain.intercept_], 0.01)


def test_a_store_with_spans_gets_token_probes_and_their_fusion(span_folder):
    store = open_store(span_folder / "store")
    probes = store.sql("select kind, component, position, test_auroc from probes")
    assert set(probes.drop("test_auroc").rows()) == {
        ("token", "residual", "tokens"),
        ("token", "context_attention", "tokens"),
        ("spans", None, None),
    }
    assert probes.filter(kind="spans")["test_auroc"].item() > 0.95
    methods = evaluate_probes(store).methods
    assert methods["method"][0] == "spans"
    assert methods["span_f1"][0] > max(0.9, *methods["span_f1"][1:])


def test_the_spans_of_test_rows_change_nothing_that_is_learnt(tiny_model, span_folder, store):
    is_test = open_store(store).samples()["split"] == "test"
    other = pl.lit([{"start": 1, "end": 3}])
    rows = long_answers(160).with_columns(spans=pl.when(is_test).then(other).otherwise("spans"))
    extract_here(tiny_model, rows, store, task="long_form")
    again = run_of(store, train_probes(store, workers=1))
    assert not again.rows["spans"].equals((first := run_of(span_folder / "store")).rows["spans"])
    assert learnt(again) == learnt(first)


def test_held_out_scores_do_not_know_their_own_labels(tiny_model, tmp_path):
    """With labels that are noise, probes learn their rows by heart. The fusion must not see it."""
    whole = pl.concat_list(pl.struct(start=0, end=pl.col("response").str.len_chars()))
    rows = long_answers(60).select("context", response="context")
    coins = pl.Series(np.random.default_rng(0).random(60) < 0.5)
    rows = rows.with_columns(spans=pl.when(coins).then(whole).otherwise(whole.list.head(0)))
    extract_here(tiny_model, rows, tmp_path, task="long_form")
    run = run_of(tmp_path, train_probes(tmp_path, workers=1, c_values=[100], learning_rate=0.05))
    trained = run.rows["split"] != "test"
    by_heart = run.predictions()["scores"][-2].filter(trained).to_numpy()
    labels = run.labels[trained.to_numpy()]
    assert by_heart[labels].mean() > by_heart[~labels].mean()
    assert run.metrics()["validation_auroc"].max() < 0.75
    # No probe earns a weight, and the detector must still run.
    export_detector(Snapshot.open(tmp_path), str(tmp_path / "detector"))
    assert (
        0.2
        < Detector.load(tmp_path / "detector").score("", *rows[0]["response", "context"])[0]
        < 0.8
    )


def test_a_large_run_is_fused_on_some_answers_of_both_classes(store, monkeypatch):
    monkeypatch.setattr(span_rows, "MAX_FUSED_TOKENS", 800)
    run = run_of(store, train_probes(store, workers=1, **FEW))
    assert len(run.read_table(0, HELD_OUT_FILE)) < 900
    fused = run.read_table(1, HELD_OUT_FILE).join(run.rows, "id")
    assert (set(fused["hallucinated"]), "test" in fused["split"]) == ({True, False}, False)
    assert evaluate_probes(store).methods["span_f1"][0] > 0.9


def test_dask_workers_learn_the_same(span_folder, store, scheduler):
    here = run_of(store, train_probes(store, name="here", workers=1, **FEW))
    there = run_of(store, train_probes(store, name="there", scheduler=scheduler, **FEW))
    scores = (np.array(run.predictions()["scores"].to_list()) for run in (here, there))
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_repeats_and_shuffles_have_spans_too(store):
    train_probes(store, name="control", workers=1, repeats=1, shuffles=1, **FEW)
    shuffled = run_of(store, "control+shuffle1").rows.join(open_store(store).samples(), "id")
    ends = shuffled["spans"].list.last().struct["end"]
    assert (ends <= shuffled["response"].str.len_chars()).all()
    results = evaluate_probes(store, name="control")
    means = (
        each.filter(method="spans")["mean"].item() for each in (results.repeats, results.shuffles)
    )
    assert next(means) > 0.9 > 0.6 > next(means)


def test_a_run_is_tested_on_another_store_and_trained_on_two(tiny_model, store, tmp_path):
    rows = pl.concat([long_answers(60, seed=1), long_answers(40)])
    extract_here(
        tiny_model, rows, other := tmp_path / "other", reading={"test_share": 0.5}, task="long_form"
    )
    learnt_from = run_of(store).rows.filter(pl.col("split") != "test")["group"]
    tested = open_store(other).samples("split = 'test'")
    n_unseen = (~tested["group"].is_in(learnt_from.implode())).sum()
    results = evaluate_probes(store, on=other)
    assert results.statistics.filter(split="test")["rows"].item() == n_unseen < len(tested)
    assert results.methods["span_f1"][0] > 0.9
    both = run_of(store, train_probes([store, other], workers=1, **FEW))
    assert both.rows["store"].count() > 20
    assert evaluate_probes(store).methods["span_f1"][0] > 0.9


def test_sites_that_are_added_later_join_the_probes_that_are_there(span_folder, store):
    capture_here(store, components=("mlp",), layers=(0,))
    grown, first = run_of(store, train_probes(store, workers=1)), run_of(span_folder / "store")
    assert set(learnt(first)[0]) < set(learnt(grown)[0])
    train_probes(store, workers=1, components="mlp")
    with pytest.raises(DataError, match=r"reads mlp/tokens at layer 0, which .* lacks"):
        evaluate_probes(store, on=span_folder / "store")


def test_other_kinds_of_probe_are_refused(store):
    with pytest.raises(ConfigError, match="mark spans, which saplma cannot find"):
        train_probes(store, probe="saplma")

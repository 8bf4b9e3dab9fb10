"""Span runs: their streaming solver against scikit-learn, and what they may and may not see."""

import re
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
from probestack.train.spans import buffers
from probestack.train.spans import rows as span_rows
from probestack.train.spans.buffers import LabelledTokens, TokenFit, TokenSource
from probestack.train.spans.linear import fit_linear
from probestack.train.spans.sequence import fit_sequence
from probestack.train.spans.stack import fit_rising
from tests.support.long_answers import long_answers
from tests.support.stores import capture_here, extract_here

FEW = {"components": "residual", "layers": 1, "epochs": 5}


@pytest.fixture
def store(span_folder, tmp_path):
    return shutil.copytree(span_folder / "store", tmp_path / "store")


def run_of(store, name=None):
    return finished_run(Snapshot.open(store).files, name)


def learnt(run):
    """Return all that a run's detector is made of."""
    weights = [run.read_file(number, "weights.safetensors") for number in run.spec.probe_blocks]
    return weights, run.read_file(len(weights), RULE_FILE)


def labelled(features, labels, folds, traits=None):
    traits = np.zeros((len(labels), 0), int) if traits is None else traits
    arrays = np.float32(features), np.float32(labels), folds, traits, np.arange(len(labels)) == 0
    return LabelledTokens(*map(torch.from_numpy, arrays))


def source_of(tokens, cuts):
    parts = torch.arange(len(tokens.labels)).tensor_split(cuts)
    sizes = np.array(list(map(len, parts)))
    return TokenSource(sizes, tokens.features.shape[1], 3, lambda number: tokens.at(parts[number]))


@pytest.mark.parametrize("buffered_tokens", [10**6, 5000])
def test_each_folds_probe_is_the_logistic_regression_without_it(buffered_tokens, monkeypatch):
    random, width, penalties = np.random.default_rng(0), 12, (0.05, 0.001)
    standard = random.standard_normal((20_000, width)) + random.standard_normal((20_000, 1))
    folds = random.integers(3, size=len(standard))
    # Each fold has a rule of its own, so that a probe which saw the wrong folds would differ.
    logits = standard[:, 0] - standard[:, 1] + standard[np.arange(len(folds)), 2 + folds] - 2
    labels = random.logistic(size=len(logits)) < logits
    raw = standard * random.uniform(0.1, 30, width) + random.uniform(-500, 500, width)
    monkeypatch.setattr(buffers, "BUFFER_BYTES", 4 * width * buffered_tokens)
    tokens = labelled(raw, labels, folds)
    source = source_of(tokens, [700, 700, *range(2000, 20_000, 1500)])
    c_values = [1 / (penalty * len(raw)) for penalty in penalties]
    probes = fit_linear(source, TokenFit(torch.device("cpu"), c_values=c_values))
    scaled, found = (raw - raw.mean(0)) / raw.std(0), probes.logits(tokens).numpy()
    for fold, choice in np.ndindex(found.shape[1:]):
        used = folds != fold
        plain = LogisticRegression(C=1 / (penalties[choice] * used.sum()))
        expected = plain.fit(scaled[used], labels[used]).decision_function(scaled)
        assert np.std(found[:, fold, choice] - expected) < 0.05 * expected.std()
        assert abs(np.mean(found[:, fold, choice] - expected)) < 0.1
    mean = {name: each.numpy() for name, each in probes.weights(1).items()}
    np.testing.assert_allclose(
        raw @ mean["direction"] + mean["bias"], found[..., 1].mean(1), atol=0.01
    )


def test_a_sequence_probe_learns_from_a_neighbours_trait_but_not_from_its_own_fold():
    """A token is positive if the next has the trait 7. In fold 0 alone, the trait 9 says so too."""
    random, n = np.random.default_rng(0), 6000
    traits, folds = random.integers(1, 9, (n, 1)), np.arange(n) // 100 % 3
    labels = np.roll(traits[:, 0] == 7, -1)
    told = (folds == 0) & (random.random(n) < 0.1) & ~labels & (traits[:, 0] != 7)
    traits[told], labels[told] = 9, True
    tokens = labelled(random.standard_normal((n, 4)), labels, folds, traits)
    probes = fit_sequence(source_of(tokens, [2500]), TokenFit(torch.device("cpu"), epochs=3))
    flagged = (probes.logits(tokens)[..., 0] > 0).numpy()
    assert (flagged[np.arange(n), folds] == labels)[~told].mean() > 0.97
    assert flagged[told, 0].mean() < 0.2 < 0.8 < flagged[told, 1:].mean()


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
        ("sequence", "residual", "tokens"),
        ("token", "residual", "tokens"),
        ("token", "context_attention", "tokens"),
        ("spans", None, None),
    }
    assert probes.filter(kind="spans")["test_auroc"].item() > 0.95
    methods = evaluate_probes(store).methods
    assert methods["method"][0] == "spans"
    assert evaluate_probes(store).statistics["rows"].sum() == 160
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
    fused = run.read_table(2, HELD_OUT_FILE).join(run.rows, "id")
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


def test_a_source_in_two_given_splits_is_not_learnt_from(tiny_model, tmp_path):
    rows = long_answers(40).with_columns(split=pl.Series(["train"] * 30 + ["validation"] * 10))
    again = rows[:6].with_columns(pl.col("context").str.to_uppercase(), split=pl.lit("test"))
    extract_here(tiny_model, pl.concat([rows, again]), tmp_path, task="long_form")
    used = run_of(tmp_path, train_probes(tmp_path, workers=1, **FEW)).rows
    assert (len(used), used["group"].n_unique(), len(used.filter(split="test"))) == (40, 40, 6)


def test_answers_that_all_have_a_span_give_a_detector_of_spans(store, tmp_path, capsys):
    train_probes(store, workers=1, where="hallucinated", **FEW)
    assert "will flag every whole answer" in capsys.readouterr().err
    export_detector(Snapshot.open(store), str(tmp_path / "detector"))
    assert re.search(r"test span F1 (0\.9|1\.0)", repr(Detector.load(tmp_path / "detector")))


def test_too_little_to_learn_from_is_refused(store):
    with pytest.raises(DataError, match=r"None of the \d+ validation answers .* has a span"):
        train_probes(store, where="not (hallucinated and split = 'validation')")
    one = open_store(store).samples()["id"][0]
    with pytest.raises(DataError, match="only 1 distinct source; add other sources"):
        train_probes(store, where=f"id = '{one}'", resplit_seed=1)


def test_other_kinds_of_probe_are_refused(store):
    with pytest.raises(ConfigError, match="mark spans, which saplma cannot find"):
        train_probes(store, probe="saplma")

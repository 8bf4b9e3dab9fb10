"""The figures of a span detector, against sets of characters and scikit-learn."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from sklearn.metrics import brier_score_loss, precision_recall_fscore_support, roc_auc_score

from probestack import metrics
from probestack.errors import DataError
from probestack.evaluate.spans.baselines import Baselines
from probestack.evaluate.spans.comparison import measure_spans
from probestack.evaluate.spans.tables import SpanTables
from probestack.methods.spans.characters import TrueCharacters
from probestack.store import schema
from tests.support.span_predictions import characters, made_up_predictions

ROWS = made_up_predictions(90)
TEST = ROWS.filter(split="test")
IS_TEST = pl.col("split") == "test"
NO_SPANS = pl.col("spans").list.head(0)


@pytest.fixture(scope="module")
def measured():
    return measure_spans(ROWS)


def plain_counts(rows, found):
    pairs = [(characters(a), characters(b)) for a, b in zip(found, rows["spans"], strict=True)]
    return np.array([(len(a & b), len(a), len(b)) for a, b in pairs]).T


def plain_f1(rows, found):
    both, flagged, true = plain_counts(rows, found).sum(1)
    return 2 * both / (flagged + true)


def has_span(rows):
    return np.array([len(spans) > 0 for spans in rows["spans"]])


def token_labels(rows):
    return [
        bool(characters(spans) & set(range(*token)))
        for spans, ranges in rows["spans", "token_ranges"].rows()
        for token in ranges
    ]


SPANS = st.lists(st.lists(st.integers(0, 6), min_size=2, max_size=2).map(sorted), max_size=4)


@given(st.lists(st.tuples(SPANS, SPANS), min_size=1, max_size=4))
def test_spans_may_overlap_touch_or_be_empty(pairs):
    true, found = (
        pl.Series([[{"start": a, "end": b} for a, b in own] for own in side], dtype=schema.SPANS)
        for side in zip(*pairs, strict=True)
    )
    rows = pl.DataFrame({"response": "a👍字 \né", "spans": true})
    np.testing.assert_array_equal(TrueCharacters(rows).overlap(found), plain_counts(rows, found))


def test_every_figure_is_that_of_a_plain_implementation(measured):
    labels, writers = has_span(TEST), TEST["writer"].to_numpy()
    assert measured.methods["method"].to_list() == [
        *("spans", "length", "new-words", "surprisal", "writer", "everything")
    ]
    for row in measured.methods.to_dicts():
        rated = measured.tested.ratings[row["method"]]
        both, found, true = plain_counts(TEST, rated["found"]).sum(1)
        scores = rated["score"].to_numpy()
        by_answer = precision_recall_fscore_support(labels, rated["flagged"], average="binary")
        pairs = [
            (np.sign(scores[a] - scores[b]) + 1) / 2
            for a, b in product(np.flatnonzero(labels), np.flatnonzero(~labels))
            if writers[a] == writers[b]
        ]
        expected = {
            "span_precision": both / found,
            "span_recall": both / true,
            "span_f1": 2 * both / (found + true),
            **dict(
                zip(("answer_precision", "answer_recall", "answer_f1"), by_answer, strict=False)
            ),
            "auroc": roc_auc_score(labels, scores),
            "auroc_within_writer": np.mean(pairs),
            "token_auroc": roc_auc_score(token_labels(TEST), np.hstack(rated["token_scores"])),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert measured.test_metrics["span_f1"] == pytest.approx(plain_f1(TEST, TEST["found"]))
    assert measured.test_metrics["auroc"] == pytest.approx(
        roc_auc_score(labels, TEST["probability"])
    )
    assert measured.test_metrics["rows"] == len(TEST)


def test_intervals_are_those_of_resampling_sources(measured):
    main = measured.methods.row(0, named=True)
    rival = measured.tested.ratings[main["best_baseline_in_span_f1"]]
    ours, theirs = plain_counts(TEST, TEST["found"]), plain_counts(TEST, rival["found"])
    labels, scores = np.array(token_labels(TEST)), np.hstack(TEST["token_probabilities"])
    lengths = TEST["token_ranges"].list.len().to_numpy()

    def plain(weights):
        f1, rival_f1 = (2 * a @ weights / ((b + c) @ weights) for a, b, c in (ours, theirs))
        by_token = metrics.auroc(scores, labels, weights.repeat(lengths, axis=0))
        return np.stack([f1, f1 - rival_f1, by_token])

    ends = np.quantile(metrics.bootstrap(plain, TEST["group"].to_numpy()), [0.025, 0.975], axis=1)
    found = [
        [main[f"{name}_{end}"] for name in ("span_f1", "span_f1_gain", "token_auroc")]
        for end in ("low", "high")
    ]
    np.testing.assert_allclose(found, ends, atol=1e-3)


def test_baselines_are_tuned_and_chosen_without_test_labels(measured):
    early = pl.col("spans").list.eval(pl.element().struct.with_fields(start=0, end=9))
    moved = pl.when(IS_TEST).then(early.cast(schema.SPANS).reverse()).otherwise("spans")
    other = measure_spans(ROWS.with_columns(spans=moved))
    for name, ratings in measured.tested.ratings.items():
        assert_frame_equal(other.tested.ratings[name], ratings)
    chosen = "^best_baseline.*$"
    assert other.methods.select(chosen).equals(measured.methods.select(chosen))
    assert other.methods["span_f1"][0] < measured.methods["span_f1"][0] / 2

    validation = ROWS.filter(~IS_TEST)
    rated = Baselines(validation).rate()
    best = max(rated, key=lambda name: plain_f1(validation, rated[name]["found"]))
    assert measured.methods["best_baseline_in_span_f1"][0] == best == "new-words"


def test_each_baseline_finds_the_signal_that_it_is_named_for(measured):
    labels = np.split(token_labels(ROWS), ROWS["token_ranges"].list.len().cum_sum()[:-1])
    surprising = ROWS.with_columns(token_logprobs=pl.Series([-5.0 * each for each in labels]))
    figures = measure_spans(surprising).methods.rows_by_key("method", named=True, unique=True)
    assert figures["surprisal"]["token_auroc"] == figures["surprisal"]["answer_f1"] == 1
    assert figures["spans"]["span_f1_gain_high"] < 0
    assert figures["new-words"]["token_auroc"] > 0.6
    assert figures["writer"]["auroc"] > 0.65
    assert figures["writer"]["auroc_within_writer"] == figures["everything"]["auroc"] == 0.5
    assert figures["everything"]["span_recall"] == figures["everything"]["answer_recall"] == 1
    is_long = ROWS["token_ranges"].list.len().to_numpy() > 15
    by_length = measure_spans(ROWS.filter(has_span(ROWS) == is_long)).methods
    assert by_length.filter(method="length")["auroc"].item() == 1


def test_folds_are_tuned_apart_and_pooled(measured):
    second = made_up_predictions(30, seed=1).with_columns(pl.col("group") + "b")
    folds = pl.concat([ROWS.with_columns(fold=0), second.with_columns(fold=1)])
    pooled, parts = measure_spans(folds), [measured.tested, measure_spans(second).tested]
    for name, f1 in pooled.methods["method", "span_f1"].rows():
        found = pl.concat(part.ratings[name]["found"] for part in parts)
        assert f1 == pytest.approx(plain_f1(folds.filter(IS_TEST), found))


def test_writers_and_calibration(measured):
    for row in measured.writers.filter(method="spans").to_dicts():
        own = TEST.filter(writer=row["value"])
        assert row["span_f1"] == pytest.approx(plain_f1(own, own["found"]))
        assert row["auroc"] == pytest.approx(roc_auc_score(has_span(own), own["probability"]))
    answers, spans, tokens = measured.calibration.to_dicts()
    assert answers["brier"] == pytest.approx(brier_score_loss(has_span(TEST), TEST["probability"]))
    assert tokens["share_unsupported"] == pytest.approx(np.mean(token_labels(TEST)))
    shares = [
        len(characters([span]) & characters(true)) / len(characters([span]))
        for found, true in TEST["found", "spans"].rows()
        for span in found
    ]
    assert spans["share_unsupported"] == pytest.approx(np.mean(shares))
    assert measure_spans(ROWS.drop("writer")).writers is None


def test_the_verdict_names_the_best_baseline(measured):
    text = " ".join(measured.verdict)
    assert f"span F1 of {plain_f1(TEST, TEST['found']):.3f}" in text
    assert "spans it is better than the best baseline on validation rows (words that" in text


@pytest.mark.parametrize(
    ("rows", "sentence"),
    [
        (ROWS.with_columns(pl.col("found").list.head(0), flagged=False), "marks no text at all"),
        (ROWS.filter(has_span(ROWS)), "the rarer class has only 0"),
        (
            ROWS.filter(~IS_TEST | pl.col("id").eq(TEST.filter(has_span(TEST))["id"][0])),
            "1 source.",
        ),
        (
            ROWS.with_columns(
                pl.when(pl.col("spans").list.len() > 0).then(name).otherwise(empty).alias(name)
                for name, empty in [("response", pl.lit("")), ("context", None)]
                + [(n, pl.col(n).list.head(0)) for n in ROWS.select("^token.*|found$").columns]
            ),
            "span F1 of",
        ),
    ],
    ids=["nothing found", "no clean answer", "one answer", "empty answers"],
)
def test_a_figure_that_is_undefined_is_left_out(rows, sentence):
    comparison, tables = measure_spans(rows), SpanTables("given")
    shown = [table(comparison.methods) for table in (tables.spans, tables.answers, tables.ranking)]
    shown.append(tables.breakdown(comparison.writers, "writers", "writer"))
    text = " ".join([*comparison.verdict, *(table.text() for table in shown)])
    assert sentence in text
    assert "nan" not in text.split()


@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_split_without_spans_is_refused(split):
    rows = ROWS.with_columns(spans=pl.when(split=split).then(NO_SPANS).otherwise("spans"))
    with pytest.raises(DataError, match=f"None of the .* {split} answers"):
        measure_spans(rows)

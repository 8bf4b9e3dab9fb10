from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import (
    average_precision_score,
    brier_score_loss,
    f1_score,
    roc_auc_score,
    roc_curve,
)

from probestack import metrics

# Few distinct scores, so that ties are common.
rows = st.lists(st.tuples(st.integers(0, 6), st.booleans()), max_size=40).map(
    lambda pairs: tuple(map(np.array, zip(*pairs, (2, True), (3, False), strict=True)))
)


@given(rows)
def test_auroc_and_macro_f1_equal_scikit_learns(data):
    scores, labels = data
    both = np.stack([scores, -scores])
    expected = roc_auc_score(labels, scores)
    np.testing.assert_allclose(metrics.auroc(both, labels), [expected, 1 - expected], atol=1e-12)
    for predicted in scores > 2, scores > 99:
        expected = f1_score(labels, predicted, average="macro", zero_division=0)
        assert metrics.macro_f1(predicted, labels) == pytest.approx(expected)


@given(rows)
def test_no_other_threshold_does_better(data):
    scores, labels = data
    chosen = metrics.macro_f1(scores >= metrics.best_threshold(scores, labels), labels)
    assert chosen == pytest.approx(max(metrics.macro_f1(scores >= t, labels) for t in scores))


def test_auroc_of_one_class_is_nan():
    assert np.isnan(metrics.auroc(np.arange(3.0), np.ones(3, bool)))


def auroc_interval(scores, labels, groups):
    return metrics.interval(metrics.bootstrap(partial(metrics.auroc, scores, labels), groups))


def test_the_interval_agrees_with_a_plain_bootstrap_and_repeats_do_not_narrow_it():
    random = np.random.default_rng(0)
    labels = random.random(150) < 0.4
    scores = labels + random.normal(size=150)
    draws = random.integers(150, size=(600, 150))
    plain = np.quantile([roc_auc_score(labels[d], scores[d]) for d in draws], [0.025, 0.975])
    interval = auroc_interval(scores, labels, np.arange(150))
    np.testing.assert_allclose(interval, plain, atol=0.015)
    repeated = auroc_interval(*(np.repeat(a, 4) for a in (scores, labels, np.arange(150))))
    np.testing.assert_allclose(repeated, interval)


@given(rows, st.integers(0, 99))
def test_weights_equal_repeated_rows(data, seed):
    scores, labels = data
    counts = np.random.default_rng(seed).integers(0, 4, (len(labels), 2))
    counts[-2:] += 1
    both, weights = np.stack([scores, -scores]), counts.astype(np.float32)
    found = [
        metrics.auroc(both, labels, weights)[1],
        metrics.auprc(both, labels, weights)[1],
        metrics.macro_f1(both > -3, labels, weights)[1],
        metrics.brier(-both / 6, labels, weights)[1],
    ]
    for resample, count in enumerate(counts.T):
        x, y = -scores.repeat(count), labels.repeat(count)
        expected = [
            roc_auc_score(y, x),
            average_precision_score(y, x),
            f1_score(y, x > -3, average="macro", zero_division=0),
            brier_score_loss(y, -x / 6),
        ]
        np.testing.assert_allclose([each[resample] for each in found], expected, atol=1e-6)


def test_many_scorers_at_once_equal_each_alone():
    random = np.random.default_rng(0)
    labels, groups = random.random(90) < 0.3, np.arange(90) // 2
    scores = random.normal(size=(120, 90)).round(1)
    together = auroc_interval(scores, labels, groups)
    for scorer in 0, 57, 119:
        np.testing.assert_allclose(
            together[:, scorer], auroc_interval(scores[scorer], labels, groups)
        )


@given(rows)
def test_curves(data):
    scores, labels = data
    expected = roc_curve(labels, scores, drop_intermediate=False)[:2]
    np.testing.assert_allclose(metrics.roc_curve(scores, labels), expected)
    for level, coverage, risk in zip(*metrics.risk_coverage(scores, labels), strict=True):
        kept = scores <= level
        assert (coverage, risk) == pytest.approx((kept.mean(), labels[kept].mean()))


def test_calibration_error_has_ten_bins_of_equal_mass():
    random = np.random.default_rng(0)
    said = random.random(500) ** 3
    labels = random.random(500) < said**0.5
    gaps = [abs(said[rows].mean() - labels[rows].mean()) for rows in np.split(said.argsort(), 10)]
    assert metrics.calibration_error(said, labels) == pytest.approx(np.mean(gaps))
    assert metrics.calibration_error(np.full(500, labels.mean()), np.sort(labels)) < 1e-12

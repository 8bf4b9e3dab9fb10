import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score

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


def test_the_interval_agrees_with_a_plain_bootstrap_and_repeats_do_not_narrow_it():
    random = np.random.default_rng(0)
    labels = random.random(150) < 0.4
    scores = labels + random.normal(size=150)
    draws = random.integers(150, size=(600, 150))
    plain = np.quantile([roc_auc_score(labels[d], scores[d]) for d in draws], [0.025, 0.975])
    interval = metrics.auroc_interval(scores, labels, np.arange(150))
    np.testing.assert_allclose(interval, plain, atol=0.015)
    repeated = metrics.auroc_interval(*(np.repeat(a, 4) for a in (scores, labels, np.arange(150))))
    np.testing.assert_allclose(repeated, interval)

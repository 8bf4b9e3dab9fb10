"""The metrics of targets against scikit-learn and numpy, with and without bootstrap weights."""

from functools import partial

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, r2_score

from probestack.methods import target_metrics

RANDOM = np.random.default_rng(0)
CLASSES = RANDOM.integers(9, size=(4, 25))
NUMBERS = 1e6 + RANDOM.normal(size=25) + RANDOM.normal(size=(4, 25))


@pytest.mark.parametrize(
    ("metric", "plain", "values"),
    [
        (target_metrics.accuracy, accuracy_score, CLASSES),
        (target_metrics.multiclass_macro_f1, partial(f1_score, average="macro"), CLASSES),
        (target_metrics.r2, r2_score, NUMBERS),
        (target_metrics.correlation, lambda a, b: np.corrcoef(a, b)[0, 1], NUMBERS),
    ],
)
def test_a_weight_counts_as_that_many_copies_of_its_row(metric, plain, values):
    labels, predicted = values[0], values[1:]
    np.testing.assert_allclose(metric(predicted, labels), [plain(labels, p) for p in predicted])
    weights = np.random.default_rng(1).integers(3, size=(25, 2))
    expected = [[plain(labels.repeat(w), p.repeat(w)) for w in weights.T] for p in predicted]
    np.testing.assert_allclose(metric(predicted, labels, weights.astype(np.float32)), expected)


def test_a_constant_has_no_correlation_and_cannot_be_explained():
    constant = np.full(25, 0.1)
    assert target_metrics.correlation(constant[None], NUMBERS[0]).tolist() == [0]
    assert np.isnan(target_metrics.r2(NUMBERS, constant)).all()

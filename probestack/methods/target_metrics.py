"""Measure many probes at once, with the metrics that suit the type of their target.

As in `probestack.metrics`, predictions are (probe, row), and optional bootstrap `weights` are
(row, resample) and give a result a last axis of resamples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from probestack import metrics
from probestack.config.train import TargetType
from probestack.metrics import weighted_mean, weighted_sum

METRIC_TITLES: dict[TargetType, dict[str, str]] = {
    "binary": {"auroc": "AUROC", "accuracy": "accuracy", "macro_f1": "macro-F1"},
    "multiclass": {"accuracy": "accuracy", "macro_f1": "macro-F1"},
    "number": {"r2": "R²", "correlation": "correlation"},
}
"""The metrics of each type of target, by their column. The first one is the main metric."""


def main_metric(target_type: TargetType) -> tuple[str, str]:
    """Return the column and the title of the metric that sites are chosen and compared by."""
    return next(iter(METRIC_TITLES[target_type].items()))


@dataclass(frozen=True)
class ProbePredictions:
    """What some probes predict for the same rows."""

    values: np.ndarray
    """The predicted boolean, index of a class or number, as (probe, row)."""
    ranking: np.ndarray
    """What AUROC ranks the rows by. For a target that is not binary, this is `values`."""

    def __getitem__(self, index: Any) -> "ProbePredictions":
        return ProbePredictions(self.values[index], self.ranking[index])

    def metrics(
        self, target_type: TargetType, labels: np.ndarray
    ) -> dict[str, Callable[..., np.ndarray]]:
        """Return the metrics in `METRIC_TITLES`, each as a function of optional weights."""
        functions = {
            "auroc": partial(metrics.auroc, self.ranking),
            "accuracy": partial(accuracy, self.values),
            "macro_f1": partial(
                metrics.macro_f1 if target_type == "binary" else multiclass_macro_f1, self.values
            ),
            "r2": partial(r2, self.values),
            "correlation": partial(correlation, self.values),
        }
        return {name: partial(functions[name], labels) for name in METRIC_TITLES[target_type]}


def accuracy(
    predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    return weighted_mean(predicted == labels, weights)


def multiclass_macro_f1(
    predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the mean F1 of the classes that are true or predicted, as scikit-learn does."""
    total = n_classes = np.zeros(())
    for each in np.union1d(predicted, labels):
        is_predicted, is_true = predicted == each, labels == each
        size = weighted_sum(is_predicted, weights) + weighted_sum(is_true, weights)
        total = total + 2 * weighted_sum(is_predicted & is_true, weights) / np.maximum(1, size)
        n_classes = n_classes + (size > 0)
    return _ratio(total, np.broadcast_to(n_classes, weighted_mean(predicted, weights).shape))


def r2(predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the coefficient of determination. Labels that do not vary give NaN."""
    return 1 - _ratio(weighted_mean((predicted - labels) ** 2, weights), _variance(labels, weights))


def correlation(
    predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return Pearson's correlation. A constant prediction gives 0, and constant labels NaN."""
    x, y = _shifted(predicted), _shifted(labels)
    covariance = weighted_mean(x * y, weights) - weighted_mean(x, weights) * weighted_mean(
        y, weights
    )
    slope = np.nan_to_num(_ratio(covariance, np.sqrt(_variance(x, weights))))
    return _ratio(slope, np.sqrt(_variance(y, weights)))


def _shifted(values: np.ndarray) -> np.ndarray:
    """Subtract the first row, which makes a constant exactly 0 and keeps large numbers precise."""
    return values.astype(np.float64) - values[..., :1]


def _variance(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    values = _shifted(values)
    mean_square = weighted_mean(values**2, weights)
    variance = mean_square - weighted_mean(values, weights) ** 2
    # A resample may draw only equal values, and then leaves just a rounding error.
    return np.where(variance > 1e-12 * mean_square, variance, 0)


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)

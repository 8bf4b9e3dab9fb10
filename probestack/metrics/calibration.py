"""How well probabilities say how often answers are hallucinated."""

import numpy as np

from probestack.metrics.bootstrap import weighted_sum

_BINS = 10


def brier(
    probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    squares = (probabilities - labels) ** 2
    return weighted_sum(squares, weights) / weighted_sum(np.ones(len(labels)), weights)


def calibration_bins(
    probabilities: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of one scorer's ten bins of equal mass: mean probability, mean label, and rows.

    Equal probabilities share a bin, so that the order of the rows cannot matter.
    """
    n_lower = np.searchsorted(np.sort(probabilities), probabilities)
    _, bins, sizes = np.unique(
        n_lower * _BINS // len(labels), return_inverse=True, return_counts=True
    )
    return np.bincount(bins, probabilities) / sizes, np.bincount(bins, labels) / sizes, sizes


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    said, seen, sizes = calibration_bins(probabilities, labels)
    return float(np.average(np.abs(said - seen), weights=sizes))

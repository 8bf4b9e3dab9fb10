"""What comes of acting on a threshold."""

import numpy as np

from probestack.metrics.bootstrap import weighted_sum

_THRESHOLD_BINS = 100


def macro_f1(
    predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    counted = predicted & labels, predicted & ~labels, labels, ~labels
    return _macro_f1(*(weighted_sum(rows, weights) for rows in counted))


def _macro_f1(
    hits: np.ndarray, false_alarms: np.ndarray, n_positive: np.ndarray, n_negative: np.ndarray
) -> np.ndarray:
    errors = n_positive - hits + false_alarms
    rejections = n_negative - false_alarms
    halves = [right / np.maximum(1, 2 * right + errors) for right in (hits, rejections)]
    return halves[0] + halves[1]


def best_threshold(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The histogram bin edge of the scores with the best macro-F1; the lowest, on a tie."""
    flat = scores.reshape(-1, scores.shape[-1]).astype(np.float64)
    return np.array([_best_edge(row, labels) for row in flat]).reshape(scores.shape[:-1])


def _best_edge(scores: np.ndarray, labels: np.ndarray) -> float:
    edges = np.linspace(scores.min(), scores.max(), _THRESHOLD_BINS + 1)
    hits, false_alarms = (
        len(part) - np.searchsorted(np.sort(part), edges)
        for part in (scores[labels], scores[~labels])
    )
    return edges[_macro_f1(hits, false_alarms, labels.sum(), (~labels).sum()).argmax()]


def risk_coverage(
    scores: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One scorer's distinct scores, rising. With each: the share of the answers that score no
    higher, and the share of those that are hallucinated."""
    levels, level_of_row, counts = np.unique(scores, return_inverse=True, return_counts=True)
    kept = counts.cumsum()
    return levels, kept / len(scores), np.bincount(level_of_row, labels).cumsum() / kept

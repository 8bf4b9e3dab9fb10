"""Detection metrics, for many scorers at once. The positive class is `hallucinated`.

`scores` are (..., row) and rise with the positive class; `labels` are boolean (row,). A score at
or above a threshold predicts the positive class. `weights` are (row, resample): how often each
row was drawn. With them, a result gains a last axis of resamples.
"""

import warnings
from collections.abc import Callable
from math import prod

import numpy as np

# Few enough to stay in the processor's cache.
_RUNNING_SUMS_AT_ONCE = 2**22

_THRESHOLD_BINS = 100

_BINS = 10

_RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 2**21


def auroc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Ties count half. NaN where the labels are all alike."""
    counts = np.ones((len(labels), 1), np.float32) if weights is None else weights
    flat = scores.reshape(prod(scores.shape[:-1]), len(labels))
    at_once = max(1, _RUNNING_SUMS_AT_ONCE // max(1, counts.size))
    # Running sums cost more than look-ups, so they go over the smaller class.
    if labels.sum() < (~labels).sum():
        flat, labels = -flat, ~labels
    wins = np.empty((len(flat), counts.shape[1]))
    for start in range(0, len(flat), at_once):
        some = flat[start : start + at_once]
        wins[start : start + at_once] = _wins(
            some[:, labels], some[:, ~labels], counts[labels], counts[~labels]
        )
    with np.errstate(invalid="ignore"):
        areas = wins / (counts[labels].sum(0, float) * counts[~labels].sum(0, float))
    return _by_scorer(areas, scores, weights)


def _by_scorer(areas: np.ndarray, scores: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Shaped as the scorers are, and then by resample if there are weights."""
    return areas.reshape(scores.shape[:-1] + (() if weights is None else weights.shape[1:]))


def _wins(
    positives: np.ndarray,
    negatives: np.ndarray,
    positive_counts: np.ndarray,
    negative_counts: np.ndarray,
) -> np.ndarray:
    """(scorer, resample): the weight of the pairs in which the positive row scores higher."""
    order = np.argsort(negatives, axis=1)
    ranked = np.take_along_axis(negatives, order, axis=1)
    # (k, scorer, resample): the weight of each scorer's k lowest negatives.
    below = _running_sums(negative_counts[order.T])
    wins = np.empty(below.shape[1:])
    # Float32 counts exactly up to 2**24.
    exact = np.float32 if 2 * positives.shape[1] * negatives.shape[1] < 2**23 else np.float64
    for scorer, sums in enumerate(below.swapaxes(0, 1)):
        beaten, reached = (
            np.searchsorted(ranked[scorer], positives[scorer], side) for side in ("left", "right")
        )
        tied = np.flatnonzero(beaten < reached)
        outranked = sums[beaten]
        outranked[tied] = (outranked[tied] + sums[reached[tied]]) / 2
        wins[scorer] = np.einsum("ij,ij->j", outranked, positive_counts, dtype=exact)
    return wins


def _running_sums(values: np.ndarray) -> np.ndarray:
    """Along the first axis, from zero."""
    sums = np.zeros((len(values) + 1, *values.shape[1:]), values.dtype)
    if prod(values.shape[1:]) < 256:
        np.cumsum(values, axis=0, out=sums[1:])
    else:
        # numpy's own walks down each column in turn, which is several times slower.
        for index, row in enumerate(values):
            np.add(sums[index], row, out=sums[index + 1])
    return sums


def auprc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Average precision, as scikit-learn defines it."""
    counts = np.ones((len(labels), 1)) if weights is None else weights
    areas = []
    for row in scores.reshape(-1, len(labels)):
        hits, flagged = _flagged_at_each_level(row, labels, counts)
        with np.errstate(invalid="ignore"):
            gains = np.diff(hits, axis=0) * hits[1:] / np.maximum(1, flagged[1:])
            areas.append(gains.sum(0, float) / hits[-1])
    return _by_scorer(np.array(areas), scores, weights)


def roc_curve(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One scorer's false and true positive rates, from the origin."""
    hits, flagged = _flagged_at_each_level(scores, labels, np.ones((len(labels), 1)))
    return (flagged - hits)[:, 0] / (~labels).sum(), hits[:, 0] / labels.sum()


def _flagged_at_each_level(
    scores: np.ndarray, labels: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(level, resample): the positives, and all rows, as the threshold falls past each score."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], prepend=np.inf, append=-np.inf))
    ranked = counts[order]
    return _running_sums(ranked * labels[order, None])[ends], _running_sums(ranked)[ends]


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


def bootstrap(statistic: Callable[[np.ndarray], np.ndarray], groups: np.ndarray) -> np.ndarray:
    """A statistic of weights, as (..., resample). The rows of one group are drawn together."""
    _, group_of_row = np.unique(groups, return_inverse=True)
    n_groups = int(group_of_row.max()) + 1
    random, at_once = np.random.default_rng(0), max(1, _WEIGHTS_AT_ONCE // len(groups))
    parts = []
    for start in range(0, _RESAMPLES, at_once):
        draws = random.integers(n_groups, size=(min(at_once, _RESAMPLES - start), n_groups))
        counts = np.stack([np.bincount(draw, minlength=n_groups) for draw in draws], axis=1)
        parts.append(statistic(counts[group_of_row].astype(np.float32)))
    return np.concatenate(parts, axis=-1)


def interval(resampled: np.ndarray) -> np.ndarray:
    """The low and high ends, (2, ...), of the middle 95%. Resamples of one class do not count."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        ends = [np.nanquantile(resampled, share, axis=-1) for share in (0.025, 0.975)]
    return np.array(ends)


def weighted_sum(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Over the rows, which are the last axis."""
    return values.sum(-1) if weights is None else values.astype(np.float64) @ weights

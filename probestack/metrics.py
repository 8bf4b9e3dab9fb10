"""Compute detection metrics for many scorers at once. The positive class is `hallucinated`.

`scores` are (..., row) and rise with the positive class; `labels` are boolean (row,). A score at or
above a threshold predicts the positive class. `weights` are (row, resample), and say how often each
row was drawn. With them, a result gains a last axis of resamples.
"""

import warnings
from collections.abc import Callable
from math import prod

import numpy as np

# This many running sums fit in the processor's cache.
_RUNNING_SUMS_AT_ONCE = 2**22

_THRESHOLD_BINS = 100

_CALIBRATION_BINS = 10

_RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 2**21

# A normal variable stays within this many standard deviations in 95% of draws.
_Z = 1.96


def auroc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the area under the ROC curve. Ties count half, and one class alone gives NaN."""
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
    """Reshape areas to the scorers' shape, followed by the resamples if there are weights."""
    return areas.reshape(scores.shape[:-1] + (() if weights is None else weights.shape[1:]))


def _wins(
    positives: np.ndarray,
    negatives: np.ndarray,
    positive_counts: np.ndarray,
    negative_counts: np.ndarray,
) -> np.ndarray:
    """Return the weight of the pairs in which the positive scores higher, as (scorer, resample)."""
    order = np.argsort(negatives, axis=1)
    ranked = np.take_along_axis(negatives, order, axis=1)
    # This is the weight of each scorer's k lowest negatives, as (k, scorer, resample).
    below = _running_sums(negative_counts[order.T])
    wins = np.empty(below.shape[1:])
    # Float32 counts exactly up to 2**24.
    exact = np.float32 if 2 * positives.shape[1] * negatives.shape[1] < 2**23 else np.float64
    for scorer, sums in enumerate(below.swapaxes(0, 1)):
        # Searching in order is several times as fast.
        rising = np.argsort(positives[scorer])
        beaten, reached = np.empty((2, len(rising)), np.intp)
        beaten[rising], reached[rising] = (
            ranked[scorer].searchsorted(positives[scorer, rising], side)
            for side in ("left", "right")
        )
        tied = np.flatnonzero(beaten < reached)
        outranked = sums[beaten]
        outranked[tied] = (outranked[tied] + sums[reached[tied]]) / 2
        wins[scorer] = np.einsum("ij,ij->j", outranked, positive_counts, dtype=exact)
    return wins


def _running_sums(values: np.ndarray) -> np.ndarray:
    """Return the cumulative sums along the first axis, starting with zero."""
    sums = np.zeros((len(values) + 1, *values.shape[1:]), values.dtype)
    if prod(values.shape[1:]) < 256:
        np.cumsum(values, axis=0, out=sums[1:])
    else:
        # numpy's cumsum walks down each column in turn, which is several times slower.
        for index, row in enumerate(values):
            np.add(sums[index], row, out=sums[index + 1])
    return sums


def auprc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the average precision, as scikit-learn defines it."""
    counts = np.ones((len(labels), 1)) if weights is None else weights
    areas = []
    for row in scores.reshape(-1, len(labels)):
        true_positives, flagged = _flagged_at_each_level(row, labels, counts)
        with np.errstate(invalid="ignore"):
            gains = (
                np.diff(true_positives, axis=0) * true_positives[1:] / np.maximum(1, flagged[1:])
            )
            areas.append(gains.sum(0, float) / true_positives[-1])
    return _by_scorer(np.array(areas), scores, weights)


def roc_curve(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one scorer's false and true positive rates, starting at the origin."""
    true_positives, flagged = _flagged_at_each_level(scores, labels, np.ones((len(labels), 1)))
    return (flagged - true_positives)[:, 0] / (~labels).sum(), true_positives[:, 0] / labels.sum()


def _flagged_at_each_level(
    scores: np.ndarray, labels: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the flagged positives and all flagged rows as the threshold falls past each score.

    Both results are (level, resample).
    """
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], prepend=np.inf, append=-np.inf))
    ranked = counts[order]
    return _running_sums(ranked * labels[order, None])[ends], _running_sums(ranked)[ends]


def macro_f1(
    predicted: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the mean of the two classes' F1 scores."""
    counted = predicted & labels, predicted & ~labels, labels, ~labels
    return _macro_f1(*(weighted_sum(rows, weights) for rows in counted))


def _macro_f1(
    true_positives: np.ndarray,
    false_positives: np.ndarray,
    n_positive: np.ndarray,
    n_negative: np.ndarray,
) -> np.ndarray:
    errors = n_positive - true_positives + false_positives
    true_negatives = n_negative - false_positives
    by_class = [
        right / np.maximum(1, 2 * right + errors) for right in (true_positives, true_negatives)
    ]
    return by_class[0] + by_class[1]


def best_threshold(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the histogram bin edge with the best macro-F1, or the lowest such edge on a tie."""
    flat = scores.reshape(-1, scores.shape[-1]).astype(np.float64)
    return np.array([_best_edge(row, labels) for row in flat]).reshape(scores.shape[:-1])


def _best_edge(scores: np.ndarray, labels: np.ndarray) -> float:
    edges = np.linspace(scores.min(), scores.max(), _THRESHOLD_BINS + 1)
    true_positives, false_positives = (
        len(part) - np.searchsorted(np.sort(part), edges)
        for part in (scores[labels], scores[~labels])
    )
    return edges[_macro_f1(true_positives, false_positives, labels.sum(), (~labels).sum()).argmax()]


def risk_coverage(
    scores: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one scorer's distinct scores in rising order, with the coverage and risk at each.

    Coverage is the share of the answers that score no higher. Risk is the share of those answers
    that are hallucinated.
    """
    levels, level_of_row, counts = np.unique(scores, return_inverse=True, return_counts=True)
    kept = counts.cumsum()
    return levels, kept / len(scores), np.bincount(level_of_row, labels).cumsum() / kept


def brier(
    probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the mean squared error of the probabilities."""
    return weighted_mean((probabilities - labels) ** 2, weights)


def calibration_bins(
    probabilities: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean probability, mean label and size of one scorer's ten equal-mass bins.

    Equal probabilities share a bin, so that the order of the rows cannot matter.
    """
    n_lower = np.searchsorted(np.sort(probabilities), probabilities)
    _, bins, sizes = np.unique(
        n_lower * _CALIBRATION_BINS // len(labels), return_inverse=True, return_counts=True
    )
    return np.bincount(bins, probabilities) / sizes, np.bincount(bins, labels) / sizes, sizes


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the expected calibration error over equal-mass bins."""
    predicted, observed, sizes = calibration_bins(probabilities, labels)
    return float(np.average(np.abs(predicted - observed), weights=sizes))


def bootstrap(statistic: Callable[[np.ndarray], np.ndarray], groups: np.ndarray) -> np.ndarray:
    """Evaluate a statistic of row weights on bootstrap resamples, giving (..., resample).

    The rows of one group are drawn together.
    """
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
    """Return the ends of the middle 95% as (2, ...), ignoring resamples with only one class."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        ends = [np.nanquantile(resampled, share, axis=-1) for share in (0.025, 0.975)]
    return np.array(ends)


def share_interval(share: float, count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share of so many rows."""
    prior = _Z**2 / count
    margin = np.sqrt(prior * share * (1 - share) + prior**2 / 4)
    low, high = ((share + prior / 2 + side * margin) / (1 + prior) for side in (-1, 1))
    return max(0.0, float(low)), min(1.0, float(high))


def auroc_score_interval(areas: np.ndarray, n_positive: int, n_negative: int) -> np.ndarray:
    """Return Newcombe's 95% score interval of each AUROC, as (2, ...).

    It needs only the classes' sizes. Unlike the bootstrap's, it has a width at an AUROC of 1.
    """
    true = np.linspace(0, 1, 2001)
    shape = (1 - true) / (2 - true) + true / (1 + true)
    variance = true * (1 - true) * (1 + ((n_positive + n_negative) / 2 - 1) * shape)
    plausible = (areas[..., None] - true) ** 2 <= _Z**2 * variance / (n_positive * n_negative)
    return np.array([true[plausible.argmax(-1)], true[::-1][plausible[..., ::-1].argmax(-1)]])


def weighted_sum(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Sum over the rows, which are the last axis."""
    return values.sum(-1) if weights is None else values.astype(np.float64) @ weights


def weighted_mean(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Average over the rows, which are the last axis. No rows give NaN."""
    with np.errstate(invalid="ignore"):
        return weighted_sum(values, weights) / weighted_sum(np.ones(values.shape[-1]), weights)

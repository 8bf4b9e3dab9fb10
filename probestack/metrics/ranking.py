"""How well scores put hallucinated answers above right ones."""

from math import prod

import numpy as np

# Few enough to stay in the processor's cache.
_RUNNING_SUMS_AT_ONCE = 2**22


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

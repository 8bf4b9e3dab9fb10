"""Detection metrics, for many scorers at once. The positive class is `hallucinated`.

`scores` are (..., row) and rise with the positive class; `labels` are boolean (row,). A score at
or above a threshold predicts the positive class.
"""

from math import prod

import numpy as np

_THRESHOLD_BINS = 100
_RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 50


def auroc(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Ties count half. NaN where the labels are all alike."""
    flat = scores.reshape(prod(scores.shape[:-1]), len(labels))
    weights = np.ones((1, len(labels)))
    return np.array([_weighted_auroc(row, labels, weights)[0] for row in flat]).reshape(
        scores.shape[:-1]
    )


def _weighted_auroc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """One scorer under each (resample, row) weighting of the rows."""
    negatives = np.flatnonzero(~labels)[np.argsort(scores[~labels])]
    # The weight of the first k negatives, by rising score.
    below = np.zeros((len(weights), len(negatives) + 1))
    np.cumsum(weights[:, negatives], axis=1, out=below[:, 1:])
    beaten, reached = (
        np.searchsorted(scores[negatives], scores[labels], side) for side in ("left", "right")
    )
    positives = weights[:, labels]
    wins = (positives * (below[:, beaten] + below[:, reached])).sum(1) / 2
    with np.errstate(invalid="ignore"):
        return wins / (positives.sum(1) * below[:, -1])


def auroc_interval(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, seed: int = 0
) -> tuple[float, float]:
    """A 95% bootstrap interval for one scorer. Rows of one group are resampled together."""
    _, group_of_row = np.unique(groups, return_inverse=True)
    n_groups = int(group_of_row.max()) + 1
    random = np.random.default_rng(seed)
    chances = np.full(n_groups, 1 / n_groups)
    values = [
        _weighted_auroc(
            scores,
            labels,
            random.multinomial(n_groups, chances, _RESAMPLES_AT_ONCE)[:, group_of_row],
        )
        for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE)
    ]
    low, high = np.nanquantile(values, [0.025, 0.975])
    return float(low), float(high)


def macro_f1(predicted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    hits, false_alarms = predicted[..., labels].sum(-1), predicted[..., ~labels].sum(-1)
    return _macro_f1(hits, false_alarms, labels)


def _macro_f1(hits: np.ndarray, false_alarms: np.ndarray, labels: np.ndarray) -> np.ndarray:
    errors = labels.sum() - hits + false_alarms
    rejections = (~labels).sum() - false_alarms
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
    return edges[_macro_f1(hits, false_alarms, labels).argmax()]

"""The bootstrap by question. Every scorer meets the same resamples, so differences are paired."""

import warnings
from collections.abc import Callable

import numpy as np

_RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 2**21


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

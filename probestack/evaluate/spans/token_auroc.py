"""Compute the AUROC of tokens on bootstrap resamples of sources, without revisiting each token."""

from dataclasses import dataclass

import numpy as np

from probestack import metrics

_BINS = 64


@dataclass(frozen=True)
class TokenAuroc:
    """One scorer's exact AUROC, with a histogram of each source's scores by class.

    A resample's AUROC is the exact one plus the change in that of the weighted histograms. So a
    thousand resamples cost little more than one pass over the tokens.
    """

    exact: float
    histograms: np.ndarray
    """The counts of negative and of positive tokens, as (2, bin, source)."""

    @classmethod
    def of(
        cls, scores: np.ndarray, labels: np.ndarray, sources: np.ndarray, n_sources: int
    ) -> "TokenAuroc":
        """Count the tokens, given each one's score, label and number of its source."""
        # No bin holds more than a small share of the positives, except where their scores tie.
        positives = np.sort(scores[labels])
        edges = np.unique(positives[:: -(-len(positives) // (_BINS - 1)) or 1])
        cells = (labels * _BINS + np.searchsorted(edges, scores, "right")) * n_sources + sources
        counts = np.bincount(cells, minlength=2 * _BINS * n_sources).astype(np.float32)
        # The exact area is several times faster to find from sorted scores.
        ranked = np.concatenate([np.sort(scores[~labels]), positives])
        return cls(float(metrics.auroc(ranked, np.sort(labels))), counts.reshape(2, _BINS, -1))

    def __call__(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the AUROC, or that of each resample for weights of shape (source, resample)."""
        if weights is None:
            return np.array(self.exact)
        change = _area(self.histograms @ weights) - _area(self.histograms.sum(-1))
        return np.clip(self.exact + change, 0, 1)


def _area(counts: np.ndarray) -> np.ndarray:
    negatives, positives = counts.astype(np.float64)
    wins = (positives * (negatives.cumsum(0) - negatives / 2)).sum(0)
    with np.errstate(invalid="ignore"):
        return wins / (positives.sum(0) * negatives.sum(0))

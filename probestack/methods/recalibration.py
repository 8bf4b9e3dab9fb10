"""Map a detector's probabilities to those that hold on other rows, by Platt scaling."""

import numpy as np

from probestack.methods.rules import fit_logistic, sigmoid, softly_bounded
from probestack.metrics import best_threshold
from probestack.store.records import StoredFields

# With a slope of zero or less, the order of the answers would be lost or reversed.
_MIN_SLOPE = 0.01
_MIN_PROBABILITY = 1e-15


class Recalibration(StoredFields):
    """A rising map of probabilities, and the new probability at which an answer is flagged."""

    slope: float
    bias: float
    threshold: float = 0.5

    @classmethod
    def fit(cls, probabilities: np.ndarray, labels: np.ndarray) -> "Recalibration":
        """Fit the map by logistic regression, and then the threshold of the best macro-F1."""
        logits = logits_of(probabilities)
        (slope,), bias = fit_logistic(logits[None], labels)
        # A slope that is raised turns about the mean logit.
        kept = max(float(slope), _MIN_SLOPE)
        fitted = cls(slope=kept, bias=bias + (slope - kept) * logits.mean())
        threshold = best_threshold(fitted.apply(probabilities), labels)
        return fitted.model_copy(update={"threshold": float(threshold)})

    def apply(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the new probabilities."""
        return sigmoid(self.slope * logits_of(probabilities) + self.bias)


def logits_of(probabilities: np.ndarray) -> np.ndarray:
    clipped = probabilities.astype(np.float64).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return softly_bounded(np.log(clipped) - np.log1p(-clipped))

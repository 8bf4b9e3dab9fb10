"""A rule is all that a detection method has learnt: how to get one score from named inputs.

The tables, a test on another store and a live detector all score through it.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from probestack.store.records import Fields
from probestack.train.answer_scores import ANSWER_SCORES

Values = Mapping[str, np.ndarray]
"""By input, a value for each row: a probe's probability, or one of `ANSWER_SCORES`."""

# Float32 probabilities say little beyond this.
_SUREST = 1e-6


class Rule(Fields):
    description: str
    inputs: tuple[str, ...]
    combine: Literal["only", "surest", "vote", "stack"] = "only"
    weights: tuple[float, ...] = ()
    """Of a stack's inputs."""
    cuts: tuple[float, ...] = ()
    """In a vote, each input's own threshold."""
    bias: float = 0
    threshold: float = 0.5
    """A score at or above it means hallucinated."""
    calibration: tuple[float, float] | None = None
    """For a score that is no probability: the slope and bias of a logit on its arcsinh."""

    def scores(self, values: Values) -> np.ndarray:
        if self.combine == "stack":
            return sigmoid(self.weights @ logits_of(self.inputs, values) + self.bias)
        matrix = np.array([values[name] for name in self.inputs], np.float64)
        if self.combine == "vote":
            return (matrix >= np.array(self.cuts)[:, None]).mean(0)
        # The probability furthest from a half is the one of least entropy.
        return np.take_along_axis(matrix, np.abs(matrix - 0.5).argmax(0, keepdims=True), 0)[0]

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        if self.calibration is None:
            return scores
        slope, bias = self.calibration
        return sigmoid(slope * np.arcsinh(scores) + bias)


def at_rows(values: Values, places: np.ndarray) -> Values:
    return {name: scores[places] for name, scores in values.items()}


def logits_of(names: Sequence[str], values: Values) -> np.ndarray:
    """(input, row), as a stack adds them up. An answer's score has arcsinh in a logit's place."""
    matrix = np.array([values[name] for name in names], np.float64)
    clipped = matrix.clip(_SUREST, 1 - _SUREST)
    scaled = np.log(clipped / (1 - clipped))
    of_answer = [name in ANSWER_SCORES for name in names]
    scaled[of_answer] = np.arcsinh(matrix[of_answer])
    return scaled


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def fit_logit(inputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights and a bias for a few inputs, (input, row). For one, this is Platt's scaling."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(inputs.T)
    fitted = LogisticRegression(solver="newton-cholesky").fit(scaler.transform(inputs.T), labels)
    weights = fitted.coef_[0] / scaler.scale_
    return weights, float(fitted.intercept_[0] - weights @ scaler.mean_)

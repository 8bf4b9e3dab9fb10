"""Scores that need only an answer's token probabilities. Each rises with hallucination."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from probestack.store import schema
from probestack.store.records import StoredFields
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot

InputValues = Mapping[str, np.ndarray]
"""By input, a value for each row: a probe's probability, or one of `ANSWER_SCORES`."""

# Float32 probabilities say little beyond this.
_SUREST = 1e-6


@dataclass(frozen=True)
class AnswerScore:
    of_tokens: pl.Expr
    description: str


_SURPRISALS = pl.col("token_logprobs").cast(pl.List(pl.Float64)).list.eval(-pl.element()).list
_ENTROPIES = pl.col("token_entropies").cast(pl.List(pl.Float64)).list

# An empty answer counts as a certain one.
ANSWER_SCORES = {
    "PE": AnswerScore(_SURPRISALS.sum(), "surprisal of the answer's tokens"),
    "LN-PE": AnswerScore(_SURPRISALS.mean().fill_null(0), "mean surprisal of the answer's tokens"),
    "sequence-probability": AnswerScore(
        -(-_SURPRISALS.sum()).exp(), "the answer's probability, negated"
    ),
    "least-probability": AnswerScore(
        -(-_SURPRISALS.max().fill_null(0)).exp(), "least token probability, negated"
    ),
    "token-entropy": AnswerScore(
        _ENTROPIES.mean().fill_null(0), "mean entropy of the answer's tokens"
    ),
    "length": AnswerScore(_SURPRISALS.len().cast(pl.Float64), "number of answer tokens"),
}


def answer_scores(tokens: pl.DataFrame) -> dict[str, np.ndarray]:
    """From the columns `token_logprobs` and `token_entropies`."""
    scores = tokens.select(**{name: score.of_tokens for name, score in ANSWER_SCORES.items()})
    return {column.name: column.to_numpy() for column in scores}


def run_answer_scores(snapshot: Snapshot, run: ProbeRun) -> dict[str, np.ndarray]:
    """For each of the run's rows. The store's own come first."""
    is_own = pl.col("store").is_null()
    stored = snapshot.samples.select(schema.TOKEN_SCORES).collect()
    own = stored[snapshot.places_of(run.rows.filter(is_own))]
    return answer_scores(pl.concat([own, run.rows.filter(~is_own).select(schema.TOKEN_SCORES)]))


class DecisionRule(StoredFields):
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

    def scores(self, values: InputValues) -> np.ndarray:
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


def at_rows(values: InputValues, places: np.ndarray) -> InputValues:
    return {name: scores[places] for name, scores in values.items()}


def logits_of(names: Sequence[str], values: InputValues) -> np.ndarray:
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

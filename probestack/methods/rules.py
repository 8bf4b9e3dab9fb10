"""Define decision rules, which combine probes and answer scores into a method's score.

An answer score needs only the answer's token probabilities. Every score rises with hallucination.
"""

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
"""Each input's value for each row: a probe's probability, or one of `ANSWER_SCORES`."""

# A float32 probability that is closer than this to 0 or 1 has too few digits to be used.
_MIN_PROBABILITY = 1e-6


@dataclass(frozen=True)
class AnswerScore:
    """A score that is computed from the log-probabilities or entropies of an answer's tokens."""

    expression: pl.Expr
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
    """Compute every answer score from the columns `token_logprobs` and `token_entropies`."""
    scores = tokens.select(**{name: score.expression for name, score in ANSWER_SCORES.items()})
    return {column.name: column.to_numpy() for column in scores}


def run_answer_scores(snapshot: Snapshot, run: ProbeRun) -> dict[str, np.ndarray]:
    """Compute the answer scores of a run's rows. Those of the run's own store come first."""
    is_own = pl.col("store").is_null()
    stored = snapshot.samples.select(schema.TOKEN_SCORES).collect()
    own = stored[snapshot.places_of(run.rows.filter(is_own))]
    return answer_scores(pl.concat([own, run.rows.filter(~is_own).select(schema.TOKEN_SCORES)]))


class DecisionRule(StoredFields):
    """How a method combines its inputs into a score, and at which score it flags an answer."""

    description: str
    inputs: tuple[str, ...]
    """The names of the probes and scores that it reads."""
    combine: Literal["only", "surest", "vote", "stack"] = "only"
    """Take the only input, the most confident one, the share of votes, or a logistic regression."""
    weights: tuple[float, ...] = ()
    """The weight of each input in a stack."""
    cuts: tuple[float, ...] = ()
    """The threshold of each input in a vote."""
    bias: float = 0
    threshold: float = 0.5
    """The score at or above which an answer is predicted to be hallucinated."""
    calibration: tuple[float, float] | None = None
    """The slope and bias that map arcsinh(score) to a logit, if the score is not a probability."""

    def scores(self, values: InputValues) -> np.ndarray:
        """Return the method's score for each row."""
        if self.combine == "stack":
            return sigmoid(self.weights @ stack_inputs(self.inputs, values) + self.bias)
        matrix = np.array([values[name] for name in self.inputs], np.float64)
        if self.combine == "vote":
            return (matrix >= np.array(self.cuts)[:, None]).mean(0)
        # The probability furthest from a half is the one of least entropy.
        return np.take_along_axis(matrix, np.abs(matrix - 0.5).argmax(0, keepdims=True), 0)[0]

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Convert the method's scores to probabilities of hallucination."""
        if self.calibration is None:
            return scores
        slope, bias = self.calibration
        return sigmoid(slope * np.arcsinh(scores) + bias)


def at_rows(values: InputValues, row_indices: np.ndarray) -> InputValues:
    """Select some rows of every input."""
    return {name: scores[row_indices] for name, scores in values.items()}


def stack_inputs(names: Sequence[str], values: InputValues) -> np.ndarray:
    """Return the (input, row) matrix that a stack weights and sums.

    A probe contributes its logit, and an answer score contributes its arcsinh.
    """
    matrix = np.array([values[name] for name in names], np.float64)
    clipped = matrix.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    scaled = np.log(clipped / (1 - clipped))
    is_answer_score = [name in ANSWER_SCORES for name in names]
    scaled[is_answer_score] = np.arcsinh(matrix[is_answer_score])
    return scaled


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def fit_logistic(inputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit a logistic regression to a few inputs (input, row), and return its weights and bias.

    With one input, this is Platt scaling.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(inputs.T)
    fitted = LogisticRegression(solver="newton-cholesky").fit(scaler.transform(inputs.T), labels)
    weights = fitted.coef_[0] / scaler.scale_
    return weights, float(fitted.intercept_[0] - weights @ scaler.mean_)

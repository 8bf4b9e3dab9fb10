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
"""Each input's value for each row: a probe's probability, or one of `ANSWER_SCORES`.

A probe's logits are under its `logit_key`. Probes that release 1 trained have none.
"""

# A float32 probability that is closer than this to 0 or 1 has too few digits to be used.
_MIN_PROBABILITY = 1e-6
_MAX_LOGIT = np.log(1 / _MIN_PROBABILITY - 1)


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
            return sigmoid(self.logits(values))
        matrix = np.array([values[name] for name in self.inputs], np.float64)
        if self.combine == "vote":
            return (matrix >= np.array(self.cuts)[:, None]).mean(0)
        # The probability furthest from a half is the one of least entropy.
        margins = _logits(self.inputs, values) if self.has_logits(values) else matrix - 0.5
        return _most_confident(matrix, margins)

    def has_logits(self, values: InputValues) -> bool:
        """Return whether the score is a probability whose logit is known, even if it saturates."""
        return self.combine != "vote" and _have_logits(self.inputs, values)

    def logits(self, values: InputValues) -> np.ndarray:
        """Return the logit of each row's score, for a stack or a rule that `has_logits`."""
        if self.combine == "stack":
            return self.weights @ stack_inputs(self.inputs, values) + self.bias
        logits = _logits(self.inputs, values)
        return _most_confident(logits, logits)

    def ranking(self, values: InputValues) -> np.ndarray:
        """Return what rows are ranked by: the logits where they are known, or else the scores."""
        return self.logits(values) if self.has_logits(values) else self.scores(values)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Convert the method's scores to probabilities of hallucination."""
        if self.calibration is None:
            return scores
        slope, bias = self.calibration
        return sigmoid(slope * np.arcsinh(scores) + bias)

    @property
    def rises(self) -> bool:
        """Whether the probability rises with the score. Calibration may find that it falls."""
        return self.calibration is None or self.calibration[0] > 0

    @property
    def probability_threshold(self) -> float:
        """The `threshold` on the scale of the probabilities."""
        return float(self.probabilities(np.array(self.threshold)))


def logit_key(name: str) -> str:
    """Return the key of a probe's logits among the input values."""
    return f"{name}:logit"


def probe_ranking(name: str, values: InputValues) -> np.ndarray:
    """Return a probe's logits, or its probabilities if it has none."""
    return values.get(logit_key(name), values[name])


def _have_logits(names: Sequence[str], values: InputValues) -> bool:
    probes = [name for name in names if name not in ANSWER_SCORES]
    return bool(probes) and all(logit_key(name) in values for name in probes)


def _logits(names: Sequence[str], values: InputValues) -> np.ndarray:
    return np.array([values[logit_key(name)] for name in names], np.float64)


def _most_confident(matrix: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Take each row's value from the input with the largest margin. Both are (input, row)."""
    return np.take_along_axis(matrix, np.abs(margins).argmax(0, keepdims=True), 0)[0]


def at_rows(values: InputValues, row_indices: np.ndarray) -> InputValues:
    """Select some rows of every input."""
    return {name: scores[row_indices] for name, scores in values.items()}


def stack_inputs(names: Sequence[str], values: InputValues) -> np.ndarray:
    """Return the (input, row) matrix that a stack weights and sums.

    A probe contributes its logit, and an answer score contributes its arcsinh. So that no probe
    outvotes all the others, a logit grows only logarithmically beyond `_MAX_LOGIT`. One that is
    recovered from a probability stops there.
    """
    matrix = np.array([values[name] for name in names], np.float64)
    clipped = matrix.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    scaled = np.log(clipped / (1 - clipped))
    is_answer_score = np.array([name in ANSWER_SCORES for name in names])
    if _have_logits(names, values):
        logits = _logits([name for name in names if name not in ANSWER_SCORES], values)
        scaled[~is_answer_score] = softly_bounded(logits)
    scaled[is_answer_score] = np.arcsinh(matrix[is_answer_score])
    return scaled


def softly_bounded(logits: np.ndarray) -> np.ndarray:
    """Let logits grow only logarithmically beyond `_MAX_LOGIT`."""
    bounded = logits.clip(-_MAX_LOGIT, _MAX_LOGIT)
    return bounded + np.arcsinh(logits - bounded)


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

"""Scores that need only an answer's token probabilities. Each rises with hallucination."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from probestack.store import schema
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot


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

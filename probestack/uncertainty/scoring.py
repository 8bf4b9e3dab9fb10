"""Score a store's questions by their sampled answers, and save the scores in the store."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import starmap

import numpy as np
import polars as pl

from probestack.cluster.workers import Cluster
from probestack.config.labels import Equivalence, UncertaintyConfig
from probestack.errors import StoreError
from probestack.models.pair_classifier import Pair
from probestack.progress import progress_bar
from probestack.store import schema
from probestack.store.derived import StoredScore, find_score, write_score
from probestack.store.snapshot import Snapshot
from probestack.store.sql import matching_rows
from probestack.uncertainty.base import PairScorer, Question, Sample, ScoreContext
from probestack.uncertainty.helpers import HelperModel, cached_scorer, find_helper_model
from probestack.uncertainty.registry import SCORES, chosen_scores

_QUESTIONS_AT_ONCE = 128


@dataclass(frozen=True)
class ScoreGroup:
    """Scores that are computed together, because they share a helper model or need none."""

    names: list[str]
    helper: HelperModel | None


def plan_scoring(config: UncertaintyConfig) -> list[ScoreGroup]:
    """Group the scores, and find and check their helper models without loading any weights."""
    by_helper: dict[str | None, list[str]] = {}
    for name in chosen_scores(config):
        by_helper.setdefault(SCORES[name].model_setting, []).append(name)
    return [
        ScoreGroup(names, find_helper_model(key, config) if key else None)
        for key, names in by_helper.items()
    ]


def score_store(
    snapshot: Snapshot, config: UncertaintyConfig, cluster: Cluster | None = None
) -> list[StoredScore]:
    """Compute and save the chosen scores, and return them.

    Helper models run on the cluster's workers, or without a cluster in this process.
    """
    if snapshot.n_draws == 1:
        raise StoreError(
            f"The store {snapshot.files.location} has no sampled answers to score; extract to a "
            "new one with --samples 10."
        )
    snapshot.files.require_atomic_create()
    keys, scores = _keys_to_score(snapshot, config.where), []
    for group in plan_scoring(config):
        scores += _score(snapshot, keys, group, config.equivalence, cluster)
    return scores


def _keys_to_score(snapshot: Snapshot, where: str | None) -> pl.DataFrame:
    """Return the keys of the main answers that meet the condition."""
    keys = snapshot.main_samples.select(schema.ANSWER_KEY).collect()
    row_numbers = matching_rows(snapshot.labelled(None).filter(draw=0), where) if where else None
    if row_numbers is not None:
        keys = keys[row_numbers]
    if keys.is_empty():
        condition = f" that meets the condition {where!r}" if where else ""
        raise StoreError(f"The store {snapshot.files.location} has no question{condition}.")
    return keys


def _score(
    snapshot: Snapshot,
    keys: pl.DataFrame,
    group: ScoreGroup,
    equivalence: Equivalence,
    cluster: Cluster | None,
) -> list[StoredScore]:
    """Compute and save one group of scores.

    Stored values that needed a helper model are reused. The others are cheap to compute again.
    """
    model = group.helper.identity if group.helper else {}
    identities = {
        name: model | ({"equivalence": equivalence} if SCORES[name].uses_clusters else {})
        for name in group.names
    }
    if group.helper:
        missing = (_unscored(snapshot, keys, *score) for score in identities.items())
        keys = pl.concat(missing)
    tables = _compute(snapshot, keys, group, equivalence, cluster)
    return [
        write_score(snapshot.files, StoredScore(name, identities[name], pl.concat(parts)))
        for name, parts in tables.items()
    ]


def _unscored(
    snapshot: Snapshot, keys: pl.DataFrame, name: str, identity: dict[str, str]
) -> pl.DataFrame:
    """Return the keys for which the store has no value of this score with this identity."""
    stored = find_score(snapshot.files, name)
    is_current = stored and stored.helper == identity
    return keys.join(stored.table, schema.ANSWER_KEY, "anti") if stored and is_current else keys


def _compute(
    snapshot: Snapshot,
    keys: pl.DataFrame,
    group: ScoreGroup,
    equivalence: Equivalence,
    cluster: Cluster | None,
) -> dict[str, list[pl.DataFrame]]:
    """Return each score's values for the given keys, as one table for each batch of questions."""
    tables = {name: [pl.DataFrame(schema=schema.SCORES)] for name in group.names}
    if keys.is_empty():
        return tables
    columns = *schema.ANSWER_KEY, "question", "response", "response_tokens", "token_logprobs"
    prompt = snapshot.manifest.recipe.prompt
    samples = snapshot.samples.select(*columns, *["choices"] * prompt.shows_choices)
    wanted = samples.join(keys.lazy(), "id", "semi", maintain_order="left").collect()
    rows, n_draws, helper = schema.with_optional_inputs(wanted), snapshot.n_draws, group.helper
    title = f"Scoring by {helper.identity['model']}" if helper else "Scoring"
    n_pairs = min(len(rows), _QUESTIONS_AT_ONCE * n_draws) * n_draws
    scorer = (
        cached_scorer(snapshot.files, helper, cluster, n_pairs)
        if helper
        else nullcontext(_no_helper_model)
    )
    with (
        scorer as score_pairs,
        progress_bar(title, len(rows) // n_draws, "questions") as advance,
    ):
        for batch in rows.iter_slices(_QUESTIONS_AT_ONCE * n_draws):
            questions = _questions(batch, n_draws)
            for name, parts in tables.items():
                counted = _CountingScorer(score_pairs, [set() for _ in questions])
                context = ScoreContext(counted, equivalence, prompt.task)
                values = SCORES[name].score(questions, context)
                found = {"score": values, "helper_passes": list(map(len, counted.pairs))}
                scored = batch.filter(draw=0).hstack(pl.DataFrame(found))
                parts.append(schema.conform(scored, schema.SCORES))
            advance(len(questions))
    return tables


def _no_helper_model(by_question: Sequence[Sequence[Pair]]) -> list[np.ndarray]:
    raise AssertionError("this score is listed as needing no helper model")


@dataclass(frozen=True)
class _CountingScorer:
    """Record each question's distinct pairs. They are a score's cost, even if they were cached."""

    score_pairs: PairScorer
    pairs: list[set[Pair]]

    def __call__(self, by_question: Sequence[Sequence[Pair]]) -> list[np.ndarray]:
        for seen, pairs in zip(self.pairs, by_question, strict=True):
            seen.update(pairs)
        return self.score_pairs(by_question)


def _questions(rows: pl.DataFrame, n_draws: int) -> list[Question]:
    """Group consecutive rows into questions. The first of each `n_draws` is the main answer."""
    surprisals = pl.col("token_logprobs").list.eval(-pl.element())
    answers = list(starmap(Sample, rows.select("response", "response_tokens", surprisals).rows()))
    asked = rows["question", "choices"].gather_every(n_draws).rows()
    return [
        Question(text, answers[first], answers[first + 1 : first + n_draws], tuple(choices or ()))
        for first, (text, choices) in zip(range(0, len(rows), n_draws), asked, strict=True)
    ]

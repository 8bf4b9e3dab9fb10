"""Scoring a store's questions by their sampled answers."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import starmap

import numpy as np
import polars as pl

from probestack.config.labels import Equivalence, UncertaintyConfig
from probestack.errors import StoreError
from probestack.models.pair_classifier import Pair
from probestack.progress import progress_bar
from probestack.store import schema
from probestack.store.derived import StoredScore, find_score, write_score
from probestack.store.snapshot import Snapshot
from probestack.store.sql import matching_rows
from probestack.uncertainty.base import Ask, Question, Sample, ScoreContext
from probestack.uncertainty.helpers import Helper, find_helper, remembering
from probestack.uncertainty.registry import SCORES, chosen_scores

_QUESTIONS_AT_ONCE = 128


@dataclass(frozen=True)
class Pass:
    """Scores that are worked out together, because they share a helper or need none."""

    names: list[str]
    helper: Helper | None


def plan_scoring(config: UncertaintyConfig) -> list[Pass]:
    """Finds the helpers and checks their kind, without their weights."""
    by_helper: dict[str | None, list[str]] = {}
    for name in chosen_scores(config):
        by_helper.setdefault(SCORES[name].helper, []).append(name)
    return [
        Pass(names, find_helper(key, config) if key else None) for key, names in by_helper.items()
    ]


def score_store(snapshot: Snapshot, config: UncertaintyConfig) -> list[StoredScore]:
    if snapshot.n_draws == 1:
        raise StoreError(
            f"The store {snapshot.files.location} has no sampled answers to score; extract to a "
            "new one with --samples 10."
        )
    keys, passes, scores = _chosen(snapshot, config.where), plan_scoring(config), []
    while passes:
        # Taken off the list, so that only one helper's weights are held at a time.
        scores += _score(snapshot, keys, passes.pop(0), config.equivalence)
    return scores


def _chosen(snapshot: Snapshot, where: str | None) -> pl.DataFrame:
    """The keys of the main answers to score."""
    keys = snapshot.main_samples.select(schema.ANSWER_KEY).collect()
    places = matching_rows(snapshot.labelled(None).filter(draw=0), where) if where else None
    if places is not None:
        keys = keys[places]
    if keys.is_empty():
        condition = f" that meets the condition {where!r}" if where else ""
        raise StoreError(f"The store {snapshot.files.location} has no question{condition}.")
    return keys


def _score(
    snapshot: Snapshot, keys: pl.DataFrame, plan: Pass, equivalence: Equivalence
) -> list[StoredScore]:
    """A helper's scores are kept. The others are cheap, and are worked out afresh."""
    model = plan.helper.identity if plan.helper else {}
    identities = {
        name: model | ({"equivalence": equivalence} if SCORES[name].clusters else {})
        for name in plan.names
    }
    if plan.helper:
        lacking = (_unscored(snapshot, keys, *score) for score in identities.items())
        keys = pl.concat(lacking)
    tables = _compute(snapshot, keys, plan, equivalence)
    return [
        write_score(snapshot.files, StoredScore(name, identities[name], pl.concat(parts)))
        for name, parts in tables.items()
    ]


def _unscored(
    snapshot: Snapshot, keys: pl.DataFrame, name: str, identity: dict[str, str]
) -> pl.DataFrame:
    stored = find_score(snapshot.files, name)
    is_kept = stored and stored.helper == identity
    return keys.join(stored.table, schema.ANSWER_KEY, "anti") if stored and is_kept else keys


def _compute(
    snapshot: Snapshot, keys: pl.DataFrame, plan: Pass, equivalence: Equivalence
) -> dict[str, list[pl.DataFrame]]:
    tables = {name: [pl.DataFrame(schema=schema.SCORES)] for name in plan.names}
    if keys.is_empty():
        return tables
    columns = *schema.ANSWER_KEY, "question", "response", "response_tokens", "token_logprobs"
    wanted = snapshot.samples.select(columns).join(keys.lazy(), "id", "semi", maintain_order="left")
    rows, n_draws, helper = wanted.collect(), snapshot.n_draws, plan.helper
    yes_or_no = snapshot.manifest.recipe.prompt.task == "chain_of_thought"
    title = f"Scoring by {helper.identity['model']}" if helper else "Scoring"
    with (
        remembering(snapshot.files, helper) if helper else nullcontext(_no_helper) as ask,
        progress_bar(title, len(rows) // n_draws, "questions") as advance,
    ):
        for some in rows.iter_slices(_QUESTIONS_AT_ONCE * n_draws):
            questions = _questions(some, n_draws)
            for name, parts in tables.items():
                counted = _Counted(ask, [set() for _ in questions])
                values = SCORES[name].score(
                    questions, ScoreContext(counted, equivalence, yes_or_no)
                )
                found = {"score": values, "helper_passes": list(map(len, counted.pairs))}
                scored = some.filter(draw=0).hstack(pl.DataFrame(found))
                parts.append(schema.conform(scored, schema.SCORES))
            advance(len(questions))
    return tables


def _no_helper(by_question: Sequence[Sequence[Pair]]) -> list[np.ndarray]:
    raise AssertionError("this score is listed as needing no helper")


@dataclass(frozen=True)
class _Counted:
    """A score's cost is each question's distinct pairs, whether or not they were read before."""

    ask: Ask
    pairs: list[set[Pair]]

    def __call__(self, by_question: Sequence[Sequence[Pair]]) -> list[np.ndarray]:
        for seen, pairs in zip(self.pairs, by_question, strict=True):
            seen.update(pairs)
        return self.ask(by_question)


def _questions(rows: pl.DataFrame, n_draws: int) -> list[Question]:
    surprisals = pl.col("token_logprobs").list.eval(-pl.element())
    answers = list(starmap(Sample, rows.select("response", "response_tokens", surprisals).rows()))
    return [
        Question(rows["question"][first], answers[first], answers[first + 1 : first + n_draws])
        for first in range(0, len(rows), n_draws)
    ]

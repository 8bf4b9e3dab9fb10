"""The test rows that a run is tried on: its own, under any labels, or another store's."""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from probestack.errors import DataError, ProbestackWarning, listed
from probestack.evaluate.selection import ValidationData, choose_rules, run_values, sampling_scores
from probestack.methods.features import store_reader
from probestack.methods.rules import DecisionRule, InputValues, answer_scores, at_rows
from probestack.methods.scoring import saved_probes
from probestack.store import schema
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.uncertainty.registry import SCORES

_VERDICT = ["hallucinated", "abstained"]


@dataclass(frozen=True)
class HeldOutRows:
    snapshot: Snapshot
    """The store that the rows are in."""
    label_set: str
    all_rows: pl.DataFrame
    """Of every split, with or without a verdict."""
    rows: pl.DataFrame
    """The test rows with a verdict."""
    values: InputValues
    """For `rows`."""

    @cached_property
    def labels(self) -> np.ndarray:
        return self.rows["hallucinated"].to_numpy()

    @cached_property
    def groups(self) -> np.ndarray:
        return self.rows["group"].to_numpy()

    def samples(self) -> pl.DataFrame:
        """All that the store holds of `rows`, but for the prompts' tokens."""
        stored = self.snapshot.samples.drop("prompt_ids", "group", "split")
        keys = self.rows.lazy().select(*schema.ANSWER_KEY, "group", "split", "hallucinated")
        return keys.join(stored, schema.ANSWER_KEY, "left", maintain_order="left").collect()


def own_test_rows(
    snapshot: Snapshot, run: ProbeRun, values: InputValues, labels: str | None
) -> HeldOutRows:
    """Other labels change the verdicts that the saved scores are held against, and no more."""
    all_rows = run.all_rows.with_columns(
        place=pl.when(pl.col("hallucinated").is_not_null()).then(pl.cum_count("hallucinated") - 1)
    )
    if labels not in (None, run.spec.labels):
        verdicts = snapshot.labelled(labels).select(*schema.ANSWER_KEY, *_VERDICT).collect()
        all_rows = all_rows.filter(pl.col("store").is_null()).drop(_VERDICT)
        all_rows = all_rows.join(verdicts, schema.ANSWER_KEY, "left", maintain_order="left")
        all_rows = _without_unscored(all_rows, run)
    rows = all_rows.filter(split="test").drop_nulls("hallucinated")
    _require_both_classes(rows, f"The probe run '{run.name}'", "add test questions and train again")
    tested = _whole(at_rows(values, rows["place"].to_numpy()))
    return HeldOutRows(snapshot, labels or run.spec.labels, all_rows, rows, tested)


def _whole(values: InputValues) -> dict[str, np.ndarray]:
    """Methods are compared on the same rows, so a score that lacks some does not take part."""
    return {
        name: scores
        for name, scores in values.items()
        if name not in SCORES or not np.isnan(scores).any()
    }


def _without_unscored(rows: pl.DataFrame, run: ProbeRun) -> pl.DataFrame:
    """A run has scores only for the rows that had a verdict in its own labels."""
    unscored = pl.col("place").is_null() & pl.col("hallucinated").is_not_null()
    if n_tested := len(rows.filter(unscored, split="test")):
        message = (
            f"Left out {n_tested:,} test rows that the run '{run.name}' did not score, since they "
            f"have no verdict in its labels '{run.spec.labels}'."
        )
        warnings.warn(message, ProbestackWarning, stacklevel=4)
    return rows.filter(~unscored)


def transfer_test_rows(
    snapshot: Snapshot,
    run: ProbeRun,
    other: Snapshot,
    labels: str | None,
    needed: Collection[str] | None = None,
) -> HeldOutRows:
    """The other store's test rows, without the questions that the run trained or chose on.

    It has the values of the probes whose sites that store has; of all, or of the `needed` ones.
    """
    other.require_model_of(snapshot)
    labels = labels or other.labels_like(run.spec.labels)
    columns = *schema.ANSWER_KEY, "group", "split", *_VERDICT, *schema.TOKEN_SCORES
    stored = other.labelled(labels).select(columns).with_row_index("place").collect()
    seen = run.rows.filter(pl.col("split") != "test")
    all_rows = stored.filter(split="test", draw=0).join(
        seen, "group", "anti", maintain_order="left"
    )
    rows = all_rows.drop_nulls("hallucinated")
    subject = f"Without the questions that were trained on, the store {other.files.location}"
    _require_both_classes(rows, subject, "test on a store with other questions")

    read, values = store_reader(other, rows["place"].to_numpy()), answer_scores(rows)
    values |= _whole(sampling_scores(other, rows))
    for probes in saved_probes(snapshot.manifest, run):
        names = probes.names_within(other.manifest.recipe.capture)
        if usable := probes.only(names if needed is None else names.intersection(needed)):
            values |= usable.values(read)
    return HeldOutRows(other, labels, all_rows, rows, values)


def _require_both_classes(rows: pl.DataFrame, subject: str, remedy: str) -> None:
    if (verdicts := rows["hallucinated"]).n_unique() < 2:
        raise DataError(
            f"{subject} has {len(verdicts):,} test rows, {verdicts.sum():,} of them "
            f"hallucinated, and AUROC needs both classes; {remedy}."
        )


@dataclass(frozen=True)
class RunUnderTest:
    """What an evaluation is made from."""

    snapshot: Snapshot
    run: ProbeRun
    evidence: ValidationData
    rules: dict[str, DecisionRule]
    trial: HeldOutRows

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        run: ProbeRun,
        labels: str | None = None,
        on: Snapshot | None = None,
    ) -> "RunUnderTest":
        values = run_values(snapshot, run)
        if on is None:
            trial = own_test_rows(snapshot, run, values, labels)
        else:
            trial = transfer_test_rows(snapshot, run, on, labels)
        evidence = ValidationData.of(snapshot, run, values)
        rules = choose_rules(evidence, run.kinds)
        usable = {n: rule for n, rule in rules.items() if trial.values.keys() >= set(rule.inputs)}
        study = cls(snapshot, run, evidence, usable, trial)
        for message in study._omissions([name for name in rules if name not in usable]):
            warnings.warn(message, ProbestackWarning, stacklevel=3)
        return study

    def _omissions(self, lost: list[str]) -> Iterator[str]:
        if unscored := [n for n in SCORES if n in self.evidence.values and n not in self.rules]:
            yield (
                f"Left out {listed(unscored)}, for lack of scores on some test rows or on "
                "validation rows of both classes; `probestack score` adds them."
            )
        if n_lacking := len(set(self.evidence.probes["name"]).difference(self.trial.values)):
            lost = [name for name in lost if name not in SCORES]
            yield (
                f"Left out {n_lacking:,} probes{f', and so {listed(lost)}' if lost else ''}: "
                f"{self.trial.snapshot.files.location} lacks their sites, or they are scikit-learn "
                "estimators, whose weights are not saved."
            )

    @property
    def is_plain(self) -> bool:
        """Whether the run is tested on its own rows and labels."""
        return self.trial.snapshot is self.snapshot and self.trial.label_set == self.run.spec.labels

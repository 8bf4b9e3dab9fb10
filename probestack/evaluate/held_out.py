"""Gather the test rows of an evaluation: the run's own, under any labels, or another store's."""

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
from probestack.train.rows import why_empty
from probestack.uncertainty.registry import SCORES

_VERDICT = ["hallucinated", "abstained"]


@dataclass(frozen=True)
class HeldOutRows:
    """The rows that a run is tested on, with every input's values for them."""

    snapshot: Snapshot
    """The store that the rows are in."""
    label_set: str
    all_rows: pl.DataFrame
    """The rows of every split, with or without a verdict."""
    rows: pl.DataFrame
    """The test rows with a verdict."""
    values: InputValues
    """The values of the probes and scores for `rows`."""

    @cached_property
    def labels(self) -> np.ndarray:
        return self.rows["hallucinated"].to_numpy()

    @cached_property
    def groups(self) -> np.ndarray:
        return self.rows["group"].to_numpy()

    def samples(self) -> pl.DataFrame:
        """Return every stored column of `rows`, except the prompts' tokens."""
        stored = self.snapshot.samples.drop("prompt_ids", "group", "split")
        keys = self.rows.lazy().select(*schema.ANSWER_KEY, "group", "split", "hallucinated")
        return keys.join(stored, schema.ANSWER_KEY, "left", maintain_order="left").collect()


def own_test_rows(
    snapshot: Snapshot, run: ProbeRun, values: InputValues, labels: str | None
) -> HeldOutRows:
    """Return the run's own test rows. Other `labels` change the verdicts but not the scores."""
    require_test_rows(snapshot, run)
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
    test_values = _fully_scored(at_rows(values, rows["place"].to_numpy()))
    return HeldOutRows(snapshot, labels or run.spec.labels, all_rows, rows, test_values)


def require_test_rows(snapshot: Snapshot, run: ProbeRun, unit: str = "question") -> None:
    """Refuse a run that has no test rows, and say why. `unit` is what its splits keep together."""
    if "test" not in run.all_rows["split"]:
        stored = snapshot.samples.select("split").collect().to_series()
        reason = why_empty("test", run.all_rows, stored, run.spec.settings, unit)
        raise DataError(f"The probe run '{run.name}' has 0 test rows: {reason}.")


def _fully_scored(values: InputValues) -> dict[str, np.ndarray]:
    """Drop the sampling scores that miss some rows, since methods are compared on the same rows."""
    return {
        name: scores
        for name, scores in values.items()
        if name not in SCORES or not np.isnan(scores).any()
    }


def _without_unscored(rows: pl.DataFrame, run: ProbeRun) -> pl.DataFrame:
    """Drop the rows that the run did not score, which had no verdict in its own labels."""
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
    """Score another store's test rows, except the questions in the run's training and validation.

    The probes whose sites that store has are applied: all of them, or only those `needed`. The
    caller has checked that they fit its model.
    """
    labels = labels or other.labels_like(run.spec.labels)
    columns = *schema.ANSWER_KEY, "group", "split", *_VERDICT, *schema.TOKEN_SCORES
    stored = other.labelled(labels).select(columns).with_row_index("place").collect()
    if "test" not in stored["split"]:
        raise DataError(
            f"The store {other.files.location} has 0 test rows, since its test split is empty; "
            "extract it with a `test_share` above 0, and with test among any `splits` (--splits)."
        )
    seen = run.rows.filter(pl.col("split") != "test")
    all_rows = stored.filter(split="test", draw=0).join(
        seen, "group", "anti", maintain_order="left"
    )
    rows = all_rows.drop_nulls("hallucinated")
    subject = f"Without the questions that were trained on, the store {other.files.location}"
    _require_both_classes(rows, subject, "test on a store with other questions")

    read, values = store_reader(other, rows["place"].to_numpy()), answer_scores(rows)
    values |= _fully_scored(sampling_scores(other, rows))
    for probes in saved_probes(snapshot.manifest, run):
        names = probes.names_within(other.arrays)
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
    """A probe run with its methods' decision rules, its validation data and its test rows."""

    snapshot: Snapshot
    run: ProbeRun
    validation: ValidationData
    rules: dict[str, DecisionRule]
    held_out: HeldOutRows

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        run: ProbeRun,
        labels: str | None = None,
        on: Snapshot | None = None,
    ) -> "RunUnderTest":
        """Choose the rules on validation rows, and keep those that the test rows can feed."""
        values = run_values(snapshot, run)
        if on is None:
            held_out = own_test_rows(snapshot, run, values, labels)
        else:
            held_out = transfer_test_rows(snapshot, run, on, labels)
        validation = ValidationData.of(snapshot, run, values)
        rules = choose_rules(validation, run.kinds)
        usable = {
            n: rule for n, rule in rules.items() if held_out.values.keys() >= set(rule.inputs)
        }
        tested = cls(snapshot, run, validation, usable, held_out)
        for message in tested._omissions([name for name in rules if name not in usable]):
            warnings.warn(message, ProbestackWarning, stacklevel=3)
        return tested

    def _omissions(self, dropped: list[str]) -> Iterator[str]:
        """Yield a warning for the scores, and one for the probes, that had to be left out."""
        if unscored := [n for n in SCORES if n in self.validation.values and n not in self.rules]:
            yield (
                f"Left out {listed(unscored)}, for lack of scores on some test rows or on "
                "validation rows of both classes; `probestack score` adds them."
            )
        if n_missing := len(set(self.validation.probes["name"]).difference(self.held_out.values)):
            dropped = [name for name in dropped if name not in SCORES]
            yield (
                f"Left out {n_missing:,} probes{f', and so {listed(dropped)}' if dropped else ''}: "
                f"{self.held_out.snapshot.files.location} lacks their sites, or they are "
                "scikit-learn estimators, whose weights are not saved."
            )

    @property
    def is_transfer(self) -> bool:
        """Whether the run is tested on another store."""
        return self.held_out.snapshot is not self.snapshot

    @property
    def is_plain(self) -> bool:
        """Whether the run is tested on its own rows and labels."""
        return not self.is_transfer and self.held_out.label_set == self.run.spec.labels

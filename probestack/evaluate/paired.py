"""Measure how a run's methods and probes change between two models, on the rows that both have."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from probestack import metrics
from probestack.errors import DataError, ProbestackWarning
from probestack.evaluate.held_out import HeldOutRows, RunUnderTest, own_test_rows
from probestack.evaluate.measures import with_interval
from probestack.evaluate.selection import run_values
from probestack.evaluate.table import bracketed
from probestack.methods.rules import DecisionRule, at_rows, probe_ranking
from probestack.store.labels import label_set_names

_SAME_QUESTION = ["id", "question", "context"]

Metric = Callable[..., np.ndarray]
"""A metric of several scorers on given rows. It takes optional bootstrap weights."""


@dataclass(frozen=True)
class PairedRows:
    """The test questions that two stores share, in the same order for each."""

    before: HeldOutRows
    """The rows of the store that the probes were trained on."""
    after: HeldOutRows
    """The rows of the other model's store."""

    @classmethod
    def of(cls, tested: RunUnderTest) -> "PairedRows | None":
        """Pair a run's own test rows with those that it is tested on. Warn if too few are left."""
        try:
            return cls._pair(tested)
        except DataError as error:
            warnings.warn(f"No paired change is measured. {error}", ProbestackWarning, stacklevel=3)
            return None

    @classmethod
    def _pair(cls, tested: RunUnderTest) -> "PairedRows":
        snapshot, run, theirs = tested.snapshot, tested.run, tested.held_out
        labels = theirs.label_set if theirs.label_set in label_set_names(snapshot.files) else None
        ours = own_test_rows(snapshot, run, run_values(snapshot, run), labels)
        first, second = (
            each.samples().select(_SAME_QUESTION).with_row_index() for each in (ours, theirs)
        )
        both = first.join(second, _SAME_QUESTION, nulls_equal=True, maintain_order="left")
        paired = cls(_only(ours, both["index"]), _only(theirs, both["index_right"]))
        if any(len(set(side.labels)) < 2 for side in (paired.before, paired.after)):
            raise DataError(
                f"The stores share {len(both):,} test rows by id, question and context, and AUROC "
                "needs both classes among them; `probestack extract --from` keeps the rows."
            )
        return paired

    def method_changes(self, rules: Mapping[str, DecisionRule]) -> pl.DataFrame:
        """Return the change in AUROC and macro-F1 of each method that both stores can feed."""
        fed = {n: rule for n, rule in rules.items() if self.before.values.keys() >= {*rule.inputs}}

        def auroc(rows: HeldOutRows) -> Metric:
            rankings = np.stack([rule.ranking(rows.values) for rule in fed.values()])
            return partial(metrics.auroc, rankings, rows.labels)

        def macro_f1(rows: HeldOutRows) -> Metric:
            flags = np.stack([rule.scores(rows.values) >= rule.threshold for rule in fed.values()])
            return partial(metrics.macro_f1, flags, rows.labels)

        changes = self._change("auroc", auroc) | self._change("macro_f1", macro_f1)
        return pl.DataFrame({"method": list(fed)} | changes)

    def probe_changes(self, probes: pl.DataFrame) -> pl.DataFrame:
        """Add the change in AUROC to a table of probes with a `name`."""

        def auroc(rows: HeldOutRows) -> Metric:
            rankings = np.stack([probe_ranking(name, rows.values) for name in probes["name"]])
            return partial(metrics.auroc, rankings, rows.labels)

        return probes.hstack(pl.DataFrame(self._change("auroc", auroc)))

    def _change(self, name: str, metric: Callable[[HeldOutRows], Metric]) -> dict[str, np.ndarray]:
        """Measure both stores on the same resamples, so that the change's interval is paired."""
        before, after = metric(self.before), metric(self.after)

        def change(weights: np.ndarray | None = None) -> np.ndarray:
            return after(weights) - before(weights)

        levels = {f"{name}_before": before(), f"{name}_after": after()}
        return levels | with_interval(f"{name}_change", change, self.before.groups)

    @cached_property
    def models(self) -> tuple[str, str]:
        """A name for each store's model. Equal names are told apart by their revisions."""
        first, second = (side.snapshot.manifest.recipe.model for side in (self.before, self.after))
        if first.name != second.name:
            return first.name, second.name
        return f"{first.name} at {first.revision[:19]}", f"{second.name} at {second.revision[:19]}"

    def describe(self, changes: pl.DataFrame, method: str) -> str:
        """Return a sentence about the change of the method with this name."""
        row = changes.row(by_predicate=pl.col("method") == method, named=True)
        if row["auroc_change_low"] > 0:
            outcome = "a gain"
        else:
            outcome = "a loss" if row["auroc_change_high"] < 0 else "no clear change"
        return (
            f"On the {len(self.before.rows):,} test questions that both stores have, its AUROC is "
            f"{row['auroc_before']:.3f} for {self.models[0]} and {row['auroc_after']:.3f} for "
            f"{self.models[1]}, which is {outcome}: "
            f"{bracketed('auroc_change', '+').format_map(row)}."
        )

    def cautions(self) -> list[str]:
        return [f"Caution: {each}, so the model is not all that changed." for each in self._also()]

    def _also(self) -> Iterator[str]:
        """Yield a clause for each thing besides the model in which the stores differ."""
        before, after = self.before, self.after
        if n_answers := before.samples()["response"].ne_missing(after.samples()["response"]).sum():
            yield f"{n_answers:,} of those answers differ between the stores"
        elif n_verdicts := (before.labels != after.labels).sum():
            yield f"{n_verdicts:,} of those verdicts differ between the stores"
        first, second = before.snapshot.manifest.recipe, after.snapshot.manifest.recipe
        if first.prompt.wording != second.prompt.wording:
            yield "the stores' prompts differ"
        if first.model.dtype != second.model.dtype:
            yield f"the stores were computed in {first.model.dtype} and {second.model.dtype}"


def _only(held_out: HeldOutRows, indices: pl.Series) -> HeldOutRows:
    values = at_rows(held_out.values, indices.to_numpy())
    return replace(held_out, rows=held_out.rows[indices], values=values)

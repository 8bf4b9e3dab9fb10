"""Measure a probe run's methods and probes on test rows."""

import warnings
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl

from probestack.config.base import briefly, require_optional_texts
from probestack.errors import ConfigError, ProbestackWarning
from probestack.evaluate import tables
from probestack.evaluate.analyses import break_down, costs, method_aurocs, spread_over
from probestack.evaluate.held_out import HeldOutRows, RunUnderTest
from probestack.evaluate.measures import (
    compare_methods,
    compare_with_free,
    count_verdicts,
    measure_probes,
)
from probestack.evaluate.other_model import require_applicable
from probestack.evaluate.paired import PairedRows
from probestack.evaluate.results import RunResults, holdout_sentences
from probestack.evaluate.selection import BEST, main_method
from probestack.evaluate.spans.evaluation import SpanEvaluation
from probestack.evaluate.table import ResultTable
from probestack.evaluate.targets.evaluation import TargetEvaluation
from probestack.evaluate.targets.predictions import own_target_test, transfer_target_test
from probestack.evaluate.thresholds import error_thresholds, thresholds_table
from probestack.evaluate.verdict import verdict
from probestack.labels.registry import LABELLERS
from probestack.methods.rules import DecisionRule
from probestack.sites import AFTER_TOKENS
from probestack.store import schema
from probestack.store.reader import StoreLike, current_run, snapshot_of, warn_if_unfinished
from probestack.store.run_choice import detection_runs
from probestack.store.runs import ProbeRun
from probestack.store.span_runs import is_span_run
from probestack.uncertainty.registry import SCORES

_ARRAY = ["kind", "component", "position"]
_AFTER_TOKENS = pl.col("position").str.starts_with(AFTER_TOKENS)


class Evaluation(RunResults):
    """The results of a run that detects hallucinations."""

    def __init__(
        self, tested: RunUnderTest, by: str | None = None, paired: PairedRows | None = None
    ) -> None:
        held_out = tested.held_out
        super().__init__(tested.snapshot, tested.run, held_out.snapshot, held_out.label_set, by)
        self._tested, self._paired = tested, paired
        gains = compare_with_free(tested.rules, held_out, tested.validation)
        thresholds = [r.probability_threshold if r.rises else None for r in tested.rules.values()]
        self.methods = _measured(tested.rules, held_out).with_columns(
            *gains, threshold=pl.Series(thresholds, dtype=pl.Float64)
        )
        main = main_method(list(tested.rules))
        self.verdict = verdict(self.methods, main, tested)
        self.verdict[1:1] = holdout_sentences(tested.snapshot, tested.run, held_out.snapshot)
        if paired:
            self.changes = paired.method_changes(tested.rules)
            self.verdict.insert(1, paired.describe(self.changes, main))
            self.verdict += paired.cautions()
        self.statistics = count_verdicts(tested.held_out)
        self.breakdown = None if by is None else break_down(tested.rules, tested.held_out, by)

    def _tables(self) -> Iterator[ResultTable]:
        return _detection_tables(self)

    @cached_property
    def thresholds(self) -> pl.DataFrame:
        """The main method's threshold for each `max_error`, and the test answers that it leaves."""
        return error_thresholds(self._tested, main_method(list(self._tested.rules)))

    @cached_property
    def _probes(self) -> pl.DataFrame:
        applied = pl.col("name").is_in(list(self._tested.held_out.values))
        return self._tested.validation.probes.filter(applied)

    @cached_property
    def probes(self) -> pl.DataFrame:
        """Every probe's test metrics, with the interval of its AUROC."""
        measured = measure_probes(self._probes, self._tested.held_out, intervals=True)
        figures = "validation_auroc", "^auroc.*$", "macro_f1", "validation_macro_f1", "one_class"
        return measured.select(*schema.SITE, *figures)

    @cached_property
    def sites(self) -> pl.DataFrame:
        """The best site on validation and the mean of all, by kind, component and position."""
        asked = pl.col("kind").is_in(self._tested.run.kinds)
        return self._best_and_mean(self._probes.filter(asked, ~_AFTER_TOKENS))

    @cached_property
    def layer_changes(self) -> pl.DataFrame | None:
        """The change in each layer's AUROC on another model. A layer's best head stands for it."""
        probes = self._probes.filter(~_AFTER_TOKENS, kind=self._tested.validation.kind)
        if self._paired is None or (probes := probes.drop_nulls("layer")).is_empty():
            return None
        layers = probes.group_by(*_ARRAY, "layer", maintain_order=True)
        best = layers.agg(pl.col("name", "head").get(BEST))
        return self._paired.probe_changes(best).drop("name")

    @cached_property
    def tokens(self) -> pl.DataFrame | None:
        """The best site and the mean by answer tokens seen. `prompt_last` counts as no tokens."""
        probes = self._probes.filter(kind=self._tested.validation.kind)
        if (after := probes.filter(_AFTER_TOKENS)).is_empty():
            return None
        before = probes.filter(component=after["component"][0], position="prompt_last")
        seen = pl.col("position").str.extract(r"(\d+)").cast(pl.Int64).fill_null(0)
        table = self._best_and_mean(pl.concat([before, after])).with_columns(seen.alias("position"))
        lengths = self._tested.held_out.values["length"]
        complete = pl.Series([(lengths <= count).mean() for count in table["position"]])
        return table.rename({"position": "tokens_seen"}).with_columns(share_complete=complete)

    @cached_property
    def costs(self) -> pl.DataFrame | None:
        """The AUROC and forward passes of each method and entropy probe, if there are samples."""
        if not SCORES.keys() & self._tested.rules.keys():
            return None
        measured = [self.methods, *_score_probes(self._tested)]
        return pl.concat(each.select("method", "^auroc.*$", "^.*passes$") for each in measured)

    def _spread(self, shuffles: bool) -> pl.DataFrame | None:
        tested = self._tested
        if not tested.is_plain:
            return None
        return spread_over(tested.snapshot, tested.run, shuffles, method_aurocs)

    def _best_and_mean(self, probes: pl.DataFrame) -> pl.DataFrame:
        held_out = self._tested.held_out
        arrays = measure_probes(probes, held_out, intervals=False).group_by(
            _ARRAY, maintain_order=True
        )
        best = arrays.agg(
            pl.col("name", "layer", "head", "threshold").get(BEST),
            sites=pl.len(),
            mean_auroc=pl.col("auroc").mean(),
            mean_macro_f1=pl.col("macro_f1").mean(),
        )
        return measure_probes(best, held_out, intervals=True).drop("name", "threshold")


AnyEvaluation = Evaluation | TargetEvaluation | SpanEvaluation


def _detection_tables(evaluation: Evaluation) -> Iterator[ResultTable]:
    labels = f"labels '{evaluation.labels}'"
    yield tables.methods_table(evaluation.methods, labels)
    if evaluation._paired and evaluation.changes is not None:
        yield tables.changes_table(evaluation.changes, evaluation._paired.models, labels)
    if evaluation.layer_changes is not None:
        yield tables.layer_changes_table(evaluation.layer_changes, labels)
    yield tables.further_metrics_table(evaluation.methods, labels)
    yield thresholds_table(evaluation.thresholds, evaluation._snapshot.manifest.recipe, labels)
    if len(evaluation.sites):
        yield tables.sites_table(evaluation.sites, labels)
    yield tables.statistics_table(evaluation.statistics, labels)
    if evaluation.costs is not None:
        yield tables.costs_table(evaluation.costs, labels)
    if evaluation.tokens is not None:
        yield tables.tokens_table(evaluation.tokens, labels)
    if evaluation.breakdown is not None:
        yield tables.breakdown_table(evaluation.breakdown, f"{evaluation.by}: test AUROC, {labels}")
    if evaluation.repeats is not None:
        yield tables.repeats_table(evaluation.repeats, labels)
    if evaluation.shuffles is not None:
        yield tables.shuffles_table(evaluation.shuffles, labels)


def _measured(rules: dict[str, DecisionRule], held_out: HeldOutRows) -> pl.DataFrame:
    return compare_methods(rules, held_out).hstack(costs(rules, held_out))


def _score_probes(tested: RunUnderTest) -> Iterator[pl.DataFrame]:
    """Measure the probes that were trained to predict an uncertainty score in one pass."""
    for labeller in (name for name, entry in LABELLERS.items() if entry.scores):
        if other := _comparable_run(tested, labeller):
            rule = other.rules[main_method(list(other.rules))]
            yield _measured({f"{labeller}-probe": rule}, other.held_out)


def _comparable_run(tested: RunUnderTest, labels: str) -> RunUnderTest | None:
    """Find the newest other run that was trained on these labels and has the same test rows."""
    snapshot, held_out = tested.snapshot, tested.held_out
    for run in reversed(detection_runs(snapshot.files) if held_out.snapshot is snapshot else []):
        if run.spec.labels != labels or run.name == tested.run.name or run.open_blocks():
            continue
        if held_out.rows.join(run.rows.filter(split="test"), schema.ANSWER_KEY, "anti").is_empty():
            with warnings.catch_warnings(action="ignore", category=ProbestackWarning):
                other = RunUnderTest.of(snapshot, run, held_out.label_set)
            if len(other.held_out.rows) == len(held_out.rows):
                return other
    return None


def run_under_test(evaluation: Evaluation) -> RunUnderTest:
    """Return the data behind an evaluation, which is not part of its public interface."""
    return evaluation._tested


def evaluate_probes(
    store: StoreLike,
    *,
    name: str | None = None,
    labels: str | None = None,
    on: StoreLike | None = None,
    by: str | None = None,
    other_model: bool = False,
    writer: str | None = None,
) -> AnyEvaluation:
    """Compare the methods of a probe run on test rows. Nothing is retrained or chosen anew.

    Args:
        store: A store, or its path or URL.
        name: The name of the probe run. The default is the newest that has no target.
        labels: A label set to evaluate the scores against, instead of the run's.
        on: Another store of the same model, whose test rows are used instead of the run's.
        by: A column, or an SQL expression over the samples, to break the results down by.
        other_model: Let `on` be a store of another model or checkpoint of the same shape, and
            measure the paired change on the test rows that the two stores share.
        writer: For a span run, the column that says who wrote each answer. By default it is one
            with a usual name, such as `model`.
    """
    require_optional_texts(name=name, labels=labels, by=by, writer=writer)
    if not isinstance(other_model, bool | np.bool_):
        raise ConfigError(f"Expected `other_model` as True or False, not {briefly(other_model)}.")
    if other_model and on is None:
        raise ConfigError("--other-model needs the other model's store; give it with --on.")
    snapshot, other = snapshot_of(store), None if on is None else snapshot_of(on)
    for each in filter(None, (snapshot, other)):
        warn_if_unfinished(each)
    run = current_run(snapshot, name)
    if other:
        require_applicable(snapshot, other, other_model)
    _warn_of_unused(run, other_model, writer)
    if is_span_run(run):
        return SpanEvaluation(snapshot, run, labels, other, by, writer)
    if (target := run.spec.target) is None:
        tested = RunUnderTest.of(snapshot, run, labels, other)
        return Evaluation(tested, by, PairedRows.of(tested) if other_model else None)
    if other_model or labels not in (None, run.spec.labels):
        raise ConfigError(
            f"The probe run '{run.name}' predicts {target.describe()}, and "
            f"{'--other-model' if other_model else '--labels'} is only for runs without a target; "
            "leave it out."
        )
    if other is None:
        return TargetEvaluation(snapshot, own_target_test(snapshot, run, target), by)
    return TargetEvaluation(snapshot, transfer_target_test(snapshot, run, target, other), by)


def _warn_of_unused(run: ProbeRun, other_model: bool, writer: str | None) -> None:
    if is_span_run(run) and other_model:
        message = "A span run is tested on the other model, but no paired change is measured."
        warnings.warn(message, ProbestackWarning, stacklevel=3)
    if not is_span_run(run) and writer is not None:
        message = f"--writer is ignored, since '{run.name}' is not a span run; use --by."
        warnings.warn(message, ProbestackWarning, stacklevel=3)

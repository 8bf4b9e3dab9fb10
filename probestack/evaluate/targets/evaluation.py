"""Gather the results of a run that predicts a target."""

from collections.abc import Iterator
from functools import cached_property

import polars as pl

from probestack.evaluate.analyses import spread_over
from probestack.evaluate.measures import FEW_TEST_ROWS
from probestack.evaluate.results import RunResults, holdout_sentences
from probestack.evaluate.table import ResultTable, bracketed
from probestack.evaluate.targets import measures
from probestack.evaluate.targets.predictions import TargetTest
from probestack.evaluate.targets.tables import TargetTables
from probestack.store import schema
from probestack.store.snapshot import Snapshot
from probestack.train.targets import left_out_notes


class TargetEvaluation(RunResults):
    """The results of a run with a target. Its tables have the metrics that suit the target."""

    costs = tokens = thresholds = layer_changes = None

    def __init__(self, snapshot: Snapshot, test: TargetTest, by: str | None = None) -> None:
        super().__init__(snapshot, test.run, test.snapshot, test.run.spec.labels, by)
        self._test = test
        self.methods = measures.compare_to_baseline(test)
        self.verdict = [*self._summary(), *self._cautions()]
        self.statistics = measures.count_rows(test)
        self.breakdown = None if by is None else measures.break_down_target(test, by)

    @cached_property
    def probes(self) -> pl.DataFrame:
        """Every probe's test metrics, with the interval of the main one."""
        test = self._test
        measured = measures.measure(test, range(len(test.probes)), [test.main_metric])
        return test.probes.select(*schema.SITE, f"validation_{test.main_metric}").hstack(measured)

    @cached_property
    def sites(self) -> pl.DataFrame:
        """The best site on validation and the mean of all, by kind, component and position."""
        test, main = self._test, self._test.main_metric
        figures = measures.measure(test, range(len(test.probes)), ()).select(main)
        probes = test.probes.with_row_index().hstack(figures)
        best = probes.group_by("kind", "component", "position", maintain_order=True).agg(
            pl.col("index", "layer", "head").get(measures.best_probe(test)),
            pl.len().alias("sites"),
            pl.col(main).mean().alias(f"mean_{main}"),
        )
        return best.drop("index").hstack(measures.measure(test, best["index"].to_list(), [main]))

    @cached_property
    def by_class(self) -> pl.DataFrame | None:
        """The first method's precision, recall and F1 for each class, if the target has any."""
        return measures.measure_classes(self._test) if self.classes else None

    def _spread(self, shuffles: bool) -> pl.DataFrame | None:
        if self._tested_on is not self._snapshot:
            return None
        return spread_over(self._snapshot, self._run, shuffles, measures.main_figures)

    def _summary(self) -> Iterator[str]:
        test, main = self._test, self._test.main_metric
        first, baseline = (self.methods.row(index, named=True) for index in (0, -1))
        yield (
            f"For {test.target.describe()}, '{first['method']}' has an {test.metrics[main]} of "
            f"{bracketed(main).format_map(first)} on {len(test.rows):,} test rows."
        )
        yield f"The baseline, {baseline['description']}, has {baseline[main]:.3f}."
        yield from holdout_sentences(self._snapshot, self._run, self._tested_on)
        yield from left_out_notes(test.all_rows)

    def _cautions(self) -> Iterator[str]:
        if self.methods["over_baseline_low"][0] <= 0:
            yield "Caution: it is not shown to be better than the baseline."
        if (n_questions := len(set(self._test.groups))) < FEW_TEST_ROWS:
            yield f"Caution: the intervals resample questions, and the test has only {n_questions}."

    def _tables(self) -> Iterator[ResultTable]:
        tables = TargetTables(self._test.target.name, self._test.metrics)
        yield tables.methods(self.methods)
        yield tables.sites(self.sites)
        yield tables.statistics(self.statistics)
        if self.by_class is not None:
            yield tables.classes(self.by_class, self.methods["method"][0])
        if self.breakdown is not None:
            yield tables.breakdown(self.breakdown, str(self.by))
        if self.repeats is not None:
            yield tables.repeats(self.repeats)
        if self.shuffles is not None:
            yield tables.shuffles(self.shuffles)


def target_test(evaluation: TargetEvaluation) -> TargetTest:
    """Return the data behind an evaluation, which is not part of its public interface."""
    return evaluation._test

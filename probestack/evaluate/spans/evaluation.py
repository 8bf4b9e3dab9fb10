"""Gather the results of a run that finds unsupported spans."""

from collections.abc import Iterator
from functools import cached_property

import polars as pl

from probestack.config.data import SPLITS
from probestack.errors import DataError
from probestack.evaluate.analyses import spread_over
from probestack.evaluate.results import RunResults, holdout_sentences
from probestack.evaluate.spans.comparison import SpanComparison, measure_spans
from probestack.evaluate.spans.figures import SPAN_F1
from probestack.evaluate.spans.predictions import own_predictions, samples_of, transfer_predictions
from probestack.evaluate.spans.tables import SpanTables
from probestack.evaluate.table import ResultTable
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot

_COUNTED = "split", "group", "spans"


class SpanEvaluation(RunResults):
    """The results of a span run: the detector beside baselines that read no activations."""

    sites = costs = tokens = layer_changes = None

    def __init__(
        self,
        snapshot: Snapshot,
        run: ProbeRun,
        labels: str | None = None,
        on: Snapshot | None = None,
        by: str | None = None,
        writer: str | None = None,
    ) -> None:
        tested_on = on or snapshot
        labels = labels or (on.labels_like(run.spec.labels) if on else run.spec.labels)
        super().__init__(snapshot, run, tested_on, labels, by)
        self._metric = SPAN_F1
        if on is None:
            rows = own_predictions(snapshot, run, labels, writer)
        else:
            rows = transfer_predictions(snapshot, run, on, labels, writer)
        self._comparison = comparison = measure_spans(rows)
        self.methods = comparison.methods
        self.calibration = comparison.calibration
        self.verdict = comparison.verdict
        self.verdict[1:1] = holdout_sentences(snapshot, run, tested_on)
        self.statistics = _count_spans(pl.concat([_trained_on(run), rows[_COUNTED]]))
        samples = samples_of(tested_on, comparison.tested.answers)
        self.breakdown = None if by is None else comparison.break_down(samples.collect(), by)

    @property
    def writers(self) -> pl.DataFrame | None:
        """Each method's metrics within each writer, if a column names the writers."""
        return self._comparison.writers

    @cached_property
    def probes(self) -> pl.DataFrame:
        """The figures that training measured for each token probe."""
        saved = self._run.metrics()
        return saved.select(column.name for column in saved if column.count())

    def _spread(self, shuffles: bool) -> pl.DataFrame | None:
        if self._tested_on is not self._snapshot or self.labels != self._run.spec.labels:
            return None
        return spread_over(self._snapshot, self._run, shuffles, _span_f1s)

    def _tables(self) -> Iterator[ResultTable]:
        tables = SpanTables(self.labels)
        yield tables.spans(self.methods)
        yield tables.answers(self.methods)
        yield tables.ranking(self.methods)
        yield tables.methods(self.methods)
        if self.writers is not None:
            yield tables.breakdown(self.writers, "writers", "writer")
        if self.breakdown is not None:
            yield tables.breakdown(self.breakdown, "breakdown", str(self.by))
        yield tables.calibration(self.calibration)
        yield tables.statistics(self.statistics)
        if self.repeats is not None:
            yield tables.repeats(self.repeats)
        if self.shuffles is not None:
            yield tables.shuffles(self.shuffles)


def _trained_on(run: ProbeRun) -> pl.DataFrame:
    return run.rows.filter(split="train").select(_COUNTED)


def _count_spans(rows: pl.DataFrame) -> pl.DataFrame:
    n_spans = pl.col("spans").list.len()
    counts = (
        rows.drop_nulls("spans")
        .group_by("split")
        .agg(
            rows=pl.len(),
            sources=pl.n_unique("group"),
            hallucinated=(n_spans > 0).sum(),
            spans=n_spans.sum(),
        )
    )
    return counts.sort(pl.col("split").cast(pl.Enum(SPLITS)))


def _span_f1s(snapshot: Snapshot, run: ProbeRun) -> dict[str, float]:
    """Return the span F1 of each method of a repeat or a shuffle, on its own test rows."""
    try:
        tested = measure_spans(own_predictions(snapshot, run)).tested
    except DataError:
        # A split may leave no span in test. The column `runs` shows that it did not count.
        return {}
    return dict(zip(tested.ratings, tested.span_figures()["span_f1"].tolist(), strict=True))


def span_comparison(evaluation: SpanEvaluation) -> SpanComparison:
    """Return the data behind an evaluation, which is not part of its public interface."""
    return evaluation._comparison

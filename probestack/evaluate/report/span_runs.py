"""Build what the report draws for span runs: curves, a place in the ranking, and transfer."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import product

import numpy as np
import polars as pl

from probestack import metrics
from probestack.errors import DataError, ModelError
from probestack.evaluate.measures import FEW_TEST_ROWS
from probestack.evaluate.report.blocks import Chart
from probestack.evaluate.report.charts import curves_chart
from probestack.evaluate.report.ranking import Contender
from probestack.evaluate.results import data_set_of, model_of, sources_of
from probestack.evaluate.spans.comparison import DETECTOR, SpanComparison
from probestack.evaluate.spans.evaluation import SpanEvaluation, span_comparison
from probestack.evaluate.spans.figures import SPAN_F1, rival_column
from probestack.evaluate.table import ResultTable, bracketed
from probestack.methods.spans.tokens import flat


def span_contender(evaluation: SpanEvaluation) -> Contender:
    tested, (_, _, store) = span_comparison(evaluation).tested, sources_of(evaluation)

    def measure(weights: np.ndarray | None = None) -> np.ndarray:
        return tested.span_figures(weights)[SPAN_F1[0]][0]

    groups = tested.answers["group"].to_numpy()
    return Contender(
        method=DETECTOR,
        metric=SPAN_F1[1],
        target=None,
        labels=evaluation.labels,
        store=store,
        groups=groups,
        measure=measure,
        interval=evaluation.methods.select(f"^{SPAN_F1[0]}_(low|high)$").row(0),
        is_small=len(set(groups[tested.labels])) < FEW_TEST_ROWS,
        unit="sources",
    )


def span_charts(comparison: SpanComparison) -> list[Chart]:
    """Draw the ROC curves of the detector and its best baselines, and its calibration."""
    tested, charts = comparison.tested, []

    def ratings(metric: str) -> dict[str, pl.DataFrame]:
        names = DETECTOR, comparison.methods[rival_column(metric)][0]
        return {name: tested.ratings[name] for name in names}

    if not tested.token_labels.all():
        by_token = {
            name: metrics.roc_curve(flat(rated["token_scores"]), tested.token_labels)
            for name, rated in ratings(SPAN_F1[0]).items()
        }
        axes = "Supported tokens marked", "Unsupported tokens marked"
        charts.append(curves_chart("ROC of tokens", by_token, *axes, (0, 1)))
    if not tested.labels.all():
        by_answer = {
            name: metrics.roc_curve(rated["score"].to_numpy(), tested.labels)
            for name, rated in ratings("auroc").items()
        }
        axes = "Clean answers flagged", "Answers with a span flagged"
        charts.append(curves_chart("ROC of answers", by_answer, *axes, (0, 1)))
    bins = {
        unit: metrics.calibration_bins(given, truth)[:2]
        for unit, given, truth in comparison.probabilities()
    }
    axes = "Probability given", "Share unsupported"
    return [*charts, curves_chart("Calibration", bins, *axes, (0, 1), points=True)]


def span_transfer(evaluations: Mapping[str, SpanEvaluation]) -> ResultTable | None:
    """Test each store's span detector on each store of its model. Return None if none share one."""
    rows = []
    for (source, trained), (target, own) in product(evaluations.items(), repeat=2):
        (snapshot, run, _), other = sources_of(trained), sources_of(own)[0]
        # A pair is skipped if its models or sites differ, or the test sources were trained on.
        with suppress(ModelError, DataError):
            other.require_model_of(snapshot)
            found = own if source == target else SpanEvaluation(snapshot, run, own.labels, other)
            figures = found.methods.select("^(span_f1|answer_f1|auroc)(_gain)?(_low|_high)?$")
            rows.append(
                {
                    "trained_on": source,
                    "tested_on": target,
                    "labels": own.labels,
                    "rows": len(span_comparison(found).tested.answers),
                    **figures.row(0, named=True),
                    "model": model_of(other),
                    "trained_data_set": data_set_of(snapshot),
                    "tested_data_set": data_set_of(other),
                }
            )
    if len(rows) == len(evaluations):
        return None
    columns = {
        "Trained on": "{trained_on}",
        "Tested on": "{tested_on}",
        "Answers": "{rows:,}",
        "Span F1": bracketed("span_f1"),
        "Gain over the best baseline": bracketed("span_f1_gain", "+"),
        "Answer F1": bracketed("answer_f1"),
        "AUROC": bracketed("auroc"),
    }
    note = (
        "On another store's test split, without the sources that were trained on. Thresholds and "
        "baselines are those of the store that was trained on."
    )
    title = "Transfer of span detectors: test metrics with 95% intervals"
    return ResultTable("span-transfer", title, pl.DataFrame(rows), columns, note)

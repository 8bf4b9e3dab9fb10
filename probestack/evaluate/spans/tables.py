"""Lay out the tables of a span run's evaluation, for the terminal and the report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from probestack.evaluate.spans.comparison import DETECTOR
from probestack.evaluate.spans.figures import rival_column
from probestack.evaluate.table import CellFormat, ResultTable, bracketed
from probestack.evaluate.tables import SPREAD


def _gain(metric: str) -> CellFormat:
    """Show the detector's paired gain, and mark the baseline that it is measured from."""

    def cell(row: Mapping[str, Any]) -> str:
        if row["method"] != DETECTOR:
            return "best baseline" * (row["method"] in row[rival_column(metric)].split(" or "))
        is_known = row[f"{metric}_gain"] is not None
        return bracketed(f"{metric}_gain", "+").format_map(row) if is_known else ""

    return cell


def _figure(metric: str, sign: str = "") -> CellFormat:
    """Show a figure with its interval, or alone if the rows are too few for one."""

    def cell(row: Mapping[str, Any]) -> str:
        if row[f"{metric}_low"] is not None:
            return bracketed(metric, sign).format_map(row)
        return "" if row[metric] is None else f"{row[metric]:{sign}.3f}"

    return cell


@dataclass(frozen=True)
class SpanTables:
    """Makes the tables of a span run."""

    labels: str

    def _table(
        self, name: str, title: str, data: pl.DataFrame, columns: Any, note: str = ""
    ) -> ResultTable:
        return ResultTable(name, f"{title}, labels '{self.labels}'", data, columns, note)

    def spans(self, methods: pl.DataFrame) -> ResultTable:
        columns = {
            "Method": "{method}",
            "Span F1": bracketed("span_f1"),
            "Precision": bracketed("span_precision"),
            "Recall": bracketed("span_recall"),
            "Token AUROC": bracketed("token_auroc"),
            "Gain in F1, paired": _gain("span_f1"),
        }
        note = (
            "Precision is the share of marked characters that are unsupported, and recall the "
            "share of unsupported characters that are marked."
        )
        title = "Table 1. Spans: test metrics with 95% intervals"
        return self._table("spans", title, methods, columns, note)

    def answers(self, methods: pl.DataFrame) -> ResultTable:
        columns = {
            "Method": "{method}",
            "Answer F1": bracketed("answer_f1"),
            "Precision": bracketed("answer_precision"),
            "Recall": bracketed("answer_recall"),
            "Gain in F1, paired": _gain("answer_f1"),
        }
        title = "Table 2. Flagging whole answers: test metrics with 95% intervals"
        note = "An answer is hallucinated if it has a true span."
        return self._table("flagging", title, methods, columns, note)

    def ranking(self, methods: pl.DataFrame) -> ResultTable:
        within = {"Within one writer": bracketed("auroc_within_writer")}
        columns = {
            "Method": "{method}",
            "AUROC": bracketed("auroc"),
            **(within if "auroc_within_writer" in methods else {}),
            "Gain in AUROC, paired": _gain("auroc"),
        }
        title = "Table 3. Ranking whole answers: test AUROC with 95% intervals"
        return self._table("auroc", title, methods, columns)

    def methods(self, methods: pl.DataFrame) -> ResultTable:
        columns = {"Method": "{method}", "Score": "{description}"}
        note = (
            "Smoothing, thresholds and the best baseline are chosen on validation rows. A "
            "baseline scores an answer by its highest token."
        )
        return self._table("methods", "The methods", methods, columns, note)

    def breakdown(self, breakdown: pl.DataFrame, name: str, by: str) -> ResultTable:
        columns = {
            "Value": "{value}",
            "Answers": "{rows:,}",
            "With a span": "{share_hallucinated:.0%}",
            "Span F1": _figure("span_f1"),
            "Gain over the best baseline": _figure("span_f1_gain", "+"),
            "Answer F1": _figure("answer_f1"),
            "AUROC": _figure("auroc"),
        }
        note = "An interval needs spans in five sources. The report's CSV has the baselines too."
        title = f"By {by}: the detector's test metrics, labels '{self.labels}'"
        return ResultTable(name, title, breakdown, columns, note, pl.col("method") == DETECTOR)

    def calibration(self, calibration: pl.DataFrame) -> ResultTable:
        columns = {
            "Probabilities of": "{unit}",
            "Number": "{count:,}",
            "Mean probability": "{mean_probability:.3f}",
            "Share unsupported": "{share_unsupported:.3f}",
            "Calibration error": "{calibration_error:.3f}",
            "Brier score": "{brier:.3f}",
        }
        note = "In the last two, lower is better."
        return self._table("calibration", "Calibration on test rows", calibration, columns, note)

    def statistics(self, statistics: pl.DataFrame) -> ResultTable:
        columns = {
            "Split": "{split}",
            "Answers": "{rows:,}",
            "Sources": "{sources:,}",
            "With a span": "{hallucinated:,}",
            "Spans": "{spans:,}",
        }
        return self._table("data", "The data", statistics, columns)

    def repeats(self, repeats: pl.DataFrame) -> ResultTable:
        return self._table("repeats", "Over splits: test span F1", repeats, SPREAD)

    def shuffles(self, shuffles: pl.DataFrame) -> ResultTable:
        note = "No mean should be clearly above that of the baselines."
        title = "Control: test span F1 after shuffling"
        return self._table("shuffles", title, shuffles, SPREAD, note)

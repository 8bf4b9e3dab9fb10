"""Lay out the tables of a target's evaluation, for the terminal and the report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from probestack.evaluate.table import CellFormat, ResultTable, bracketed
from probestack.evaluate.tables import SPREAD, site_columns
from probestack.evaluate.targets.measures import BASELINE

_COUNTS: dict[str, tuple[str, CellFormat]] = {
    "split": ("Split", "{split}"),
    "rows": ("Rows", "{rows:,}"),
    "used": ("Used", "{used:,}"),
    "no_target": ("No target", "{no_target:,}"),
    "untrained_class": ("Class not in training", "{untrained_class:,}"),
    "classes": ("Classes", "{classes}"),
    "mean": ("Mean", "{mean:.4g}"),
    "deviation": ("Deviation", "{deviation:.4g}"),
}


def _heading(title: str) -> str:
    return title[0].upper() + title[1:]


@dataclass(frozen=True)
class TargetTables:
    """Makes the tables of one target."""

    name: str
    metrics: Mapping[str, str]
    """The title of each metric by its column, the main one first."""

    @property
    def _main(self) -> str:
        return next(iter(self.metrics.values()))

    @property
    def _subject(self) -> str:
        return f"target '{self.name}'"

    def _figures(self) -> dict[str, CellFormat]:
        """Return the columns of every metric, with the interval of the main one."""
        (main, title), *others = self.metrics.items()
        return {
            _heading(title): f"{{{main}:.3f}}",
            "95% interval": f"{{{main}_low:.3f}} to {{{main}_high:.3f}}",
            **{_heading(title): f"{{{name}:.3f}}" for name, title in others},
        }

    def methods(self, methods: pl.DataFrame) -> ResultTable:
        def gain(row: Mapping[str, Any]) -> str:
            is_shown = row["method"] != BASELINE
            return bracketed("over_baseline", "+").format_map(row) if is_shown else ""

        columns: dict[str, CellFormat] = {
            "Method": "{method}",
            **{_heading(title): bracketed(name) for name, title in self.metrics.items()},
            f"Gain in {self._main}, paired": gain,
            "Prediction": "{description}",
        }
        title = f"Table 1. Methods: test metrics with 95% intervals, {self._subject}"
        return ResultTable("methods", title, methods, columns)

    def sites(self, sites: pl.DataFrame) -> ResultTable:
        columns = site_columns(sites) | self._figures() | {"Sites": "{sites:,}"}
        columns[f"Mean {self._main}"] = f"{{mean_{next(iter(self.metrics))}:.3f}}"
        title = f"Table 2. Components by positions: test metrics, {self._subject}"
        note = f"The best site is the one of highest validation {self._main}."
        return ResultTable("sites", title, sites, columns, note)

    def statistics(self, statistics: pl.DataFrame) -> ResultTable:
        columns = dict(cell for name, cell in _COUNTS.items() if name in statistics.columns)
        return ResultTable("data", f"Table 3. The data, {self._subject}", statistics, columns)

    def classes(self, classes: pl.DataFrame, method: str) -> ResultTable:
        columns = {
            "Class": "{class}",
            "Training rows": "{train_rows:,}",
            "Test rows": "{test_rows:,}",
            **{_heading(name): f"{{{name}:.3f}}" for name in ("precision", "recall", "f1")},
        }
        title = f"By class: test metrics of '{method}', {self._subject}"
        return ResultTable("classes", title, classes, columns)

    def breakdown(self, breakdown: pl.DataFrame, by: str) -> ResultTable:
        columns = {"Value": "{value}", "Rows": "{rows:,}", "Method": "{method}", **self._figures()}
        note = "A cell is empty where the rows are too few, or the target does not vary among them."
        title = f"By {by}: test metrics, {self._subject}"
        return ResultTable("breakdown", title, breakdown, columns, note)

    def repeats(self, repeats: pl.DataFrame) -> ResultTable:
        title = f"Over splits: test {self._main}, {self._subject}"
        return ResultTable("repeats", title, repeats, SPREAD)

    def shuffles(self, shuffles: pl.DataFrame) -> ResultTable:
        title = f"Control: test {self._main} after shuffling the {self._subject}"
        note = "No mean should be clearly above the baseline's."
        return ResultTable("shuffles", title, shuffles, SPREAD, note)

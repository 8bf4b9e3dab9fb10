"""Format a titled table as text, CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from probestack.evaluate.latex import latex_table
from probestack.formats import as_csv, printable, text_table

CellFormat = str | Callable[[Mapping[str, Any]], str]
"""A function of a row, or a format string of its columns. A null column gives an empty cell."""


@dataclass(frozen=True)
class ResultTable:
    """A table of results, with the format of each column that is shown."""

    name: str
    """The stem of its files' names."""
    title: str
    data: pl.DataFrame
    """The unrounded values, as the CSV file has them."""
    columns: Mapping[str, CellFormat]
    note: str = ""
    shown: pl.Expr | None = None
    """The condition on the rows that are shown, if only the CSV file has them all."""

    @cached_property
    def rows(self) -> list[list[str]]:
        shown = self.data if self.shown is None else self.data.filter(self.shown)
        rows = shown.iter_rows(named=True)
        return [[_cell(cell, row) for cell in self.columns.values()] for row in rows]

    def text(self) -> str:
        grid = text_table(list(self.columns), self.rows)
        return "\n".join(filter(None, [printable(self.title), self.note, grid]))

    def markdown(self) -> str:
        header, *rows = ([*map(markdown_text, row)] for row in (self.columns, *self.rows))
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join([f"**{markdown_text(self.title)}**", "", *lines, ""])

    def latex(self) -> str:
        # LaTeX numbers its tables itself.
        caption = re.sub(r"^Table \d+\. ", "", self.title)
        return latex_table(caption, list(self.columns), self.rows, self.note)

    def files(self) -> dict[str, str]:
        """Return the text of each of the table's files, by suffix."""
        return {"csv": as_csv(self.data), "md": self.markdown(), "tex": self.latex()}


def bracketed(name: str, sign: str = "") -> str:
    """Return the format string of a metric followed by its interval in brackets."""
    value, low, high = (f"{{{name}{end}:{sign}.3f}}" for end in ("", "_low", "_high"))
    return f"{value} ({low} to {high})"


def _cell(cell: CellFormat, row: Mapping[str, Any]) -> str:
    if callable(cell):
        return cell(row)
    has_null = any(row[name] is None for name in re.findall(r"\{(\w+)", cell))
    return "" if has_null else cell.format_map(row)


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it literally."""
    return re.sub(r"[\\`*_{}\[\]<>|&~$]", r"\\\g<0>", printable(text))

"""Format results as CSV, JSON or plain aligned tables.

The tables keep their shape in a terminal of any width, in a pipe and in a log.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from math import floor, isfinite, log10
from numbers import Number
from typing import Any

import polars as pl
from rich.cells import cell_len

_NUMBER = re.compile(r"-?[\d,.]+(e[+-]?\d+)?%?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")

_WIDEST_CELL = 80
# A spreadsheet runs a cell that starts with one of these, also after white space. Text that
# already has apostrophes in front of one is guarded too, so that the guard can always be undone.
_FORMULA_START = r"('*(?:\s*[=+\-@]|[\t\r]))"


def printable(text: str) -> str:
    """Escape new lines and terminal codes, which a model's answer may hold."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def probability_text(value: float) -> str:
    """Write three decimals, or as many more as it takes to tell the value from 0 and 1."""
    gap = min(value, 1 - value)
    return f"{value:.{3 if gap <= 0 else min(12, max(3, 1 - floor(log10(gap))))}f}"


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lay out cells in aligned columns. Columns of numbers are aligned to the right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    columns = [_aligned(column) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def _aligned(column: Sequence[str]) -> list[str]:
    title, *cells = column
    width = max(map(cell_len, column))
    numeric = any(cells) and all(_NUMBER.fullmatch(cell) for cell in cells if cell)
    gaps = ((cell, " " * (width - cell_len(cell))) for cell in (title, "-" * width, *cells))
    return [gap + cell if numeric else cell + gap for cell, gap in gaps]


def _json(value: Any, **options: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str, **options)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not isfinite(value) else value


def as_json(result: pl.DataFrame) -> str:
    return "[" + ",\n ".join(map(_json, result.to_dicts())) + "]\n"


def as_csv(result: pl.DataFrame) -> str:
    """Write CSV, with lists and structs as JSON.

    Text that a spreadsheet would run as a formula gets an apostrophe in front.
    """
    columns = [
        column if column.dtype.is_numeric() or column.dtype == pl.Boolean else _as_text(column)
        for column in result
    ]
    names = _guard_formulas(pl.Series(result.columns, dtype=pl.String))
    return pl.DataFrame(dict(zip(names, columns, strict=True))).write_csv()


def _as_text(column: pl.Series) -> pl.Series:
    write = _json if column.dtype.is_nested() else str
    values = column.to_list()
    texts = pl.Series(
        [None if value is None else write(value) for value in values], dtype=pl.String
    )
    # A column of Python objects may have numbers among its texts, and their signs are no formulas.
    is_number = pl.Series([isinstance(value, Number) for value in values], dtype=pl.Boolean)
    return texts.zip_with(is_number, _guard_formulas(texts))


def _guard_formulas(texts: pl.Series) -> pl.Series:
    return texts.str.replace(f"^{_FORMULA_START}", "'${1}")


def without_formula_guard(texts: pl.Series) -> pl.Series:
    """Remove the apostrophe that `as_csv` puts before text that a spreadsheet would run."""
    return texts.str.replace(f"^'{_FORMULA_START}", "${1}")


def as_table(result: pl.DataFrame) -> str:
    rows = (list(map(_table_cell, row)) for row in result.iter_rows())
    return text_table(result.columns, rows) + "\n"


def _table_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, bool | list | dict):
        value = _json(value)
    text = "" if value is None else str(value)
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 1] + "…"


FORMATS: dict[str, Callable[[pl.DataFrame], str]] = {
    "table": as_table,
    "csv": as_csv,
    "json": as_json,
}

"""A polars table as text."""

import json
from collections.abc import Callable
from math import isfinite
from typing import Any

import polars as pl

from probestack.text_table import text_table

_WIDEST_CELL = 80
# A spreadsheet runs a cell that starts with one of these, also after white space.
_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


def _json(value: Any, **options: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str, **options)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not isfinite(value) else value


def as_json(result: pl.DataFrame) -> str:
    return "[" + ",\n ".join(map(_json, result.to_dicts())) + "]\n"


def as_csv(result: pl.DataFrame) -> str:
    """Lists and structs become JSON. Text that a spreadsheet would run gets a ' in front."""
    columns = [
        column if column.dtype.is_numeric() or column.dtype == pl.Boolean else _as_text(column)
        for column in result
    ]
    names = _inert(pl.Series(result.columns, dtype=pl.String))
    return pl.DataFrame(dict(zip(names, columns, strict=True))).write_csv()


def _as_text(column: pl.Series) -> pl.Series:
    write = _json if column.dtype.is_nested() else str
    texts = [None if value is None else write(value) for value in column.to_list()]
    return _inert(pl.Series(texts, dtype=pl.String))


def _inert(texts: pl.Series) -> pl.Series:
    return texts.str.replace(_FORMULA_START, "'${1}")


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

"""Filter an input table's rows by the SQL condition of `--where`."""

from itertools import pairwise
from typing import TYPE_CHECKING

import polars as pl

from probestack.data.cells import shown
from probestack.data.table import InputTable
from probestack.errors import ConfigError, DataError, StoreError, listed
from probestack.store.sql_guard import connect_offline, require_expression

if TYPE_CHECKING:
    import duckdb

_ROW_NUMBER = "probestack_row_number"


class _ConditionError(ValueError):
    """A condition cannot be applied. `filter_by_condition` adds the file and the remedy."""


def filter_by_condition(table: InputTable, condition: str, *, as_release_1: bool) -> InputTable:
    """Keep the rows that meet an SQL condition on the table's plain columns.

    Release 1 took the first of several columns that differ only in case, and it misaligned the
    rows if DuckDB reordered them. `as_release_1` selects those same rows, with a note if they are
    not the right ones.
    """
    import duckdb

    columns = table.plain_columns()
    is_misread = False
    try:
        with connect_offline() as database:
            require_expression(database, condition)
            if as_release_1:
                met = _evaluate_as_release_1(database, columns, condition)
                is_misread = _is_misread(database, columns, condition, met)
            else:
                met = _evaluate(database, columns, condition)
        if len(met) != len(table):
            raise _ConditionError("it does not give one value for each row")
    except (duckdb.Error, StoreError, _ConditionError) as error:
        reason = str(error).partition("\n")[0][:300].rstrip(".!")
        raise ConfigError(
            f"{table.name}: --where {shown(condition)} failed ({reason}); write an SQL condition "
            f"on the columns {listed(columns.columns, most=30)}."
        ) from None
    kept = table.filter(met)
    if not kept:
        raise DataError(f"{table.name}: no row meets --where {shown(condition)}; loosen it.")
    if is_misread:
        kept = kept.with_note(
            "--where is misread here as it was when the store was made, so that the store keeps "
            "its rows; extract to a new store to get the rows that really meet it"
        )
    return kept.with_note(f"{len(kept):,} of {len(table):,} rows meet the condition")


def _as_expression(condition: str) -> str:
    # The new line ends a comment at the end of the condition.
    return f"({condition}\n) IS TRUE"


def _tokens(condition: str) -> list[str]:
    """Split a condition into SQL tokens, each with the white space that follows it."""
    import duckdb

    # The tokeniser counts in bytes.
    encoded = condition.encode()
    starts = [0, *(start for start, _ in duckdb.tokenize(condition)), len(encoded)]
    return [encoded[start:end].decode() for start, end in pairwise(starts)]


def _evaluate(
    database: "duckdb.DuckDBPyConnection", columns: pl.DataFrame, condition: str
) -> list[bool]:
    """Return whether each row meets the condition, in the order of the input."""
    table = columns.to_arrow()
    rows = database.from_arrow(table.append_column(_ROW_NUMBER, [range(columns.height)]))
    # With this name, `input.topic` reaches a column as it does in a store.
    rows = rows.set_alias("input")
    *sql_names, row_number = rows.columns
    exact = _with_sql_names(condition, dict(zip(columns.columns, sql_names, strict=True)))
    # Window functions and subqueries may return the rows in another order.
    result = rows.select(f'{_as_expression(exact)}, "{row_number}"').to_arrow_table()
    if result.num_columns != 2:
        raise _ConditionError("it gives several values for each row")
    return result.rename_columns(["met", "row"]).sort_by("row")["met"].to_pylist()


def _evaluate_as_release_1(
    database: "duckdb.DuckDBPyConnection", columns: pl.DataFrame, condition: str
) -> list[bool]:
    rows = database.from_arrow(columns.to_arrow())
    return rows.select(_as_expression(condition)).to_arrow_table().column(0).to_pylist()


def _is_misread(
    database: "duckdb.DuckDBPyConnection", columns: pl.DataFrame, condition: str, met: list[bool]
) -> bool:
    import duckdb

    try:
        return met != _evaluate(database, columns, condition)
    except (duckdb.Error, _ConditionError):
        return True


def _with_sql_names(condition: str, sql_names: dict[str, str]) -> str:
    """Rewrite each column's name in a condition to the name that DuckDB gave that column.

    SQL ignores case, so DuckDB renames the second of `Topic` and `topic` to `topic_1`, and would
    take both spellings for the first.
    """
    if all(name == sql_name for name, sql_name in sql_names.items()):
        return condition
    return "".join(
        token if following.startswith("(") else _sql_name(token, sql_names)
        for token, following in pairwise([*_tokens(condition), ""])
    )


def _sql_name(token: str, sql_names: dict[str, str]) -> str:
    """Return DuckDB's name for the column that a token names, or else the token unchanged."""
    name = token.strip()
    if name.startswith('"'):
        name = name[1:-1].replace('""', '"')
    elif not name.isidentifier():
        return token
    candidates = [column for column in sql_names if column.lower() == name.lower()]
    if name not in candidates and len(candidates) > 1:
        raise _ConditionError(f"{name} could mean any of {listed(candidates)}")
    column = name if name in candidates else next(iter(candidates), None)
    if column is None or sql_names[column] == column:
        return token
    return '"' + sql_names[column].replace('"', '""') + '" '

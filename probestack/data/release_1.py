"""Read a table for a store that release 1 made, and say where that is a misreading."""

import polars as pl

from probestack.config.data import ReadOptions
from probestack.data.long_rows import long_form_reason
from probestack.data.rows import question_rows
from probestack.data.table import InputTable
from probestack.errors import ConfigError, DataError, ProbestackError

_LATER_OPTIONS = ("choices_column", "messages_column", "spans_column", "reference_format")
_LOST_COLUMNS = {
    "choices": "the choices are left out",
    "messages": "the conversations are left out",
    "spans": "the spans are left out",
    "solution": "worked solutions are not recognised",
}
_CHANGED_COLUMNS = {
    "context": "the context is left out",
    "references": "the references are not the right ones",
}


def rows_as_release_1(
    table: InputTable, options: ReadOptions
) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Return the rows that release 1 read, since a better reading would give them new ids."""
    if later := [name for name in _LATER_OPTIONS if getattr(options, name)]:
        raise ConfigError(
            f"{table.name}: the store was made by release 1, and --{later[0].replace('_', '-')} "
            "would change its rows; extract to a new store."
        )
    right = _right_reading(table, options)
    try:
        rows, notes = question_rows(table, options, as_release_1=True)
    except DataError:
        if right is None:
            raise
        raise DataError(
            f"{table.name}: the store was made by release 1, which could not read this layout; "
            "extract to a new store."
        ) from None
    if faults := ["a new store would refuse it"] if right is None else _misreadings(rows, right):
        notes += (
            f"{table.name}: this is misread as it was when release 1 made the store, so that the "
            f"store keeps its rows ({'; '.join(faults)}); extract to a new store for the right "
            "reading.",
        )
    return rows, notes


def _right_reading(table: InputTable, options: ReadOptions) -> pl.DataFrame | None:
    try:
        return question_rows(table, options)[0]
    except ProbestackError:
        return None


def _misreadings(old: pl.DataFrame, right: pl.DataFrame) -> list[str]:
    faults = [fault for name, fault in _LOST_COLUMNS.items() if right[name].count()]
    if right["context"].count() and long_form_reason(right):
        faults.append("long answers are grouped by question, and not by source")
    # The readings have other rows if `where` was misread, which has a note of its own.
    if old["question"].equals(right["question"]):
        faults += [
            fault for name, fault in _CHANGED_COLUMNS.items() if not old[name].equals(right[name])
        ]
    return faults

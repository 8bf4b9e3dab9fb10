"""Read a table for a store that release 1 made, and say where that is a misreading."""

import polars as pl

from probestack.config.data import ReadOptions
from probestack.data.rows import question_rows
from probestack.data.table import InputTable
from probestack.errors import ConfigError, DataError, ProbestackError

_LATER_OPTIONS = ("choices_column", "messages_column", "reference_format")
_MISREADINGS = {
    "choices": "the choices are left out",
    "messages": "the conversations are left out",
    "solution": "worked solutions are not recognised",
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
    # Conditions have a note of their own, and without one the two readings have the same rows.
    whole = options.model_copy(update={"where": None})
    right = _rows_or_none(table, whole, as_release_1=False)
    try:
        rows, notes = question_rows(table, options, as_release_1=True)
    except DataError:
        if right is None:
            raise
        raise DataError(
            f"{table.name}: the store was made by release 1, which could not read this layout; "
            "extract to a new store."
        ) from None
    old = _rows_or_none(table, whole, as_release_1=True) if options.where else rows
    if old is None or right is None:
        return rows, notes
    if faults := [text for name, text in _MISREADINGS.items() if not old[name].equals(right[name])]:
        notes += (
            f"{table.name}: this is misread as it was when release 1 made the store, so that the "
            f"store keeps its rows ({'; '.join(faults)}); extract to a new store for the right "
            "reading.",
        )
    return rows, notes


def _rows_or_none(
    table: InputTable, options: ReadOptions, *, as_release_1: bool
) -> pl.DataFrame | None:
    try:
        return question_rows(table, options, as_release_1=as_release_1)[0]
    except ProbestackError:
        return None

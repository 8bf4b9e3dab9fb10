"""Convert one table's rows to the schema that all question sets share."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa

from probestack.config.data import ReadOptions
from probestack.data.cells import (
    CellError,
    as_boolean,
    as_passage,
    as_text,
    shown,
)
from probestack.data.columns import Roles, choose_columns
from probestack.data.conditions import filter_by_condition
from probestack.data.files import refuse_repeated_ids
from probestack.data.references import parse_references
from probestack.data.table import InputTable
from probestack.errors import DataError, listed

INPUT_PREFIX = "input."
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_BOOLEAN_WORDS = {"true": "yes", "false": "no"}
_NUL_OR_SURROGATE = re.compile(r"[\x00\ud800-\udfff]")


def question_rows(
    table: InputTable, options: ReadOptions, *, as_release_1: bool = False
) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Return a table's rows in the shared schema, and the notes made while reading them.

    Missing ids and splits are null. The other plain columns follow, prefixed by `INPUT_PREFIX`.
    `read_questions` explains `as_release_1`.
    """
    if not len(table):
        raise DataError(f"{table.name}: expected rows of questions but found none.")
    table = _check_names(table, as_release_1)
    roles = choose_columns(table, options)
    table = table.with_note(", ".join(f"{role} from '{column}'" for role, column in roles.items()))
    with table.refusing_surrogates():
        if options.where:
            table = filter_by_condition(table, options.where, as_release_1=as_release_1)
        for role in ("response", "question"):
            table = _without_empty(table, roles, role)
        rows = _read_roles(table, roles, options)
        others = table.plain_columns(without=list(roles.values()))
    used = {*others.columns, *roles.values(), *(path.partition(".")[0] for path in roles.values())}
    if dropped := [name for name in table.columns if name and name not in used]:
        table = table.with_note(f"not kept, being nested or too long: {listed(dropped)}")
    if "question" in roles and "label" not in roles:
        table = _with_reference_notes(table, roles, rows["references"], options)
    return rows.with_columns(
        column.alias(INPUT_PREFIX + column.name) for column in others
    ), table.notes


def _check_names(table: InputTable, as_release_1: bool) -> InputTable:
    """Refuse a column name that Arrow cannot hold, since no query could read it from a store."""
    name = next(filter(_NUL_OR_SURROGATE.search, table.columns), None)
    if name is None:
        return table
    problem = f"the column name {shown(name)} holds " + (
        "a NUL character" if "\0" in name else "half of a \\u escape pair"
    )
    if as_release_1:
        return table.with_note(f"{problem}, and is accepted only because the store already exists")
    raise DataError(
        f"{table.name}: {problem}; rename the column, or set --encoding if the file is UTF-16."
    )


def _read_roles(table: InputTable, roles: Roles, options: ReadOptions) -> pl.DataFrame:
    def read(role: str, read_cell: Callable[[Any], Any]) -> list[Any]:
        return table.convert(roles[role], read_cell) if role in roles else [None] * len(table)

    ids = read("id", as_text)
    refuse_repeated_ids(table, ids, "make the ids unique, or pass --id-column '' to derive them")
    references = _read_references(table, roles, options.references_separator)
    labels = pl.Series(read("label", as_boolean), dtype=pl.Boolean)
    texts = {
        "id": ids,
        "question": read("question", as_text),
        "context": read("context", as_passage),
        "response": read("response", as_text),
        "split": read("split", _as_split),
    }
    return pl.DataFrame(texts, schema=dict.fromkeys(texts, pl.String)).with_columns(
        pl.col("question").fill_null(""),
        # pyarrow builds a column of lists many times faster than polars does.
        references=pl.Series(pa.array(references, pa.large_list(pa.large_string()))),
        hallucinated=~labels if options.label_means == "true" else labels,
    )


def _as_split(cell: Any) -> str:
    split = SPLIT_NAMES.get((as_text(cell) or "").lower())
    if split is None:
        raise CellError(
            f"expected train, validation or test, not {shown(cell or '')}; correct the cell, or "
            "pass --split-column '' to ignore the column"
        )
    return split


def _without_empty(table: InputTable, roles: Roles, role: str) -> InputTable:
    """Skip the rows that give the model nothing to read."""
    if role not in roles:
        return table
    texts = table.convert(roles[role], as_text)
    empty = [row for row, text in enumerate(texts) if text is None]
    if len(empty) == len(table):
        if role == "question" and "response" in roles:
            return table  # They are statements.
        raise DataError(
            f"{table.name}: the column '{roles[role]}' is empty; fill it, or name another with "
            f"--{role}-column."
        )
    if not empty:
        return table
    kept = table.filter([text is not None for text in texts])
    return kept.with_note(f"skipped {len(empty):,} without a {role} ({table.places(empty)})")


def _read_references(
    table: InputTable, roles: Roles, separator: str | None
) -> list[tuple[str, ...]]:
    if "references" not in roles:
        return [()] * len(table)
    cells = table.convert(roles["references"], partial(parse_references, separator=separator))
    if "reference_index" in roles:
        pending = iter(cells)
        cells = table.convert(
            roles["reference_index"], lambda index: _pick_choice(next(pending), index)
        )
    cells = [tuple(dict.fromkeys(filter(None, texts))) for texts in cells]
    # Only a whole column of these words is taken for booleans: "True" is also a song.
    if not table.typed and all(text.lower() in _BOOLEAN_WORDS for texts in cells for text in texts):
        return [tuple(_BOOLEAN_WORDS[text.lower()] for text in texts) for texts in cells]
    return cells


def _pick_choice(choices: tuple[str, ...], cell: Any) -> tuple[str, ...]:
    index = as_text(cell)
    if index is None:
        return ()
    if index not in map(str, range(len(choices))):
        raise CellError(
            f"expected a position from 0 to {len(choices) - 1} among the choices, not "
            f"{shown(cell)}; correct the cell"
        )
    return (choices[int(index)],)


def _with_reference_notes(
    table: InputTable, roles: Roles, references: pl.Series, options: ReadOptions
) -> InputTable:
    """Add notes about references that are missing, or that seem to hold several answers each."""
    if "references" not in roles:
        return table.with_note(
            f"no references among the columns {listed(table.columns)}, so answers stay "
            "unlabelled unless --references-column names them"
        )
    counts = references.list.len()
    if missing := (counts == 0).arg_true().to_list():
        table = table.with_note(f"{len(missing):,} without references ({table.places(missing)})")
    if options.references_separator is None and (counts <= 1).all():
        texts = references.list.first().str.replace(r"(?i)^#?n/a$", "")
        for separator in ";|/":
            if texts.str.contains(separator, literal=True).sum() > len(table) / 10:
                table = table.with_note(
                    f"many references hold '{separator}'; if it separates answers, pass "
                    f"--references-separator '{separator}'"
                )
    return table

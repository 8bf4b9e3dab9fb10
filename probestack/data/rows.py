"""Convert one table's rows to the schema that all question sets share."""

import re
from collections.abc import Callable
from typing import Any

import polars as pl
import pyarrow as pa

from probestack.config.data import ReadOptions
from probestack.data.answers import RightAnswers, read_answers
from probestack.data.cells import (
    CellError,
    as_boolean,
    as_given_text,
    as_passage,
    as_single_text,
    as_text,
    shown,
)
from probestack.data.columns import ROLES, choose_columns, text_header
from probestack.data.conditions import filter_by_condition
from probestack.data.conversations import split_conversations
from probestack.data.files import refuse_repeated_ids
from probestack.data.guessing import Guesser
from probestack.data.long_form import with_a_row_a_response, with_sources_as_text
from probestack.data.nesting import flattened, with_outer_context
from probestack.data.remarks import long_form_remarks, reference_remarks, unused_column_remarks
from probestack.data.spans import SpanColumn
from probestack.data.table import InputTable, Roles, column_name, columns_of
from probestack.errors import DataError, listed
from probestack.store.schema import SPANS

INPUT_PREFIX = "input."
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_TEXTS = pa.large_list(pa.large_string())
_TURNS = pa.large_list(pa.struct({"role": pa.large_string(), "content": pa.large_string()}))
_NUL_OR_SURROGATE = re.compile(r"[\x00\ud800-\udfff]")


def question_rows(
    table: InputTable, options: ReadOptions, *, as_release_1: bool = False, long_form: bool = False
) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Return a table's rows in the shared schema, and the notes made while reading them.

    Missing ids and splits are null. The other plain columns follow, prefixed by `INPUT_PREFIX`.
    `given_response` is the response before it is tidied, and `spans` index it. `read_questions`
    explains `as_release_1`. With `long_form`, the table is known to be for that task.
    """
    table, options = with_a_row_each(table, options, as_release_1=as_release_1)
    roles, long_form = choose_columns(
        table, options, as_release_1=as_release_1, long_form=long_form
    )
    with table.refusing_surrogates():
        if options.where:
            table = filter_by_condition(table, options.where, as_release_1=as_release_1)
        if "messages" in roles:
            table, roles = split_conversations(table, roles, options)
        if long_form:
            table, roles = with_sources_as_text(table, roles, options)
        table = table.with_note(
            ", ".join(
                f"{role} from '{column_name(roles[role])}'" for role in ROLES if role in roles
            )
        )
        table = _without_empty(table, roles, "response")
        table = _without_unasked(table, roles, long_form)
        answers = read_answers(table, roles, options, as_release_1=as_release_1)
        rows = _read_roles(table, roles, options, answers)
        table, rows = _with_spans(table, roles, options, rows)
        paths = [column for path in roles.values() for column in columns_of(path)]
        others = table.plain_columns(without=paths)
    remarks = list(answers.remarks)
    used = {*others.columns, *map(table.column_at, paths)}
    if dropped := [name for name in table.columns if name and name not in used]:
        remarks.append(f"not kept, being nested or too long: {listed(dropped)}")
    guesser = Guesser(table, options, roles)
    # A store of release 1 cannot take other columns. Its misreading has a note of its own.
    if not as_release_1:
        remarks += (long_form_remarks if long_form else unused_column_remarks)(guesser)
    if "question" in roles and "label" not in roles and not long_form:
        remarks += reference_remarks(guesser, rows)
    for remark in remarks:
        table = table.with_note(remark)
    return rows.with_columns(
        column.alias(INPUT_PREFIX + column.name) for column in others
    ), table.notes


def with_a_row_each(
    table: InputTable, options: ReadOptions, *, as_release_1: bool = False
) -> tuple[InputTable, ReadOptions]:
    """Unpack nested questions and responses. The options then name their fields as columns."""
    if not len(table):
        raise DataError(f"{table.name}: expected rows of questions but found none.")
    table = flattened(table, text_header(options))
    if not as_release_1:
        table, options = with_a_row_a_response(with_outer_context(table), options)
    return _check_names(table, as_release_1), options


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


def _read_roles(
    table: InputTable, roles: Roles, options: ReadOptions, answers: RightAnswers
) -> pl.DataFrame:
    def read(role: str, read_cell: Callable[[Any], Any]) -> list[Any]:
        return table.convert(roles[role], read_cell) if role in roles else [None] * len(table)

    ids = read("id", as_text)
    refuse_repeated_ids(table, ids, "make the ids unique, or pass --id-column '' to derive them")
    labels = pl.Series(read("label", as_boolean), dtype=pl.Boolean)
    responses = read("response", as_single_text)
    given = table.cells_as_given(roles["response"]) if "response" in roles else responses
    texts = {
        "id": ids,
        "question": read("question", as_single_text),
        "context": read("context", as_passage),
        "response": responses,
        "given_response": list(map(as_given_text, given)),
        "solution": answers.solutions,
        "split": read("split", _as_split),
    }
    return pl.DataFrame(texts, schema=dict.fromkeys(texts, pl.String)).with_columns(
        pl.col("question").fill_null(""),
        # pyarrow builds a column of lists many times faster than polars does.
        references=pl.Series(pa.array(answers.references, _TEXTS)),
        choices=pl.Series(pa.array(answers.choices, _TEXTS)),
        messages=pl.Series(pa.array(read("messages", lambda turns: turns), _TURNS)),
        hallucinated=~labels if options.label_means == "true" else labels,
    )


def _with_spans(
    table: InputTable, roles: Roles, options: ReadOptions, rows: pl.DataFrame
) -> tuple[InputTable, pl.DataFrame]:
    """Fill in the rows' spans, and the verdicts that follow from them."""
    if "spans" not in roles:
        return table, rows.with_columns(spans=pl.lit(None, SPANS))
    responses, verdicts = rows["given_response"].to_list(), rows["hallucinated"].to_list()
    column = SpanColumn.read(table, roles["spans"], responses, verdicts, options.offset_format)
    column.require_quotes_found(table, roles["spans"])
    for remark in column.remarks:
        table = table.with_note(remark)
    spans = column.spans
    return table, rows.with_columns(spans, hallucinated=spans.list.len() > 0)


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
    texts = table.convert(roles[role], as_single_text)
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


def _without_unasked(table: InputTable, roles: Roles, long_form: bool) -> InputTable:
    """Skip the rows without a question. For a long answer, its source may stand alone."""
    if not (long_form and "context" in roles):
        return _without_empty(table, roles, "question")
    if "response" in roles:
        return table
    present = [role for role in ("question", "context") if role in roles]
    keep = list(map(any, zip(*(table.convert(roles[r], as_passage) for r in present), strict=True)))
    if not any(keep):
        return _without_empty(table, roles, "context")
    empty = [row for row, is_kept in enumerate(keep) if not is_kept]
    remark = f"skipped {len(empty):,} without a question or a source ({table.places(empty)})"
    return table.filter(keep).with_note(remark) if empty else table

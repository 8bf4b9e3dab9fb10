"""Answer or rate the rows of a question file, and put the results beside its own columns."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from numbers import Number
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from probestack.config.data import Source
from probestack.data.table import POLARS_ERRORS, InputTable
from probestack.detector.abstention import abstention_threshold
from probestack.detector.inference import Detector, ask_rows, live_detector, prompt_of, saved_of
from probestack.detector.inputs import ChoiceLists, as_rows, with_choices
from probestack.detector.live import MODEL_LOCK, LiveDetector
from probestack.detector.question_file import QuestionFile
from probestack.detector.resuming import run_resumably
from probestack.errors import ConfigError, DataError, listed
from probestack.progress import note
from probestack.store.outputs import RESULT_WRITERS
from probestack.store.recipe import PromptRecipe

_PREFIX = "detector_"
_NEGATIVE_NUMBER = re.compile(r"-([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


@Number.register
class _Numeral(str):
    """A number as a file spelt it, so that it is written back with the same characters."""


def ask_file(
    detector: Detector,
    source: Source,
    suffix: str | None,
    *,
    out: Path | None,
    context: str | None,
    choices: ChoiceLists,
    max_error: float | None,
    skip_early: bool,
) -> pl.DataFrame:
    """Return the file's columns and then those of `ask`, to be written in the suffix's format.

    Without a suffix, return only the table of `ask`. With `out`, the file that they are for, the
    ratings are kept beside it as they are made.
    `context` and `choices` serve every row of a file that has none of its own.
    """
    # Bad options are refused before the model is loaded to measure the rows.
    abstention_threshold(saved_of(detector), max_error, skip_early)
    prompt = prompt_of(detector)
    file = QuestionFile.read(source, prompt)
    own = _own_columns(file.tables, suffix) if suffix else None
    rows = file.rows.with_row_index("place").filter(~pl.col("is_blank"))
    rows = _with_shared(rows, context, choices, prompt)
    rows = _without_overlong(rows, live_detector(detector))
    answers = ask_rows(detector, rows, max_error, skip_early, partial(run_resumably, out=out))
    if own is None:
        return answers
    answers = answers.drop("question", *([] if rows["response"].has_nulls() else ["response"]))
    places = file.rows.with_row_index("place").select("place")
    answers = places.join(
        answers.with_columns(rows["place"]), "place", "left", maintain_order="left"
    )
    return own.hstack(_beside(answers.drop("place"), own.columns))


def _with_shared(
    rows: pl.DataFrame, context: str | None, choices: ChoiceLists, prompt: PromptRecipe
) -> pl.DataFrame:
    for name, value in ("context", context), ("choices", choices):
        if value is not None and rows[name].count():
            raise ConfigError(
                f"The file has its own {name}; leave out --{name}, or pass --{name}-column ''."
            )
    if context is not None:
        tidy = as_rows("", context, None, need_questions=False)["context"].item()
        rows = rows.with_columns(context=pl.lit(tidy, pl.String))
    if choices is not None:
        return with_choices(rows, choices, prompt)
    if prompt.shows_choices and len(lacking := rows.filter(pl.col("choices").is_null())):
        raise DataError(
            "This detector was trained on multiple choice, and these rows have no choices: "
            f"{listed(lacking['id'], 3)}; add them, or name their column with --choices-column."
        )
    return rows


def _without_overlong(rows: pl.DataFrame, live: LiveDetector) -> pl.DataFrame:
    """Leave out, with a note, the rows that the model cannot read. Refuse a file of only those."""
    with MODEL_LOCK:
        too_long = [each for some in live.overlong_rows(rows) for each in some]
    if not too_long:
        return rows
    reason = live.describe_overlong(too_long)
    if len(too_long) == len(rows):
        raise DataError(reason)
    note(f"No rating is given to {len(too_long):,} of {len(rows):,} rows. {reason}")
    return rows.filter(~pl.col("place").is_in([each.row["place"] for each in too_long]))


def _beside(answers: pl.DataFrame, taken: Collection[str]) -> pl.DataFrame:
    """Rename the results that would clash with the file's columns, in any letter case."""
    lowered, renamed = {name.strip().lower() for name in taken}, {}
    for name in answers.columns:
        free = name
        while free in lowered:
            free = _PREFIX + free
        if free != name:
            renamed[name] = free
            note(f"The file has a column '{name}' of its own, so the detector's is '{free}'.")
    return answers.rename(renamed)


def _own_columns(tables: Sequence[InputTable], suffix: str) -> pl.DataFrame:
    """Gather the tables' columns, and check that they can be written before the model runs."""
    columns = tables[0].columns if len(tables) == 1 else _joined(tables)
    try:
        with tables[0].refusing_surrogates():
            own = pl.DataFrame({name: _kept(cells, suffix) for name, cells in columns.items()})
            RESULT_WRITERS[suffix](own)
    except (*POLARS_ERRORS, RecursionError) as error:
        raise DataError(
            f"{tables[0].name}: its columns cannot be written as {suffix} "
            f"({type(error).__name__}); choose another format with --out."
        ) from None
    return own


def _joined(tables: Sequence[InputTable]) -> dict[str, list[Any]]:
    def cells(table: InputTable, name: str) -> Sequence[Any]:
        return table.cells(name) if name in table.columns else [None] * len(table)

    names = dict.fromkeys(name for table in tables for name in table.columns)
    return {name: [cell for table in tables for cell in cells(table, name)] for name in names}


def _kept(cells: Sequence[Any] | pl.Series, suffix: str) -> pl.Series:
    """Make a column that the format's writer gives back as it was, as far as the format can."""
    if isinstance(cells, pl.Series):
        return cells
    if suffix != ".parquet":
        return pl.Series(list(map(_for_csv, cells)) if suffix == ".csv" else cells, dtype=pl.Object)
    # Parquet has no column of mixed types, and no struct without fields. Those become text.
    with suppress(pa.ArrowException, OverflowError):
        if "struct<>" not in str((array := pa.array(cells)).type):
            return pl.Series(array)
    return pl.Series([None if cell is None else _as_text(cell) for cell in cells], dtype=pl.String)


def _for_csv(cell: Any) -> Any:
    """Leave an empty cell without quotes, and a negative number without the guard of a formula."""
    if isinstance(cell, str) and not cell:
        return None
    if isinstance(cell, str) and _NEGATIVE_NUMBER.fullmatch(cell):
        return _Numeral(cell)
    return _as_text(cell) if isinstance(cell, dict | list | bool) else cell


def _as_text(cell: Any) -> str:
    is_json = isinstance(cell, dict | list | bool)
    return json.dumps(cell, ensure_ascii=False, default=str) if is_json else str(cell)

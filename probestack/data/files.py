"""Read a table from a file of any supported format. Questions and verdicts both come this way."""

import bz2
import csv
import gzip
import io
import lzma
import os
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from probestack.config.base import expand_home
from probestack.data.cells import TOO_LONG, shown
from probestack.data.grid import HEADER_SEARCH_ROWS, GridRow, Header, grid_table, is_lettered
from probestack.data.json_rows import read_json
from probestack.data.table import POLARS_ERRORS, InputTable
from probestack.data.workbook import read_workbook
from probestack.errors import ConfigError, DataError, first_line, listed

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_WORKBOOK = (".xlsx", ".xlsm")
SUFFIXES = _DELIMITED + _JSON + _PARQUET + _WORKBOOK

_COMPRESSED: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}
# A small file could otherwise unpack to more than the memory holds. Text shrinks about fivefold.
_MAX_UNPACKED_RATIO = 100
_ALWAYS_UNPACKED_BYTES = 50_000_000
_CHUNK_BYTES = 1 << 20

_DELIMITERS = "\t,;|"
_SAMPLE_CHARACTERS = 100_000
# A row with only these characters is blank, a horizontal rule, a Markdown fence or DOS's end mark.
_DECORATION = " \t\r\n\xa0-=:`\x1a"
# Arrow reads a schema of at most 100 levels, and a list takes two of them.
_TOO_DEEP_FOR_PARQUET = (
    "lists are nested more than 49 deep, or objects more than 98 deep; flatten or remove "
    "that column"
)


def input_path(path: str | Path) -> Path:
    """Expand a leading `~` or `~user`, unless a file's own name starts with the tilde."""
    literal = Path(path)
    is_literal = literal.parts[:1] != ("~",) and os.path.lexists(literal)
    return literal if is_literal else expand_home(path)


def read_table(
    path: Path, header: Header, *, encoding: str | None = None, sheet: str | None = None
) -> InputTable:
    """Read a file in the format that its suffix names.

    `header` describes the header row, so that it can be told from a title above it.
    """
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED and Path(path.stem).suffix.lower() in _DELIMITED + _JSON:
        suffix = Path(path.stem).suffix.lower()
    if path.is_dir():
        raise DataError(f"{path}: this is a folder; name a file in it.")
    if not path.is_file():
        raise DataError(f"{path}: there is no such file; check the name.")
    try:
        if suffix in _DELIMITED:
            # Line ends inside a cell stay as they are, since offsets count them.
            return read_delimited(str(path), _read_text(path, encoding, newline=""), header)
        if suffix in _JSON:
            return read_json(str(path), _read_text(path, encoding), header)
        if suffix in _PARQUET:
            return _read_parquet(path)
        if suffix in _WORKBOOK:
            return read_workbook(path, header, sheet)
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror or error}).") from None
    raise DataError(
        f"{path}: expected a name that ends in one of {listed(SUFFIXES)}; save the file in one "
        f"of those formats. A text file's name may go on with one of {listed(_COMPRESSED)}."
    )


def refuse_repeated_ids(table: InputTable, ids: Sequence[str | None], advice: str) -> None:
    """Raise an error that names the first two rows with the same id, if there are any."""
    first_rows: dict[str, int] = {}
    for row, id_ in enumerate(ids):
        if id_ is not None and first_rows.setdefault(id_, row) != row:
            raise DataError(
                f"{table.place(row)}: the id {shown(id_)} is also that of "
                f"{table.places([first_rows[id_]])}; {advice}."
            )


def _read_text(path: Path, encoding: str | None, newline: str | None = None) -> str:
    content = _unpack(path) if path.suffix.lower() in _COMPRESSED else path.open("rb")
    try:
        with content:
            return io.TextIOWrapper(content, encoding or "utf-8-sig", newline=newline).read()
    except UnicodeError as error:
        raise DataError(
            f"{path}: the text is not {encoding or 'UTF-8'} ({error}); save the file as UTF-8, or "
            "name its encoding with --encoding, such as cp1252 or utf-16."
        ) from None
    except (LookupError, ValueError):
        raise ConfigError(
            f"{encoding!r} is not a known encoding; set --encoding to one such as cp1252 or utf-16."
        ) from None


def _unpack(path: Path) -> io.BytesIO:
    limit = max(_ALWAYS_UNPACKED_BYTES, _MAX_UNPACKED_RATIO * path.stat().st_size)
    content = io.BytesIO()
    try:
        with _COMPRESSED[path.suffix.lower()](path) as packed:
            while content.tell() <= limit and (chunk := packed.read(_CHUNK_BYTES)):
                content.write(chunk)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise DataError(
            f"{path}: cannot be unpacked ({first_line(error)}); check that the file is complete, "
            "and that its name says how it was compressed."
        ) from None
    if content.tell() > limit:
        raise DataError(
            f"{path}: unpacks to more than {_ALWAYS_UNPACKED_BYTES // 10**6} MB and "
            f"{_MAX_UNPACKED_RATIO} times its size; if that is right, unpack it first."
        )
    content.seek(0)
    return content


def _read_parquet(path: Path) -> InputTable:
    try:
        _validate_parquet(path)
        return InputTable.from_frame(str(path), pl.read_parquet(path, glob=False))
    except (*POLARS_ERRORS, pa.ArrowException, OSError, ValueError) as error:
        if "too deeply nested" in str(error):
            raise DataError(f"{path}: {_TOO_DEEP_FOR_PARQUET}.") from None
        raise DataError(
            f"{path}: cannot be read as Parquet ({first_line(error)}); check that the file is "
            "complete."
        ) from None


def _validate_parquet(path: Path) -> None:
    """Decode the file with Arrow, which raises an error where polars could crash the process."""
    from pyarrow.parquet import ParquetFile

    # polars has some types that Arrow lacks, such as 128-bit integers.
    with suppress(pa.ArrowNotImplementedError), path.open("rb") as file:
        for batch in ParquetFile(file).iter_batches(use_threads=False):
            batch.validate(full=True)


def read_delimited(name: str, text: str, header: Header) -> InputTable:
    """Parse CSV or TSV text, detecting its delimiter. `name` is used in messages."""
    sample = text[:_SAMPLE_CHARACTERS]
    delimiter = max(_DELIMITERS, key=lambda each: _delimiter_score(sample, each, header))
    split = partial(_split_rows, name, text, delimiter)
    try:
        rows, numbers = split(quoted := True)
    except DataError:
        if delimiter != "\t":
            raise
        # Many TSV files quote nothing, so that a cell may open with a quotation.
        rows, numbers = split(quoted := False)
        if len(set(map(len, rows))) > 1:
            raise

    def with_leading_spaces() -> InputTable | None:
        with suppress(DataError):
            rows, numbers = split(quoted, skip_spaces=False)
            titles = max(rows[:HEADER_SEARCH_ROWS], key=header.score)
            # Where the header has a space after each separator, such spaces only pad the cells.
            if not all(title.startswith(" ") for title in titles[1:] if title):
                return grid_table(name, rows, numbers, header, typed=False)
        return None

    table = grid_table(name, rows, numbers, header, typed=False)
    return replace(table, with_leading_spaces=with_leading_spaces)


def _delimiter_score(sample: str, delimiter: str, header: Header) -> tuple[int, bool, int]:
    """Score a delimiter by the header that it reveals, or else by its rows of equal width."""
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = list(islice(filter(_has_text, reader), HEADER_SEARCH_ROWS))
    if score := header.best_score(rows):
        # With a single column all delimiters tie and the tab wins, so commas stay in the text.
        return score, any(len(row) > 1 and header.score(row) == score for row in rows), 0
    widths = Counter(len(row) for row in rows if len(row) > 1)
    even_rows = max(widths.values(), default=0)
    is_quiz = is_lettered([row for row in rows if len(row) > 1])
    return 0, is_quiz, even_rows if even_rows >= len(rows) / 2 else 0


def _split_rows(
    name: str, text: str, delimiter: str, quoted: bool, skip_spaces: bool = True
) -> tuple[list[GridRow], list[int]]:
    """Return the rows that are not empty, and the line on which each starts."""
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=skip_spaces,
        strict=True,
    )
    rows: list[GridRow] = []
    numbers = []
    line = 1
    try:
        for row in reader:
            if _has_text(row):
                # The garbage collector soon stops visiting tuples of text, but never lists.
                rows.append(tuple(row))
                numbers.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{name}, line {line}: {_explain_csv_error(error)}.") from None
    return rows, numbers


def _has_text(row: list[str]) -> bool:
    return bool("".join(row).strip(_DECORATION))


def _explain_csv_error(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"{TOO_LONG}, or close the double quote that opens it"
    return (
        "a cell opens with a double quote but does not end with one; put quotes around the "
        "whole cell and double those inside it"
    )

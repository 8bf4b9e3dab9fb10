"""The one reader of table files, whatever they are for."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from probestack.errors import ConfigError, DataError, listed
from probestack.extract.questions.base import Table
from probestack.extract.questions.cells import shown
from probestack.extract.questions.delimited import read_delimited
from probestack.extract.questions.grid import Header
from probestack.extract.questions.json_rows import read_json
from probestack.extract.questions.workbook import read_workbook

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_WORKBOOK = (".xlsx", ".xlsm")
SUFFIXES = _DELIMITED + _JSON + _PARQUET + _WORKBOOK


def read_table(
    path: Path, header: Header, *, encoding: str | None = None, sheet: str | None = None
) -> Table:
    """Read a file in the format that its suffix names. `header` tells the table from its title."""
    suffix = path.suffix.lower()
    if path.is_dir():
        raise DataError(f"{path}: this is a folder; name a file in it.")
    if not path.is_file():
        raise DataError(f"{path}: there is no such file; check the name.")
    try:
        if suffix in _DELIMITED:
            return read_delimited(str(path), _read_text(path, encoding), header)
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
        "of those formats."
    )


def refuse_repeated_ids(table: Table, ids: Sequence[str | None], advice: str) -> None:
    first_rows: dict[str, int] = {}
    for row, id_ in enumerate(ids):
        if id_ is not None and first_rows.setdefault(id_, row) != row:
            raise DataError(
                f"{table.place(row)}: the id {shown(id_)} is also that of "
                f"{table.places([first_rows[id_]])}; {advice}."
            )


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        return path.read_text(encoding=encoding or "utf-8-sig")
    except LookupError:
        raise ConfigError(
            f"'{encoding}' is not a known encoding; set --encoding to one such as cp1252 or utf-16."
        ) from None
    except UnicodeError as error:
        raise DataError(
            f"{path}: the text is not {encoding or 'UTF-8'} ({error}); save the file as UTF-8, or "
            "name its encoding with --encoding, such as cp1252 or utf-16."
        ) from None


def _read_parquet(path: Path) -> Table:
    try:
        return Table.from_frame(str(path), pl.read_parquet(path, glob=False))
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n")[0]
        raise DataError(
            f"{path}: cannot be read as Parquet ({reason}); check that the file is complete."
        ) from None

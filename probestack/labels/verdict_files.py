"""Read a user's file of verdicts, and match its ids to those of a store."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from decimal import Decimal
from pathlib import Path

import polars as pl

from probestack.data import names
from probestack.data.cells import as_boolean, as_text
from probestack.data.files import input_path, read_table, refuse_repeated_ids
from probestack.data.grid import Header
from probestack.data.table import InputTable
from probestack.errors import DataError, listed
from probestack.formats import without_formula_guard
from probestack.progress import note

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
# `query` writes these formats without a formula guard.
_UNGUARDED_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".pq")


def read_label_file(path: str | Path, encoding: str | None = None) -> InputTable:
    """Read a file that has verdicts or spans for a store's ids."""
    header = Header(needed=frozenset({"id", "hallucinated"}), usual=names.flat(names.SPANS))
    return read_table(input_path(path), header, encoding=encoding)


def read_verdicts(table: InputTable, *, has_spans: bool = False) -> pl.DataFrame:
    """Read the columns `id` (unique text) and `hallucinated` (null where the cell is empty).

    Beside spans, the second may be missing.
    """
    id_column, verdict_column = table.find("id"), table.find("hallucinated")
    if id_column is None or (verdict_column is None and not has_spans):
        second = "spans" if has_spans else "hallucinated"
        raise DataError(
            f"{table.name}: expected the columns id and {second} but found "
            f"{listed(table.columns)}; rename them."
        )
    ids = table.convert(id_column, as_text)
    if None in ids:
        raise DataError(f"{table.place(ids.index(None))}: the id is empty; fill it in.")
    refuse_repeated_ids(table, ids, "keep one verdict for each id")
    verdicts = table.convert(verdict_column, as_boolean) if verdict_column else [None] * len(ids)
    with table.refusing_surrogates():
        return pl.DataFrame(
            {"id": ids, "hallucinated": verdicts},
            schema={"id": pl.String, "hallucinated": pl.Boolean},
        )


def match_ids(file: Path, written: Sequence[str], stored: Collection[str]) -> dict[str, str]:
    """Map each id of a file to the stored id that it stands for, leaving out the unknown ones.

    An id may be written as it is stored, with the formula guard of `query --format csv`, or as a
    spreadsheet saves it. No two ids of the file are mapped to the same stored id.
    """
    matches = _match_guarded(file, written, set(stored))
    unmatched = [id_ for id_ in written if id_ not in matches]
    if unmatched and (resaved := _match_resaved(unmatched, stored, set(matches.values()))):
        examples = listed((f"{theirs} for {ours}" for theirs, ours in resaved.items()), 5)
        note(f"Some ids in {file} seem to have been changed by a spreadsheet. Took {examples}.")
        matches |= resaved
    return matches


def _match_guarded(file: Path, written: Sequence[str], stored: set[str]) -> dict[str, str]:
    """Match the ids that are written as they are stored, or with the formula guard in front."""
    unguarded = without_formula_guard(pl.Series(written, dtype=pl.String)).to_list()
    readings = {id_: {id_, bare} & stored for id_, bare in zip(written, unguarded, strict=True)}
    matches: dict[str, str] = {}
    # A store may hold both -1 and '-1. The file's other ids then show which one '-1 stands for: a
    # shorter id shows that the file has no guards, and a longer one that it has.
    shortest_first = sorted(written, key=len)
    taken: set[str] = set()
    for id_ in [*shortest_first, *reversed(shortest_first)]:
        if id_ not in matches and len(free := readings[id_] - taken) == 1:
            [matches[id_]] = free
            taken |= free
    ambiguous = [id_ for id_ in written if id_ not in matches and readings[id_] - taken]
    if ambiguous and file.suffix.lower() not in _UNGUARDED_SUFFIXES:
        first, second = sorted(readings[ambiguous[0]], key=len)
        raise DataError(
            f"{file}: the id {ambiguous[0]} could be the store's {first} or {second}; keep the "
            "rows of both in the file, or give the verdicts as JSON."
        )
    return matches | {id_: id_ for id_ in ambiguous}


def _match_resaved(written: list[str], stored: Collection[str], taken: set[str]) -> dict[str, str]:
    """Match the ids that a spreadsheet has changed, where only one stored id can be meant."""
    stored_by_value = defaultdict(list)
    for id_ in stored:
        stored_by_value[_spreadsheet_value(id_)].append(id_)
    values = {id_: _spreadsheet_value(id_) for id_ in written}
    counts = Counter(values.values())
    return {
        id_: candidates[0]
        for id_, value in values.items()
        if len(candidates := stored_by_value[value]) == counts[value] == 1
        and candidates[0] not in taken
    }


def _spreadsheet_value(id_: str) -> str | Decimal:
    """Return what is left of an id in a spreadsheet, which saves 007 as 7 and 'tis as tis."""
    text = id_.lstrip("'")
    return Decimal(text) if _NUMBER.fullmatch(text) else text

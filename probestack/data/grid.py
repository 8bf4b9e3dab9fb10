"""Find the header among rows of cells, as a spreadsheet shows them, and name the columns."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from string import ascii_uppercase
from typing import Any

from probestack.data.cells import name_key, shown
from probestack.data.table import InputTable
from probestack.errors import DataError

HEADER_SEARCH_ROWS = 50

GridRow = Sequence[Any]


@dataclass(frozen=True)
class Header:
    """A description of the header row to look for. Names are normalised by `name_key`."""

    needed: frozenset[str] = frozenset()
    """The header must have at least one of these names."""

    usual: frozenset[str] = frozenset()
    """Other likely names, which help to tell the header from a title above it."""

    absent: bool = False
    """Whether the file has no header. Its columns are then column_1, column_2 and so on."""

    pair: tuple[frozenset[str], frozenset[str]] = frozenset(), frozenset()
    """Two different names, one from each of these, may stand in for a needed name."""

    def score(self, row: GridRow) -> int:
        """Count the expected names in a row. A row without a needed name scores 0."""
        keys = {name_key(cell) for cell in row if isinstance(cell, str)}
        first, second = (keys & names for names in self.pair)
        has_pair = bool(first and second) and len(first | second) > 1
        if self.absent or (keys.isdisjoint(self.needed) and not has_pair):
            return 0
        return len(keys & (self.needed | self.usual)) + 2 * has_pair

    def best_score(self, rows: Iterable[GridRow]) -> int:
        return max(map(self.score, rows), default=0)


def is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def is_written_list(cell: Any) -> bool:
    """Return whether a cell is text that spells out a list of strings."""
    return isinstance(cell, str) and cell.lstrip().startswith(("['", '["'))


def is_lettered(rows: Sequence[GridRow]) -> bool:
    """Return whether the first row and most others are a question, its choices and a letter."""

    def ends_in_letter(row: GridRow) -> bool:
        count = width(row)
        letters = tuple(ascii_uppercase[: count - 2]) if count >= 4 else ()
        return bool(letters) and str(row[count - 1]).strip().upper() in letters

    return bool(rows) and ends_in_letter(rows[0]) and sum(map(ends_in_letter, rows)) > len(rows) / 2


def width(row: GridRow) -> int:
    """Count the cells up to and including the last one that is filled."""
    count = len(row)
    while count and not is_filled(row[count - 1]):
        count -= 1
    return count


def grid_table(
    name: str, rows: list[GridRow], numbers: list[int], header: Header, *, typed: bool
) -> InputTable:
    """Build a table from non-empty rows, dropping any title above the header."""
    top, has_header = _find_top(rows[:HEADER_SEARCH_ROWS], header) if rows else (0, False)
    start = top + has_header
    titles = rows[top] if has_header else ()
    body = InputTable(name, {}, numbers[start:], "row" if typed else "line", typed)
    if not typed and rows:
        _refuse_extra_cells(body, rows[start:], rows[top])
    columns = _name_columns(name, titles, rows[start:])
    table = InputTable(name, columns, body.numbers, body.unit, typed)
    if top:
        table = table.with_note(f"skipped what stands above {table.unit} {numbers[top]}")
    return _without_repeated_header(table, titles, rows[start:])


def _find_top(rows: list[GridRow], header: Header) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    top = next((index for index, row in enumerate(rows) if sum(map(is_filled, row)) > 1), 0)
    # This comes first, since a choice in a later row may be a word such as "problem".
    if is_lettered(rows[top:]) and not header.score(rows[top]):
        return top, False
    scores = [(header.score(row), width(row) > 1) for row in rows]
    if max(scores)[0]:
        return scores.index(max(scores)), True
    # No column is called ['Paris'], so such a row is data.
    return top, not (header.absent or any(map(is_written_list, rows[top])))


def _refuse_extra_cells(table: InputTable, rows: list[GridRow], first: GridRow) -> None:
    """Refuse a row that has more cells than the first row.

    An unquoted separator shifts every later cell, even if only an empty one falls off the end.
    """
    expected = len(first)
    lengths = Counter(map(len, rows))
    # Some programs end every row but the header with a separator.
    usual = max(lengths, key=lambda length: (lengths[length], -length), default=0)
    for index, row in enumerate(rows):
        if len(row) > expected and (len(row) > usual or width(row) > width(first)):
            raise DataError(
                f"{table.place(index)}: expected {expected} cells but found {len(row)} in "
                f"{shown(list(row))}; put double quotes around a cell that holds the separator."
            )


def _name_columns(name: str, titles: GridRow, rows: list[GridRow]) -> dict[str, GridRow]:
    named: dict[str, GridRow] = {}
    for position, title in zip_longest(range(max(map(len, [titles, *rows]))), titles):
        cells = [row[position] if position < len(row) else None for row in rows]
        if not is_filled(title) and not any(map(is_filled, cells)):
            continue
        title = " ".join(str(title).split()) if is_filled(title) else f"column_{position + 1}"
        if named.get(title, cells) != cells:
            raise DataError(f"{name}: two different columns are named '{title}'; rename one.")
        named[title] = cells
    return named


def _without_repeated_header(table: InputTable, titles: GridRow, rows: list[GridRow]) -> InputTable:
    """Drop later copies of the header, which concatenated files have."""
    if not titles or titles not in rows:
        return table
    keep = [row != titles for row in rows]
    repeats = table.places([index for index, kept in enumerate(keep) if not kept])
    return table.filter(keep).with_note(f"skipped the header's repeat at {repeats}")

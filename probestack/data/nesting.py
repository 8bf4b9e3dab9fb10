"""Give each question a row of its own where questions are nested in paragraphs or articles."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from probestack.data import names
from probestack.data.cells import name_key
from probestack.data.grid import Header
from probestack.data.table import InputTable
from probestack.errors import DataError, listed

MAX_LEVELS = 4
# Every key becomes a column, so rows keyed by their ids would take quadratic memory.
MAX_KEYS = 1_000
_SAMPLE_OBJECTS = 10


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def leads_to_rows(value: Any, header: Header, levels: int = MAX_LEVELS) -> bool:
    """Return whether a value lists objects that have the header, or that list such objects."""
    if not levels or not is_list_of_objects(value):
        return False
    # The first paragraph may have no questions.
    objects = [item for item in value[:_SAMPLE_OBJECTS] if isinstance(item, dict)]
    return bool(header.score(list(value[0]))) or any(
        leads_to_rows(inner, header, levels - 1) for item in objects for inner in item.values()
    )


def columns_of_objects(name: str, items: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Turn objects into columns. `name` is used in messages."""
    keys = dict.fromkeys(key for item in items for key in item)
    if len(keys) > MAX_KEYS:
        raise DataError(
            f"{name}: expected at most {MAX_KEYS:,} field names but found {listed(keys, most=3)}; "
            "write the rows as a list of objects with the same fields."
        )
    return {key: [item.get(key) for item in items] for key in keys}


def flattened(table: InputTable, header: Header) -> InputTable:
    """Unpack lists such as SQuAD's `paragraphs` and `qas`, until the questions are a column."""
    for _ in range(MAX_LEVELS):
        named = [name for name in table.columns if name_key(name) in header.needed]
        if not all(leads_to_rows(table.first_filled(name), header) for name in named):
            break
        lists = [name for name in table.columns if leads_to_rows(table.first_filled(name), header)]
        if len(lists) > 1:
            raise DataError(
                f"{table.name}: any of the lists {listed(lists)} could hold the questions; keep "
                "one of them."
            )
        if not lists:
            break
        table = unpacked(table, lists[0])
    return table


def with_outer_context(table: InputTable) -> InputTable:
    """Give every row the passage that stands beside the list of rows, unless it has its own."""
    context_names = names.flat([*names.RELEASE_1_NAMES["context"], *names.CONTEXTS])
    if not context_names.isdisjoint(map(name_key, table.columns)):
        return table
    outer = {
        name: [value] * len(table)
        for name, value in table.outer_fields.items()
        if name_key(name) in context_names and isinstance(value, str)
    }
    return replace(table, columns={**table.columns, **outer})


def unpacked(table: InputTable, column: str, ids: Collection[str] = ("id",)) -> InputTable:
    """Make a row of each object in a column's lists, which inherits the other columns."""
    parents: list[int] = []
    items: list[dict[str, Any]] = []
    for row, cell in enumerate(table.cells(column)):
        # An empty list leaves a row without a question, which is skipped with a note.
        children = cell or [{}]
        if not isinstance(children, list) or not all(isinstance(each, dict) for each in children):
            raise DataError(
                f"{table.place(row)}, column '{column}': expected a list of objects, as in the "
                "other rows; correct the row."
            )
        parents += [row] * len(children)
        items += children
    columns = columns_of_objects(table.name, items)
    for name in table.columns:
        if name != column:
            cells, own = table.cells(name), name
            # An id that several rows inherit cannot be theirs.
            while own in columns or name_key(own) in ids:
                own = f"parent_{own}"
            columns[own] = [cells[row] for row in parents]
    return replace(table, columns=columns, numbers=[table.numbers[row] for row in parents])

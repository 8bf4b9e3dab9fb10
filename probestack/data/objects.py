"""Read questions that are Python objects: a list, a column or a pandas frame."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from probestack.config.base import exists
from probestack.data.cells import plain, shown
from probestack.data.json_rows import table_of_objects
from probestack.data.table import InputTable
from probestack.errors import DataError

_MAX_DEPTH = 100


def list_table(name: str, items: Any) -> InputTable:
    """Convert a list or a column, each item of which is a question, a row or a conversation."""
    rows = [
        _as_row(f"{name}, item {number}", item) for number, item in enumerate(plain(items), start=1)
    ]
    if rows and all(_is_file(row.get("question")) for row in rows):
        raise DataError(f"{name} holds names of files, not questions; give one file or a folder.")
    return table_of_objects(name, rows, range(1, len(rows) + 1), "item")


def pandas_table(name: str, frame: Any) -> InputTable:
    """Convert a pandas frame. An index that has a name counts as a column."""
    levels = [each for each in frame.index.names if each is not None and each not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise DataError(f"{name}: two columns are named {shown(repeated[0])}; rename one.")
    # Widened to 64 bits, 3.14 would be written 3.140000104904175.
    narrow = frame.select_dtypes("float32").columns
    frame = frame.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))
    return list_table(name, frame.astype(object).where(frame.notna(), None).to_dict("records"))


def _is_file(text: Any) -> bool:
    return isinstance(text, str) and "." in text and exists(Path(text))


def _as_row(place: str, item: Any) -> dict[str, Any]:
    match _as_built_in(place, item):
        case str(question) if question.strip():
            return {"question": question}
        case dict(row):
            return row
        case [dict(), *_] as turns:
            return {"messages": turns}
    # An empty item is not skipped, since the rows would then not line up with the list.
    raise DataError(
        f"{place}: expected a question, a dictionary of columns or a list of messages, not "
        f"{shown(item)}; correct it, or leave it out."
    )


def _as_built_in(place: str, value: Any, depth: int = 0) -> Any:
    """Convert arrays, tuples and mappings to the lists and dictionaries that JSON would give."""
    if depth > _MAX_DEPTH:
        raise DataError(f"{place}: values are nested more than {_MAX_DEPTH} deep; flatten them.")
    value = plain(value)
    if isinstance(value, Mapping):
        return {str(key): _as_built_in(place, each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_built_in(place, each, depth + 1) for each in value]
    return value

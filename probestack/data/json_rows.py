"""Read JSON and JSON Lines. They are told apart by content, because files are often misnamed."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from probestack.data import names
from probestack.data.cells import TOO_DEEP, CellError, name_key, shown
from probestack.data.conversations import is_conversation
from probestack.data.grid import Header
from probestack.data.nesting import columns_of_objects, is_list_of_objects, leads_to_rows
from probestack.data.table import InputTable
from probestack.errors import DataError, listed

_SPACE = re.compile(r"[\s\ufeff]*")


def read_json(name: str, text: str, header: Header) -> InputTable:
    """Parse JSON or JSON Lines text into a table. `name` is used in messages."""
    values, lines = _parse_values(name, text)
    if len(values) != 1:
        return table_of_objects(name, values, lines, "line")
    document = values[0]
    items = _unwrap(name, document, header)
    table = table_of_objects(name, items, range(1, len(items) + 1), "item")
    is_wrapped = isinstance(document, dict) and any(value is items for value in document.values())
    return replace(table, outer_fields=document) if is_wrapped else table


def _parse_values(name: str, text: str) -> tuple[list[Any], list[int]]:
    """Return every top-level value, and the line on which each starts."""
    decoder = json.JSONDecoder(object_pairs_hook=_object_without_repeats)
    values, lines = [], []
    line, start, end = 1, 0, 0
    while (after_space := _skip_space(text, end)) < len(text):
        line += text.count("\n", start, after_space)
        start = after_space
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{name}, line {error.lineno}, character {error.colno}: not valid JSON "
                f"({error.msg}: {shown(text[error.pos : error.pos + 20])}); correct it there."
            ) from None
        except RecursionError:
            raise DataError(f"{name}, from line {line}: {TOO_DEEP}.") from None
        except ValueError as error:
            raise DataError(f"{name}, from line {line}: {error}.") from None
        values.append(value)
        lines.append(line)
    return values, lines


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object, refusing a repeated key, of which `json` would silently keep the last."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise CellError(f"the key '{key}' is given twice in {shown(fields)}; keep one")
    return fields


def _unwrap(name: str, document: Any, header: Header) -> list[Any]:
    """Return the rows of a file that holds a single JSON value.

    That value may be a list of rows, an object of rows keyed by their ids, an object around either
    of those, an object of columns, one row, or one conversation.
    """
    if is_conversation(document) and not header.score(list(document[0])):
        return [document]
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = [key for key, value in document.items() if is_list_of_objects(value)]
    with_header = [key for key in lists if header.score(list(document[key][0]))]
    keys = set(map(name_key, document))
    if with_header and _is_source_with_responses(keys, document[with_header[0]][0], header):
        return [document]
    if not with_header and (keys & header.needed or (not lists and header.score(list(document)))):
        return _rows_of_columns(name, document) if _are_columns(document) else [document]
    if not with_header and (keyed := _keyed_rows(document, header)):
        return keyed
    with_rows = with_header or [key for key in lists if leads_to_rows(document[key], header)]
    # A row has lists of its own, such as its turns or its choices.
    if len(keys & header.usual - {"split"}) > 1 and not with_rows:
        return [document]
    lists = with_rows or lists
    if len(lists) > 1:
        raise DataError(
            f"{name}: expected one list of rows but found {listed(lists)}; save each as a file "
            "of its own."
        )
    return document[lists[0]] if lists else [document]


def _is_source_with_responses(keys: set[str], inner: dict[str, Any], header: Header) -> bool:
    """Return whether an object with these keys is one row, in whose list `inner` is a response."""
    inner_keys, sources = set(map(name_key, inner)), names.flat(names.SOURCES)
    has_own = not inner_keys.isdisjoint(names.flat(names.QUESTIONS) | sources - {"text"})
    is_response = not inner_keys.isdisjoint(header.pair[0])
    return is_response and not has_own and not keys.isdisjoint(header.needed | sources)


def _keyed_rows(document: dict[str, Any], header: Header) -> list[dict[str, Any]]:
    """Return the rows of an object that is keyed by their ids, or that is around such an object."""
    candidates = [document, *(value for value in document.values() if isinstance(value, dict))]
    for rows in candidates:
        objects = list(rows.values())
        if all(isinstance(row, dict) for row in objects) and leads_to_rows(objects, header):
            has_ids = "id" in map(name_key, objects[0])
            return objects if has_ids else [{"id": key, **row} for key, row in rows.items()]
    return []


def _are_columns(document: dict[str, Any]) -> bool:
    values = document.values()
    return set(map(type, values)) in ({list}, {dict}) and not any(map(is_conversation, values))


def _rows_of_columns(name: str, columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Transpose columns into rows. A column is a list, or an object keyed by row as in pandas."""
    if len(set(map(len, columns.values()))) > 1:
        lengths = listed(f"{key} has {len(cells)}" for key, cells in columns.items())
        raise DataError(f"{name}: expected columns of one length, but {lengths}; even them out.")
    rows: dict[Any, dict[str, Any]] = {}
    for key, cells in columns.items():
        for index, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
            rows.setdefault(index, {})[key] = cell
    return list(rows.values())


def table_of_objects(name: str, items: list[Any], numbers: Sequence[int], unit: str) -> InputTable:
    """Make a row of each object, and of each bare list of turns."""
    items = [
        {"messages": item} if isinstance(item, list) and is_conversation(item) else item
        for item in items
    ]
    for item, number in zip(items, numbers, strict=True):
        if not isinstance(item, dict):
            raise DataError(
                f"{name}, {unit} {number}: expected an object with named fields, not "
                f'{shown(item)}; write each row as {{"name": value, ...}}.'
            )
    return InputTable(name, columns_of_objects(name, items), numbers, unit)

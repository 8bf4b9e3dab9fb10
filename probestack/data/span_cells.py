"""Read the spans in one cell, whether they are written as offsets or as quotes."""

import math
import re
from contextlib import suppress
from datetime import date, time, timedelta
from typing import Any

from probestack.data.cells import BOOLEANS, CellError, as_text, field_of, name_key, shown
from probestack.data.grid import is_written_list
from probestack.data.offsets import Offsets
from probestack.data.quotes import QuoteSearch
from probestack.data.references import QUOTED, parse_literal, parse_written

WrittenSpan = Offsets | str
"""One span as a file gives it, by its offsets or as a quote."""


def _offset_names(*words: str) -> tuple[str, ...]:
    forms = "{0} {0}char char{0} {0}offset offset{0} {0}index {0}idx {0}pos span{0} summary{0}"
    return tuple(name for word in words for name in forms.format(word).split())


_STARTS = (*_offset_names("start", "begin"), "from", "offset", "index")
_ENDS = (*_offset_names("end", "stop"), "to")
_PAIRS = ("span", "offsets", "offset", "range", "position", "indices")
_TEXTS = ("text", "quote", "span", "spantext", "summaryspan", "substring", "content", "value")
# Some files mark every claim, and say of each whether it holds.
_SUPPORTED = ("supported", "correct", "faithful", "grounded")
_BLANKS = ("", "none", "null", "nan", "n/a", "#n/a", "<na>", "-", "\u2013", "\u2014")
_RANGE = r"(\d{1,9}) *+[-:\u2013] *+(\d{1,9})"
_RANGES = re.compile(rf"(?:{_RANGE}[\s,;|]*+)++")
_SEPARATORS = "\n|;"
_BULLET = re.compile(r"^\s*+([-*\u2022]|\d{1,2}[.)])\s+")
_STRAIGHT_QUOTES = str.maketrans("\u201c\u201d", '""')
_NOT_PYTHON = re.compile(
    rf"""(?P<kept>{QUOTED}|["'].*+)"""  # A quotation that never closes ends the search.
    r"|(?P<gap>(?<=[\d\])}])(\s*+;\s*+|\s++)(?=[\d\[({]|array))"  # numpy writes no commas.
    r"|array(?=\()|np\.\w{1,9}(?=\()|,\s*+dtype=\w++",
    re.DOTALL,
)
_FORMS = """[{"start": 0, "end": 5}], [[0, 5]] or ["a quote"]"""


def is_blank(cell: Any) -> bool:
    """Return whether a cell is empty, or holds a word that programs write for an empty one."""
    if isinstance(cell, str):
        return cell.strip().lower() in _BLANKS
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def written_spans(cell: Any, response: str) -> list[WrittenSpan] | None:
    """Return a cell's spans, or None if it is blank. The response settles what bare text is."""
    if is_blank(cell):
        return None
    if isinstance(cell, list | dict):
        return _of_value(cell, response)
    text, search = _typed_text(cell), QuoteSearch(response)
    if text.startswith(("[", "{", "(")):
        try:
            return _of_value(_parsed(text), response)
        except CellError:
            if not search.find(text):
                raise _unreadable(text) from None
    if search.find(text):
        return [text]
    if _RANGES.fullmatch(text):
        return [Offsets(int(start), int(end)) for start, end in re.findall(_RANGE, text)]
    return list(_typed_quotes(text, response))


def _typed_text(cell: Any) -> str:
    """Return a cell's text, unless it is one that would be taken for a quote by mistake."""
    text = as_text(cell) or ""
    if isinstance(cell, date | time | timedelta):
        raise CellError(
            f"expected spans, not the date or time {text}, which a spreadsheet makes of a range "
            "such as 4-9; write it as [[4, 9]]"
        )
    if text.lower() in BOOLEANS:
        raise CellError(
            f"expected spans such as {_FORMS}, not the verdict {shown(cell)}; write [] for a clean "
            "answer, or pass --spans-column '' if the column holds verdicts"
        )
    return text


def _parsed(text: str) -> Any:
    """Parse JSON or Python, also as numpy prints it or with a word processor's quotation marks."""
    with suppress(CellError):
        return _as_literal(text)
    text = text if '"' in text else text.translate(_STRAIGHT_QUOTES)
    return _as_literal(_NOT_PYTHON.sub(lambda m: m["kept"] or "," * bool(m["gap"]), text))


def _as_literal(text: str) -> Any:
    return parse_written(text) if is_written_list(text) else parse_literal(text)


def _typed_quotes(text: str, response: str) -> list[str]:
    """Split text that is not one quote: into quotations, or at the first separator that it has."""
    if text.translate(_STRAIGHT_QUOTES).startswith('"'):
        with suppress(CellError):
            quotes = _parsed(f"[{text}]")
            if isinstance(quotes, list) and all(isinstance(each, str) for each in quotes):
                return quotes
    separator = next((each for each in _SEPARATORS if each in text), "\n")
    parts = text.split(separator)
    return [part if part.strip() in response else _BULLET.sub("", part) for part in parts]


def _of_value(value: Any, response: str) -> list[WrittenSpan]:
    match value:
        case dict():
            items = _objects_of(value)
        case [int() | float(), *_]:
            items = [value]
        case [[] | [dict(), *_] as only]:
            # Label Studio has a list of spans for each annotator.
            items = only
        case [*_]:
            items = value
        case _:
            raise _unreadable(value)
    return [_of_item(item, response) for item in items if not _is_supported(item)]


def _objects_of(fields: dict[Any, Any]) -> list[dict[Any, Any]]:
    """Return one object, or several if it has a list for each field, as `datasets` writes them."""
    columns = list(fields.values())
    is_pair = len(fields) == 1 and isinstance(field_of(fields, _PAIRS), list)
    if is_pair or not all(isinstance(column, list) for column in columns):
        return [fields]
    if len(set(map(len, columns))) > 1:
        raise _unreadable(fields)
    return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_supported(item: Any) -> bool:
    match item:
        case {"value": dict(fields)} | dict(fields):
            label = field_of(fields, ("label", "labels", "verdict"))
            label = label[0] if isinstance(label, list) and len(label) == 1 else label
            is_named = isinstance(label, str) and name_key(label) in _SUPPORTED
            return is_named or field_of(fields, _SUPPORTED) is True
    return False


def _of_item(item: Any, response: str) -> WrittenSpan:
    match item:
        case str():
            return item
        case {"value": dict(fields)} | dict(fields):
            return _of_object(fields)
        case [start, end]:
            return Offsets(_offset(start), _offset(end))
        case [start, end, str(third)]:
            # It is the span's text, or else the name of its kind.
            is_text = bool(third.strip()) and third in response
            return Offsets(_offset(start), _offset(end), third if is_text else None)
    raise _unreadable(item)


def _of_object(fields: dict[Any, Any]) -> WrittenSpan:
    texts = {name: value for name, value in fields.items() if isinstance(value, str)}
    pairs = {name: value for name, value in fields.items() if isinstance(value, list | tuple)}
    text, pair = field_of(texts, _TEXTS), field_of(pairs, _PAIRS)
    start, end = field_of(fields, _STARTS), field_of(fields, _ENDS)
    length = field_of(fields, ("length", "len"))
    if pair and len(pair) == 2:
        start, end = pair
    if start is None and end is None and text:
        return text
    if start is None or (end is None and length is None and not text):
        raise _unreadable(fields)
    if end is None:
        end = _offset(start) + (len(text) if length is None else _offset(length))
    return Offsets(_offset(start), _offset(end), text)


def _offset(value: Any) -> int:
    text = None if isinstance(value, bool | list | tuple | dict) else as_text(value)
    if not (found := re.fullmatch(r"(-?[0-9]{1,18})(\.0*)?", text or "")):
        raise CellError(f"expected a whole number as an offset, not {shown(value)}; correct it")
    return int(found[1])


def _unreadable(value: Any) -> CellError:
    return CellError(
        f"expected spans such as {_FORMS}, not {shown(value)}; correct the cell, or name another "
        "column with --spans-column"
    )

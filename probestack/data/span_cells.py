"""Read the spans in one cell, whether they are written as offsets or as quotes."""

import math
import re
from dataclasses import dataclass
from typing import Any

from probestack.data.cells import CellError, as_text, field_of, name_key, shown, tidied
from probestack.data.grid import is_written_list
from probestack.data.quotes import Marking, QuoteSearch, Span, mark
from probestack.data.references import parse_literal, parse_written


def _offset_names(*words: str) -> tuple[str, ...]:
    forms = "{0} {0}char char{0} {0}offset offset{0} {0}index {0}idx {0}pos span{0} summary{0}"
    return tuple(name for word in words for name in forms.format(word).split())


_STARTS = (*_offset_names("start", "begin"), "from", "offset", "index")
_ENDS = (*_offset_names("end", "stop"), "to")
_PAIRS = ("span", "offsets", "offset", "range", "position", "indices")
_TEXTS = ("text", "quote", "span", "spantext", "summaryspan", "substring", "content", "value")
# Some files mark every claim, and say of each whether it holds.
_SUPPORTED = ("supported", "correct", "faithful", "grounded")
_BLANKS = ("", "none", "null", "nan", "n/a", "-")
_RANGE = r"(\d{1,9}) *+[-:\u2013] *+(\d{1,9})"
_RANGES = re.compile(rf"(?:{_RANGE}[\s,;|]*+)++")
_SEPARATORS = "\n|;"
_FORMS = """[{"start": 0, "end": 5}], [[0, 5]] or ["a quote"]"""


@dataclass(frozen=True)
class WrittenSpan:
    """One span as a file gives it, with its offsets, its text or both."""

    offsets: Span | None = None
    text: str | None = None


def is_blank(cell: Any) -> bool:
    """Return whether a cell is empty, or holds a word that programs write for an empty one."""
    if isinstance(cell, str):
        return cell.strip().lower() in _BLANKS
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def read_marking(cell: Any, response: str) -> Marking:
    """Find a cell's spans in its response. Offsets that do not fit it raise `CellError`."""
    if is_blank(cell):
        return Marking(None)
    written = _written_spans(cell, response)
    quotes = [span.text or "" for span in written if not span.offsets]
    offsets = [_checked(span.offsets, span.text, response) for span in written if span.offsets]
    return mark(response, quotes, offsets)


def _written_spans(cell: Any, response: str) -> list[WrittenSpan]:
    """Parse a cell that is not blank. The response settles whether bare text is one quote."""
    if isinstance(cell, list | dict):
        return _of_value(cell, response)
    if isinstance(cell, bool):
        raise _unreadable(cell)
    text = as_text(cell) or ""
    if text.startswith(("[", "{", "(")):
        try:
            parse = parse_written if is_written_list(text) else parse_literal
            return _of_value(parse(text), response)
        except CellError:
            if not QuoteSearch(response).find(text):
                raise _unreadable(text) from None
    if QuoteSearch(response).find(text):
        return [WrittenSpan(text=text)]
    if _RANGES.fullmatch(text):
        return [WrittenSpan((int(start), int(end))) for start, end in re.findall(_RANGE, text)]
    separator = next((each for each in _SEPARATORS if each in text), "\n")
    return [WrittenSpan(text=quote) for quote in text.split(separator)]


def _of_value(value: Any, response: str) -> list[WrittenSpan]:
    if isinstance(value, dict):
        value = _objects_of(value)
    if not isinstance(value, list | tuple):
        raise _unreadable(value)
    items = [value] if value and isinstance(value[0], int | float) else value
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
    label = field_of(item, ("label", "verdict")) if isinstance(item, dict) else None
    return isinstance(label, str) and name_key(label) in _SUPPORTED


def _of_item(item: Any, response: str) -> WrittenSpan:
    match item:
        case str():
            return WrittenSpan(text=item)
        case {"value": dict(fields)} | dict(fields):
            return _of_object(fields)
        case [start, end]:
            return WrittenSpan((_offset(start), _offset(end)))
        case [start, end, str(third)]:
            # It is the span's text, or else the name of its kind.
            is_text = bool(third.strip()) and third in response
            return WrittenSpan((_offset(start), _offset(end)), third if is_text else None)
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
        return WrittenSpan(text=text)
    if start is None or (end is None and length is None and not text):
        raise _unreadable(fields)
    if end is None:
        end = _offset(start) + (len(text) if length is None else _offset(length))
    return WrittenSpan((_offset(start), _offset(end)), text)


def _offset(value: Any) -> int:
    text = None if isinstance(value, bool | list | tuple | dict) else as_text(value)
    if not (found := re.fullmatch(r"(-?[0-9]{1,18})(\.0*)?", text or "")):
        raise CellError(f"expected a whole number as an offset, not {shown(value)}; correct it")
    return int(found[1])


def _checked(offsets: Span, text: str | None, response: str) -> Span:
    start, end = offsets
    span = f"the span from {start} to {end}"
    if start >= end:
        problem = f"{span} holds no character"
    elif start < 0 or end > len(response):
        problem = (
            f"{span} is outside the response {shown(response, 30)}, which has "
            f"{len(response):,} characters"
        )
    elif text is not None and tidied(response[start:end]) != tidied(text):
        problem = f"{span} holds {shown(response[start:end])}, but its text is {shown(text)}"
    else:
        return offsets
    if text and (places := QuoteSearch(response).find(text)):
        nearest = min(places, key=lambda place: abs(place[0] - start))
        problem += f" (the text stands from {nearest[0]} to {nearest[1]})"
    line_ends = ", two for each of its \\r\\n line ends" * ("\r\n" in response)
    raise CellError(
        f"{problem}; count the code points of the response as it is written{line_ends}, from 0 "
        "and with the end excluded, or give only quotes"
    )


def _unreadable(value: Any) -> CellError:
    return CellError(
        f"expected spans such as {_FORMS}, not {shown(value)}; correct the cell, or name another "
        "column with --spans-column"
    )

"""Read the reference answers in a cell, however they are written."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from probestack.data.cells import MAX_DEPTH, TOO_DEEP, CellError, as_text, name_key, shown

# These fields hold the answers in TriviaQA, SQuAD and similar sets. The canonical one comes first.
_ANSWER_FIELDS = ("value", "text", "answer", "aliases", "normalizedaliases")

QUOTED = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_BARE = r"-?\d++(?:\.\d++)?+|[Tt]rue|[Ff]alse|None|null|nan"
_ITEM = re.compile(f"{QUOTED}|{_BARE}", re.DOTALL)
# numpy writes lists without commas, and Python would read ['a' 'b'] as ['ab'].
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})(?:\s*+,\s*+|\s++|(?=\])))*+\]", re.DOTALL)
_OPENS_LIKE_DATA = re.compile(r"""\[[\s\[{]*+['"]|\{\s*+(['"])\w++\1\s*+:""")
_WORDS = {"true": True, "false": False, "none": None, "null": None, "nan": None}
_TOO_DEEP_FOR_PYTHON = (
    "lists or objects in Python's notation are nested more than 200 deep; flatten them or remove "
    "the row"
)


def parse_references(cell: Any, separator: str | None = None) -> tuple[str, ...]:
    """Return the answers in a file's cell, whose text may spell out a list of them."""
    if isinstance(cell, str):
        text = as_text(cell) or ""
        if not separator and not text.startswith(("[", "{")):
            return (text,)
        cell = _parse_text(text, separator)
    return as_references(cell, _unpack_cell)


def as_references(value: Any, unpack: Callable[[Any], str | Iterable[Any]]) -> tuple[str, ...]:
    """Flatten a value, or any nesting of values, to the text of each answer in order.

    `unpack` returns the text of a single answer, or else the values that a container holds.
    """
    texts = []
    stack = [iter((value,))]
    while stack:
        for item in stack[-1]:
            unpacked = unpack(item)
            if not isinstance(unpacked, str):
                if len(stack) > MAX_DEPTH:
                    raise CellError(TOO_DEEP)
                stack.append(iter(unpacked))
                break
            texts.append(unpacked)
        else:
            stack.pop()
    return tuple(texts)


def _unpack_cell(value: Any) -> str | Iterable[Any]:
    """Unpack a value of a file. An empty answer is kept as "", so that an index still holds."""
    if isinstance(value, (list, tuple)):
        return value
    return _answer_fields(value) if isinstance(value, dict) else as_text(value) or ""


def _parse_text(text: str, separator: str | None) -> Any:
    if _LIST.fullmatch(text) or _OPENS_LIKE_DATA.match(text):
        return parse_written(text)
    return text.split(separator) if separator else text


def parse_written(text: str) -> Any:
    """Parse a list or an object as JSON, Python or numpy writes it."""
    if _LIST.fullmatch(text):
        return list(map(_parse_item, _ITEM.findall(text)))
    return parse_literal(text)


def _parse_item(item: str) -> Any:
    if item[0] not in "'\"":
        return _WORDS.get(item.lower(), item.removesuffix(".0"))
    return parse_literal(item) if "\\" in item else item[1:-1]


def parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal. JSON is tried first, since only it joins surrogate pairs."""
    for parse in (json.loads, ast.literal_eval):
        try:
            # Python warns about unknown escapes such as \d.
            with warnings.catch_warnings(action="ignore"):
                return parse(text)
        except RecursionError:
            raise CellError(TOO_DEEP) from None
        except (ValueError, SyntaxError, TypeError, MemoryError, OverflowError) as error:
            if "too many nested" in str(error):
                raise CellError(_TOO_DEEP_FOR_PYTHON) from None
    raise CellError(
        f"{shown(text)} opens like a list or an object but is neither valid JSON nor Python; "
        """write it as ["first", "second"]"""
    )


def _answer_fields(value: dict[Any, Any]) -> list[Any]:
    fields = {name_key(str(name)): item for name, item in value.items()}
    if fields and fields.keys().isdisjoint(_ANSWER_FIELDS):
        raise CellError(
            f"expected answers but found an object with the fields {', '.join(map(str, value))}; "
            "name the right one by its dotted path with --references-column"
        )
    return [fields[name] for name in _ANSWER_FIELDS if name in fields]

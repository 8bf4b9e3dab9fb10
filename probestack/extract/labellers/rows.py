"""Check the columns that a caller hands in, and turn them into answers."""

import math
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any

from probestack.errors import DataError
from probestack.extract.labellers.base import Answer


def answers_from_columns(
    questions: Iterable[object], responses: Iterable[object], references: Iterable[object]
) -> list[Answer]:
    columns = (
        _column("questions", questions),
        _column("responses", responses),
        _column("references", references),
    )
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise DataError(
            "questions, responses and references need one entry per row each, "
            f"but have {lengths[0]}, {lengths[1]} and {lengths[2]}."
        )
    return [
        Answer(
            _text(f"questions[{row}]", question),
            _text(f"responses[{row}]", response),
            _references(f"references[{row}]", accepted),
        )
        for row, (question, response, accepted) in enumerate(zip(*columns, strict=True))
    ]


def plain(value: Any) -> Any:
    """Turn a numpy, pandas, polars or Arrow value into Python's own, without importing them."""
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def _column(name: str, values: Iterable[object]) -> list[object]:
    values = plain(values)
    # A set has no order to line up with the other columns.
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise DataError(
            f"{name} must be a list with one entry per row, but is of type "
            f"{type(values).__name__}; put a single row in a list too."
        )
    return list(values)


def _text(where: str, value: object) -> str:
    if not isinstance(value, str):
        raise DataError(f"{where} must be a string, but is {value!r:.80}; convert or drop the row.")
    return value


def _references(where: str, value: object) -> tuple[str, ...]:
    value = plain(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ()
    if isinstance(value, bool):
        return ("yes", "true") if value else ("no", "false")
    if isinstance(value, float) and value.is_integer():
        # A column of years with one gap arrives as floats.
        return (str(int(value)),)
    if isinstance(value, str | Number):
        return (str(value),)
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(text for item in value for text in _references(where, item))
    raise DataError(
        f"{where} must be a string, a number, a boolean, None or a list of these, "
        f"but holds {value!r:.80}."
    )

"""Check the columns that a caller gives `label_answers`, and combine them into answers."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Number

from probestack.data.cells import CellError, plain, shown
from probestack.data.references import as_references
from probestack.errors import DataError
from probestack.labels.base import AnswerToLabel


def answers_from_columns(
    questions: Iterable[object],
    responses: Iterable[object],
    references: Iterable[object],
    choices: Iterable[object] | None,
) -> list[AnswerToLabel]:
    """Check the columns that a caller passes, and combine them row by row."""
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
    answers = [
        AnswerToLabel(
            _text(f"questions[{row}]", question),
            _text(f"responses[{row}]", response),
            _references(f"references[{row}]", accepted),
        )
        for row, (question, response, accepted) in enumerate(zip(*columns, strict=True))
    ]
    return answers if choices is None else _with_choices(answers, _column("choices", choices))


def _with_choices(answers: list[AnswerToLabel], choices: list[object]) -> list[AnswerToLabel]:
    if len(choices) != len(answers):
        raise DataError(
            f"choices needs one list per row, but has {len(choices)} entries for "
            f"{len(answers)} rows."
        )
    return [
        replace(answer, choices=_choices(f"choices[{row}]", own))
        for row, (answer, own) in enumerate(zip(answers, choices, strict=True))
    ]


def _choices(where: str, value: object) -> tuple[str, ...]:
    """Return one row's choices."""
    value = plain(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ()
    if not isinstance(value, list | tuple) or not all(
        isinstance(plain(choice), str | Number) for choice in value
    ):
        raise DataError(
            f"{where} must be a list of that row's choices, as strings or numbers, but is "
            f"{described(value)}."
        )
    return tuple(map(str, value))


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
        raise DataError(
            f"{where} must be a string, but is {described(value)}; convert or drop the row."
        )
    return value


def _references(where: str, value: object) -> tuple[str, ...]:
    try:
        return as_references(value, partial(_unpack_argument, where))
    except CellError as error:
        raise DataError(f"{where}: {error}.") from None


def _unpack_argument(where: str, value: object) -> str | Iterable[object]:
    """Unpack a caller's reference. Unlike a file's cell, its text is taken exactly as it is."""
    value = plain(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ()
    if isinstance(value, bool):
        return ("yes", "true") if value else ("no", "false")
    if isinstance(value, float) and value.is_integer():
        # A column of years with one gap arrives as floats.
        return str(int(value))
    if isinstance(value, str | Number):
        return str(value)
    if isinstance(value, list | tuple | set | frozenset):
        return value
    raise DataError(
        f"{where} must be a string, a number, a boolean, None or a list of these, "
        f"but holds {described(value)}."
    )


def described(value: object) -> str:
    """Quote a value briefly and on one line, even if it is a loaded model."""
    return " ".join(shown(value, most=80).split())

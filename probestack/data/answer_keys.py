"""Work out how a column names the right choices: by text, by letter or by position.

One form must fit the whole column, since a single cell such as 2 could be any of them.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from probestack.data.cells import BOOLEAN_WORDS, CellError, as_text, shown
from probestack.data.choices import LETTERS, PREFIX, Choices
from probestack.data.references import parse_references
from probestack.data.table import ColumnPath, InputTable, column_name
from probestack.errors import DataError, listed

RightChoices = tuple[int, ...]
Key = tuple[str, ...]
"""The answers in one cell."""

_NO_ANSWER = ("-1",)
_DECORATED_LETTER = re.compile(r"(?:(?:option|choice|answer)[ _:]*)?[(\[]?([a-z])[).:\]]*")
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:[,;]? ?[A-Z])+")


def _comparable(text: str) -> str:
    plain = " ".join(text.casefold().split()).removesuffix(".").removesuffix(".0")
    return BOOLEAN_WORDS.get(plain, plain)


def _by_text(choices: Choices, key: Key) -> RightChoices | None:
    """Match the choices' texts. Other answers beside a matching one are taken for its aliases."""
    bare = [text[prefix.end() :] for text in key if (prefix := PREFIX.match(text))]
    for normalise, answers in ((str, key), (_comparable, key), (_comparable, bare)):
        wanted = set(map(normalise, answers))
        texts = enumerate(choices.texts)
        if found := tuple(index for index, text in texts if text and normalise(text) in wanted):
            return found
    return None


def _by_letter(choices: Choices, key: Key) -> RightChoices | None:
    """Match the input's own labels, or else the letters from A."""
    labels = [label.casefold() for label in choices.labels]
    if "a" not in labels:
        labels = [*labels, *LETTERS.lower()[: len(choices.texts)]]
    if len(key) == 1 and _SEVERAL_LETTERS.fullmatch(key[0]) and key[0].casefold() not in labels:
        key = tuple(filter(str.isalpha, key[0]))
    found = []
    for answer in map(str.casefold, key):
        letter = _DECORATED_LETTER.fullmatch(answer)
        label = letter[1] if letter and answer not in labels else answer
        if label not in labels:
            return None
        found.append(labels.index(label) % len(choices.texts))
    return tuple(found)


def _by_position(choices: Choices, key: Key, start: int) -> RightChoices | None:
    numbers = [str(index + start) for index in range(len(choices.texts))]
    answers = [answer.removesuffix(".0") for answer in key]
    return tuple(map(numbers.index, answers)) if set(answers) <= set(numbers) else None


def _by_marks(choices: Choices, key: Key) -> RightChoices | None:
    if len(key) != len(choices.texts) or not set(key) <= {"0", "1"}:
        return None
    return tuple(index for index, mark in enumerate(key) if mark == "1")


@dataclass(frozen=True)
class _KeyForm:
    description: str
    find: Callable[[Choices, Key], RightChoices | None]
    overrules: tuple[str, ...] = ()
    """The forms that are not meant if this one fits too."""

    def positions(self, choices: Choices | None, key: Key) -> RightChoices | None:
        """Return the right choices' positions, or None if the key does not have this form."""
        if not choices or not key:
            return ()
        found = self.find(choices, key)
        if found is None:
            return () if key == _NO_ANSWER else None
        return found if all(choices.texts[index] for index in found) else None

    def read(self, rows: Sequence[tuple[Choices | None, Key]]) -> list[RightChoices]:
        """Return the positions in each row, up to the first row that does not have this form."""
        reading = []
        for row in rows:
            if (found := self.positions(*row)) is None:
                break
            reading.append(found)
        return reading


_FORMS = {
    "letter": _KeyForm("the letter", _by_letter, overrules=("from-0", "from-1")),
    "text": _KeyForm("the text", _by_text),
    "from-0": _KeyForm("the position (from 0)", partial(_by_position, start=0)),
    "from-1": _KeyForm("the position (from 1)", partial(_by_position, start=1)),
    "marks": _KeyForm("a 1 in the place", _by_marks, overrules=("from-0", "text")),
}


def parse_key(cell: Any, choices: Choices | None, separator: str | None = None) -> Key:
    """Return the answers in a cell. A choice such as "[0, 1]" is not taken for a list."""
    if choices and isinstance(cell, str) and (text := as_text(cell)) and text in choices.texts:
        return (text,)
    return tuple(filter(None, parse_references(cell, separator)))


def could_be_key(cell: Any, choices: Choices, *, may_be_text: bool) -> bool:
    """Return whether a cell names one of the choices, or is at least a lone letter."""
    forms = [form for name, form in _FORMS.items() if may_be_text or name != "text"]
    with suppress(CellError):
        key = parse_key(cell, choices)
        is_letter = len(key) == 1 and key[0].upper() in tuple(LETTERS)
        return is_letter or any(form.positions(choices, key) is not None for form in forms)
    return False


def right_positions(
    table: InputTable,
    path: ColumnPath,
    rows: Sequence[tuple[Choices | None, Key]],
    forms: Sequence[str],
) -> tuple[list[RightChoices], str]:
    """Return each row's right positions, and a description of the one form that fits all rows.

    `forms` are those to try. If it is empty, all are tried.
    """
    tried = {name: _FORMS[name] for name in forms or _FORMS}
    readings = {name: form.read(rows) for name, form in tried.items()}
    fitting = [name for name, reading in readings.items() if len(reading) == len(rows)]
    if not fitting:
        name = min(tried, key=lambda name: sum(tried[name].positions(*row) is None for row in rows))
        row = len(readings[name])
        choices, key = rows[row]
        raise DataError(
            f"{table.place(row)}, column '{column_name(path)}': expected "
            f"{tried[name].description} of one of the choices "
            f"{shown(list(choices.texts) if choices else [], most=100)}, not "
            f"{shown(', '.join(key))}; correct the cell, say what the column holds with "
            "--reference-format, or pass --choices-column '' to ask without choices."
        )
    overruled = {other for name in fitting for other in _FORMS[name].overrules}
    first, *others = [name for name in fitting if name not in overruled]
    if rivals := [name for name in others if readings[name] != readings[first]]:
        meanings = " or ".join(_FORMS[name].description for name in (first, *rivals))
        raise DataError(
            f"{table.name}: the column '{column_name(path)}' could hold {meanings} of the right "
            f"choice; set --reference-format to one of {listed([first, *rivals])}."
        )
    return readings[first], _FORMS[first].description

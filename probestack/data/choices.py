"""Read the choices of a multiple-choice question, however they are written."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from string import ascii_uppercase
from typing import Any

from probestack.data.cells import CellError, as_text, field_of, name_key, shown
from probestack.data.references import parse_written
from probestack.data.table import ColumnPath, InputTable

LETTERS = ascii_uppercase

_TEXT_FIELDS = ("text", "choices", "options", "value", "content", "choice", "option", "answer")
_MARK_FIELDS = ("correct", "iscorrect", "score", "scores", "label", "labels", "key", "letter")
_SEPARATORS = ("\n", "|", ";")
# A number needs a bracket or a space after it, or else 1.5 and 2.5 would lose their first digits.
PREFIX = re.compile(r"[(\[]?([A-Za-z]|\d\d?(?=\)|[.:]\s)) ?[).:\]]\s*")
_INNER_LETTER = re.compile(r"(?<![^\s,;])\(?([A-Za-z]) ?[).:]")


@dataclass(frozen=True)
class Choices:
    """One row's choices, in the input's order."""

    texts: tuple[str, ...]
    """Each choice's text. An empty one is kept as "", so that a letter or a position holds."""

    labels: tuple[str, ...] = ()
    """What the input calls each choice, such as its letter or its column, if it names them."""

    scores: tuple[float, ...] = ()
    """Each choice's score, if the input says here which ones are right."""

    def has_gap(self) -> bool:
        """Return whether an empty choice stands before one that is filled."""
        return not all(self.texts[: sum(map(bool, self.texts))])

    def best(self) -> tuple[int, ...]:
        """Return the positions with the highest score, unless no score is above 0."""
        top = max(self.scores, default=0)
        return tuple(index for index, score in enumerate(self.scores) if score == top > 0)


def read_choices(
    table: InputTable, path: ColumnPath, separator: str | None
) -> list[Choices | None]:
    """Return each row's choices without their letters, or None for a row that has none."""
    rows = table.convert(path, partial(parse_choices, path=path, separator=separator))
    stripped = [row and _without_prefixes(row) for row in rows]
    # In a lone row, "A. Lincoln" and "B. Franklin" are more likely to be names.
    is_lettered = sum(map(bool, stripped)) > sum(map(bool, rows)) / 2
    return [new or old for new, old in zip(stripped, rows, strict=True)] if is_lettered else rows


def parse_choices(cell: Any, path: ColumnPath, separator: str | None = None) -> Choices | None:
    """Read a list, an object, text that spells one out, or the cells of several columns."""
    if isinstance(cell, str):
        cell = _parse_text(text, separator) if (text := as_text(cell)) else None
    if cell == {} or (not isinstance(cell, list | dict) and as_text(cell) is None):
        return None
    if isinstance(path, tuple):
        choices = Choices(_texts(cell), labels=path)
    elif isinstance(cell, dict):
        choices = _from_object(cell, is_scored=name_key(path).endswith(("scores", "targets")))
    elif isinstance(cell, list):
        choices = _from_list(cell)
    else:
        raise _not_choices(cell)
    count = sum(map(bool, choices.texts))
    if count and not 2 <= count <= len(LETTERS):
        raise CellError(
            f"expected 2 to {len(LETTERS)} choices but found {count} in {shown(cell)}; correct the "
            "row, or pass --choices-column '' to ask without choices"
        )
    return choices if count else None


def shuffled(choices: Choices) -> Choices:
    """Order the choices by a hash of their texts, which is the same in every run."""
    salt = "\x1f".join(sorted(choices.texts))
    order = sorted(choices.texts, key=lambda text: blake2b(f"{salt}{text}".encode()).digest())
    return Choices(tuple(order))


def _not_choices(cell: Any) -> CellError:
    return CellError(
        f"""expected choices such as ["first", "second"], not {shown(cell)}; correct the cell, """
        "or name other columns with --choices-column"
    )


def _texts(cells: list[Any]) -> tuple[str, ...]:
    return tuple(as_text(cell) or "" for cell in cells)


def _parse_text(text: str, separator: str | None) -> Any:
    if text.startswith(("[", "{")) and not PREFIX.match(text):
        return parse_written(text)
    if lettered := _split_at_letters(text):
        return lettered
    separator = separator or next((each for each in _SEPARATORS if each in text), None)
    return text.split(separator) if separator else text


def _split_at_letters(text: str) -> dict[str, str] | None:
    """Split text such as "a) 38, b) 27" at the letters that follow each other from its start."""
    marks: list[re.Match[str]] = []
    for mark in _INNER_LETTER.finditer(text):
        same_style = not marks or mark[0].replace(mark[1], marks[0][1]) == marks[0][0]
        if same_style and LETTERS.find(mark[1].upper()) == len(marks):
            marks.append(mark)
    if len(marks) < 2 or marks[0].start():
        return None
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    return {
        mark[1]: text[mark.end() : end].rstrip(" \n,;|")
        for mark, end in zip(marks, ends, strict=True)
    }


def _from_list(items: list[Any]) -> Choices:
    if not items or not all(isinstance(item, dict) for item in items):
        return Choices(_texts(items))
    texts = [field_of(item, _TEXT_FIELDS) for item in items]
    if not any(text is not None for text in texts):
        raise _not_choices(items)
    return _marked(texts, [field_of(item, _MARK_FIELDS) for item in items])


def _from_object(fields: dict[Any, Any], *, is_scored: bool) -> Choices:
    """Read lists of texts and labels, texts keyed by their letters, or scores keyed by texts."""
    texts, marks = field_of(fields, _TEXT_FIELDS), field_of(fields, _MARK_FIELDS)
    if isinstance(texts, list):
        if marks is not None and (not isinstance(marks, list) or len(marks) != len(texts)):
            raise CellError(f"expected a label for each choice in {shown(fields)}; even them out")
        return _marked(texts, marks or [])
    # Parquet gives every row the keys of all rows, with nulls.
    fields = {str(key): value for key, value in fields.items() if value is not None}
    scores = _as_scores(list(fields.values()))
    has_letters = all(re.fullmatch(r"[A-Za-z]|\d\d?", key) for key in fields)
    if scores is not None and (is_scored or not has_letters):
        return Choices(_texts(list(fields)), scores=scores)
    if not has_letters:
        raise _not_choices(fields)
    labels = sorted(fields, key=lambda label: (len(label), label))
    return Choices(_texts([fields[label] for label in labels]), tuple(labels))


def _as_scores(values: list[Any]) -> tuple[float, ...] | None:
    """Return numbers, which may be written as text, or None if a value is anything else."""
    try:
        scores = tuple(map(float, values))
    except (TypeError, ValueError, OverflowError):
        return None
    return scores if all(map(math.isfinite, scores)) else None


def _marked(texts: list[Any], marks: list[Any]) -> Choices:
    """Pair texts with their marks, which are scores if each is 0 or 1, and otherwise labels."""
    if all(isinstance(mark, int | float) and mark in (0, 1) for mark in marks):
        return Choices(_texts(texts), scores=tuple(marks))
    labels = _texts(marks)
    return Choices(_texts(texts), labels if all(labels) else ())


def _without_prefixes(choices: Choices) -> Choices | None:
    """Remove "A)", "B)" and so on, or return None unless every choice has its own in turn."""
    texts = []
    for index, text in enumerate(choices.texts):
        prefix = PREFIX.match(text)
        in_turn = (LETTERS[index : index + 1], str(index + 1))
        if text and not (prefix and prefix[1].upper() in in_turn):
            return None
        texts.append(text[prefix.end() :] if prefix else "")
    return replace(choices, texts=tuple(texts)) if any(texts) else None

"""Read each row's references, with the choices or the worked solution that they come from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from probestack.config.data import ReadOptions
from probestack.data.answer_keys import parse_key, right_positions
from probestack.data.cells import BOOLEAN_WORDS, CellError, as_text, name_key, shown, tidied
from probestack.data.choices import LETTERS, read_choices, shuffled
from probestack.data.references import parse_references
from probestack.data.solutions import solution_answer
from probestack.data.table import InputTable, Roles, column_name, columns_of

AnswerTexts = tuple[str, ...]

# With fewer rows than this, the right choices may share a letter by chance.
_ROWS_TO_SHOW_BIAS = 10
_LATEX_COMMAND = re.compile(r"\\(?:d?frac|sqrt|pi|infty|boxed)\b")
_NUMBERS_IN_BRACKETS = re.compile(r"\[[-\d. ]+(?:,[-\d. ]+)+\]")


@dataclass(frozen=True)
class RightAnswers:
    """The references, choices and solutions of a table's rows, and remarks for the user."""

    references: list[AnswerTexts]
    choices: list[AnswerTexts | None]
    solutions: list[str | None]
    remarks: tuple[str, ...] = ()


def read_answers(
    table: InputTable, roles: Roles, options: ReadOptions, *, as_release_1: bool
) -> RightAnswers:
    """Read the references. Release 1 kept a worked solution whole, as `as_release_1` does."""
    if "choices" in roles:
        return _read_multiple_choice(table, roles, options)
    references = _read_references(table, roles, options.references_separator)
    if as_release_1:
        return RightAnswers(references, [None] * len(table), [None] * len(table))
    solutions = _solutions_beside(table)
    if "references" in roles and not options.references_separator:
        references = _with_intervals_whole(table.cells(roles["references"]), references, solutions)
    return _with_solutions(table, references, solutions)


def _distinct(texts: Any) -> AnswerTexts:
    return tuple(dict.fromkeys(filter(None, texts)))


def _read_references(table: InputTable, roles: Roles, separator: str | None) -> list[AnswerTexts]:
    if "references" not in roles:
        return [()] * len(table)
    cells = table.convert(roles["references"], partial(parse_references, separator=separator))
    if "reference_index" in roles:
        pending = iter(cells)
        cells = table.convert(roles["reference_index"], lambda index: _pick(next(pending), index))
    cells = list(map(_distinct, cells))
    # Only a whole column of these words is taken for booleans: "True" is also a song.
    if not table.typed and all(text.lower() in BOOLEAN_WORDS for texts in cells for text in texts):
        return [tuple(BOOLEAN_WORDS[text.lower()] for text in texts) for texts in cells]
    return cells


def _pick(answers: AnswerTexts, cell: Any) -> AnswerTexts:
    index = as_text(cell)
    if index is None:
        return ()
    if index not in map(str, range(len(answers))):
        raise CellError(
            f"expected a position from 0 to {len(answers) - 1} among the choices, not "
            f"{shown(cell)}; correct the cell"
        )
    return (answers[int(index)],)


def _with_intervals_whole(
    cells: Sequence[Any], references: list[AnswerTexts], solutions: list[str | None]
) -> list[AnswerTexts]:
    """In a table of maths problems, take "[-1, 1]" for an interval and not for two answers."""
    texts = [tidied(cell) if isinstance(cell, str) else "" for cell in cells]
    if not any(solutions) and not any(map(_LATEX_COMMAND.search, texts)):
        return references
    pairs = zip(texts, references, strict=True)
    return [(text,) if _NUMBERS_IN_BRACKETS.fullmatch(text) else read for text, read in pairs]


def _with_solutions(
    table: InputTable, references: list[AnswerTexts], solutions: list[str | None]
) -> RightAnswers:
    """Replace each worked solution by its final answer."""
    final_answers = list(references)
    whole = []
    for row, texts in enumerate(references):
        if len(texts) == 1 and (answer := solution_answer(texts[0])):
            final_answers[row], solutions[row] = (answer,), texts[0]
        elif texts:
            whole.append(row)
    remarks = []
    if final_answers != references:
        remarks.append("the references are the final answers of worked solutions")
        if whole:
            remarks.append(
                f"{len(whole):,} without #### or \\boxed{{}} are kept whole ({table.places(whole)})"
            )
    return RightAnswers(final_answers, [None] * len(table), solutions, tuple(remarks))


def _solutions_beside(table: InputTable) -> list[str | None]:
    """Return the worked solutions of a `solution` column, which may stand beside the answers."""
    column = next((name for name in table.columns if name_key(name) == "solution"), None)
    cells = table.cells(column) if column else [None] * len(table)
    texts = (tidied(cell) if isinstance(cell, str) else "" for cell in cells)
    return [text if text and solution_answer(text) else None for text in texts]


def _read_multiple_choice(table: InputTable, roles: Roles, options: ReadOptions) -> RightAnswers:
    separator = options.references_separator
    choices = read_choices(table, roles["choices"], separator)
    key_path = roles.get("reference_index") or roles.get("references")
    forms: AnswerTexts = ("from-0", "letter") if "reference_index" in roles else ()
    remarks = []
    if key_path in columns_of(roles["choices"]):
        choices, forms = [row and shuffled(row) for row in choices], ("text",)
        remarks.append("the choices are shuffled, since the right one has a column of its own")
    if key_path is None:
        keys: list[AnswerTexts] = [()] * len(table)
        positions = [row.best() if row else () for row in choices]
    else:
        pending = iter(choices)
        keys = table.convert(key_path, lambda cell: parse_key(cell, next(pending), separator))
        rows = list(zip(choices, keys, strict=True))
        forms = (options.reference_format,) if options.reference_format else forms
        positions, form = right_positions(table, key_path, rows, forms)
        remarks.append(f"'{column_name(key_path)}' holds {form} of the right choice")
    if without := [row for row, found in enumerate(choices) if not found]:
        remarks.append(f"{len(without):,} without choices ({table.places(without)})")
    if gaps := [row for row, found in enumerate(choices) if found and found.has_gap()]:
        remarks.append(
            f"an empty choice is left out, so the later ones change letters ({table.places(gaps)})"
        )
    references = [
        _distinct(row.texts[index] for index in right) if row else _distinct(key)
        for row, key, right in zip(choices, keys, positions, strict=True)
    ]
    texts = [tuple(filter(None, row.texts)) if row else None for row in choices]
    remarks += _bias_remarks(positions)
    return RightAnswers(references, texts, [None] * len(table), tuple(remarks))


def _bias_remarks(positions: list[tuple[int, ...]]) -> list[str]:
    firsts = [right[0] for right in positions if right]
    if len(firsts) < _ROWS_TO_SHOW_BIAS or len(set(firsts)) > 1 or firsts[0] >= len(LETTERS):
        return []
    return [
        f"the choice {LETTERS[firsts[0]]} is right in every row, so a model that favours that "
        "letter will seem to know the answers; shuffle the choices in the file"
    ]

"""Recognise the layouts that release 1 did not know: conversations, choices and nested fields."""

from contextlib import suppress
from itertools import islice
from typing import Any

from probestack.data import names
from probestack.data.answer_keys import could_be_key
from probestack.data.cells import CellError, name_key
from probestack.data.choices import Choices, parse_choices
from probestack.data.conversations import is_conversation
from probestack.data.grid import HEADER_SEARCH_ROWS, is_filled, is_lettered
from probestack.data.guessing import Guesser
from probestack.data.table import ColumnPath, InputTable, column_name, columns_of

_SAMPLE_ROWS = 50
_PASSAGE_WORDS = 5


def guess_layout(guesser: Guesser) -> None:
    """Find the questions or conversations, their choices, their references and their contexts."""
    guess_messages(guesser)
    _guess_headerless(guesser)
    _guess_question(guesser)
    if guesser.roles.keys() & {"question", "messages"}:
        guesser.guess("response", names.RELEASE_1_NAMES["response"])
        _guess_choices(guesser)
    _guess_references(guesser)
    _guess_context(guesser)


def sample_choices(guesser: Guesser, path: ColumnPath) -> dict[int, Choices]:
    """Return the choices of the first rows that have readable ones, by row."""
    filled = ((row, cell) for row, cell in enumerate(guesser.table.cells(path)) if _has_any(cell))
    sample = {}
    for row, cell in islice(filled, _SAMPLE_ROWS):
        with suppress(CellError):
            if choices := parse_choices(cell, path, guesser.options.references_separator):
                sample[row] = choices
    return sample


def _has_any(cell: Any) -> bool:
    return any(map(is_filled, cell)) if isinstance(cell, list) else is_filled(cell) and cell != "[]"


def guess_messages(guesser: Guesser) -> None:
    """Find a column of conversations, which may have been named as the questions."""

    def holds_turns(path: ColumnPath) -> bool:
        return is_conversation(guesser.table.first_filled(path))

    roles = guesser.roles
    if "question" not in roles:
        guesser.guess("messages", names.MESSAGES, fits=holds_turns)
    elif guesser.is_open("messages") and holds_turns(roles["question"]):
        roles["messages"] = roles.pop("question")


def _guess_headerless(guesser: Guesser) -> None:
    """Read a table with no header as a question, its choices and the right letter, as MMLU's."""
    table = guesser.table
    columns = [f"column_{number + 1}" for number in range(len(table.columns))]
    if not columns or list(table.columns) != columns:
        return
    rows = zip(*(table.cells(name)[:HEADER_SEARCH_ROWS] for name in columns), strict=True)
    layout: dict[str, ColumnPath] = {
        "question": columns[0],
        "choices": tuple(columns[1:-1]),
        "references": columns[-1],
    }
    if is_lettered(list(rows)) and all(layout.get(r) == p for r, p in guesser.roles.items()):
        guesser.roles.update({role: layout[role] for role in layout if guesser.is_open(role)})


def _guess_question(guesser: Guesser) -> None:
    table, roles = guesser.table, guesser.roles
    guesser.guess("question", names.RELEASE_1_NAMES["question"])
    if not roles.keys() & {"question", "messages"}:
        guesser.guess("response", names.STATEMENTS)
    if not roles.keys() & {"question", "messages"} and not _has_statements(guesser):
        guesser.guess("question", names.QUESTIONS)
        has_targets = not set(guesser.free().values()).isdisjoint(names.TARGETS)
        if has_targets or _find_choices(guesser):
            guesser.guess("question", names.WEAK_QUESTIONS)
        guesser.guess("question", names.QUESTIONS, parents=list(guesser.free()))
    if not roles.keys() & {"question", "response"}:
        # Its first cell is not a conversation, and reading it will say why.
        guesser.guess("messages", names.MESSAGES[:2])
    question = roles.get("question")
    if isinstance(question, str) and isinstance(table.first_filled(question), dict):
        inner = guesser.find("question", [*names.QUESTIONS, ["text"]], parents=[question])
        roles["question"] = inner or question


def _has_statements(guesser: Guesser) -> bool:
    """Return whether the responses stand alone. Named ones may answer a nested question."""
    return "response" in guesser.roles and not guesser.options.response_column


def _find_choices(guesser: Guesser) -> ColumnPath | None:
    return guesser.find(
        "choices",
        names.CHOICES,
        guesser.near_question(),
        fits=lambda path: bool(sample_choices(guesser, path)),
    ) or guesser.series(names.CHOICE_STEMS)


def _guess_choices(guesser: Guesser) -> None:
    roles = guesser.roles
    if guesser.is_open("choices"):
        named = roles.get("references")
        if "reference_index" in roles and isinstance(named, str):
            if name_key(named.rpartition(".")[2]) in names.PLAIN_CHOICES:
                roles["choices"] = named
        else:
            _try_choices(guesser, _find_choices(guesser), needs_key=False)
            _try_choices(guesser, guesser.series(names.ANSWER_STEMS), needs_key=True)
    elif "choices" in roles and (key := _find_key(guesser, roles["choices"])):
        roles.setdefault("reference_index" if "reference_index" in roles else "references", key)


def _try_choices(guesser: Guesser, path: ColumnPath | None, *, needs_key: bool) -> None:
    """Take columns for the choices, unless the answers plainly have nothing to do with them.

    With `needs_key`, they could also be several right answers. A letter or a position must then
    pick one, or else its text in a column with a name such as `correct`.
    """
    roles = guesser.roles
    if not path or "choices" in roles:
        return
    sample = sample_choices(guesser, path)
    roles["choices"] = path
    key = _find_key(guesser, path)
    if key is None:
        # In a table of `q`, `a` and `b`, the column `a` holds answers.
        fits = not needs_key and [name_key(name) for name in columns_of(path)] != ["a", "b"]
    elif isinstance(path, str) and guesser.is_open("references"):
        fits = True
    else:
        cells = guesser.table.cells(key)
        may_be_text = not needs_key or name_key(column_name(key)).startswith(("correct", "right"))
        keyed = [
            could_be_key(cells[row], choices, may_be_text=may_be_text)
            for row, choices in sample.items()
            if is_filled(cells[row])
        ]
        fits = sum(keyed) >= max(len(keyed) / 2, needs_key)
    if not (sample and fits):
        del roles["choices"]
    elif key and "reference_index" not in roles:
        roles["references"] = key


def _find_key(guesser: Guesser, choices: ColumnPath) -> ColumnPath | None:
    """Return the column that says which choice is right, unless the choices say so themselves."""
    roles, table = guesser.roles, guesser.table
    if "reference_index" in roles or not guesser.is_open("references"):
        return roles.get("reference_index") or roles.get("references")
    if any(row.scores for row in sample_choices(guesser, choices).values()):
        return None
    has_verdicts = "response" in roles or guesser.options.label_means
    return guesser.find(
        "references",
        [*names.ANSWER_KEYS, *([] if has_verdicts else names.VERDICTS_OR_KEYS)],
        guesser.near_question(),
        fits=lambda path: table.first_filled(path) is not None,
    )


def _guess_references(guesser: Guesser) -> None:
    roles = guesser.roles
    if "choices" in roles:
        return
    if guesser.is_open("references"):
        guesser.guess("references", names.REFERENCES, guesser.near_question())
        first = roles.get("references")
        # A second answer beside `answer` is `answer_2`.
        stems = [name_key(first)] if isinstance(first, str) else names.REFERENCE_STEMS
        if series := guesser.series(stems, start="2" if first else "0 1"):
            roles["references"] = (*columns_of(first or ()), *series)
    right, wrong = roles.get("references"), guesser.series(names.DISTRACTOR_STEMS)
    if wrong and isinstance(right, str) and guesser.is_open("choices"):
        roles["choices"] = (right, *wrong)


def _guess_context(guesser: Guesser) -> None:
    table, roles = guesser.table, guesser.roles
    guesser.guess("context", names.RELEASE_1_NAMES["context"])
    if roles.keys() & {"question", "messages"}:
        groups = [*names.RELEASE_1_NAMES["context"], *names.CONTEXTS]
        parents = guesser.near_question()
        guesser.guess("context", groups, parents, fits=lambda path: holds_text(table, path))
    context = roles.get("context")
    if isinstance(context, str) and isinstance(table.first_filled(context), dict):
        # Beside a whole prompt, such as RAGTruth's `input`, `passages` would be shown twice.
        has_question = context in guesser.near_question()
        inner = names.RELEASE_1_NAMES["context"] if has_question else names.INNER_CONTEXTS
        roles["context"] = guesser.find("context", inner, [context]) or context


def holds_text(table: InputTable, path: str) -> bool:
    """Return whether a column holds passages, and not their titles, numbers or addresses."""

    def is_passage(cell: Any) -> bool:
        parts = cell if isinstance(cell, list) else [cell]
        text = " ".join(parts) if all(isinstance(part, str) for part in parts) else ""
        # Some scripts have no spaces, and their sentences end in a mark of their own.
        return len(text.split()) >= _PASSAGE_WORDS or text.rstrip().endswith((".", "。"))

    sample = list(islice(filter(_has_any, table.cells(path)), _SAMPLE_ROWS))
    return sum(map(is_passage, sample)) > len(sample) / 4

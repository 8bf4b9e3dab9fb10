"""Read conversations, and divide each into its prompt, its question and its last answer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from probestack.config.data import ReadOptions
from probestack.data.cells import CellError, as_single_text, as_text, field_of, name_key, shown
from probestack.data.references import parse_literal
from probestack.data.table import InputTable, Roles, column_name

Turn = dict[str, str]
"""A turn's `role` (system, user or assistant) and its `content`."""

_ROLE_FIELDS = ("role", "from", "speaker")
_CONTENT_FIELDS = ("content", "value", "text", "parts")
_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
}
_WRITTEN_ROLE = re.compile(
    rf"""["'](?:{"|".join(_ROLE_FIELDS)})["']\s*:\s*["'](?:{"|".join(_SPEAKERS)})["']""",
    re.IGNORECASE,
)


def is_conversation(cell: Any) -> bool:
    """Return whether a cell is a list of turns, or text that spells one out."""
    if isinstance(cell, str):
        return bool(re.match(r"\s*\[\s*\{", cell) and _WRITTEN_ROLE.search(cell))
    first = cell[0] if isinstance(cell, list) and cell else None
    return isinstance(first, dict) and _role_of(first) is not None


def split_conversations(
    table: InputTable, roles: Roles, options: ReadOptions, *, may_hold_references: bool = True
) -> tuple[InputTable, Roles]:
    """Give the prompts, their last user turns and the answers to those a column and a role each."""
    name = column_name(roles["messages"])
    conversations = table.convert(name, parse_turns)
    if "question" in roles:
        conversations = _with_questions(
            conversations, table.convert(roles["question"], as_single_text)
        )
    pending = iter(conversations)
    prompts, answers = zip(*table.convert(name, lambda _: _divide(next(pending))), strict=True)
    question, answer = f"{name} (last user turn)", f"{name} (last assistant turn)"
    columns: dict[str, list[Any]] = {
        name: [prompt or None for prompt in prompts],
        question: [prompt[-1]["content"] if prompt else None for prompt in prompts],
    }
    roles = {**roles, "question": question}
    if role := _role_of_answers(table, roles, options, answers, may_hold_references):
        if role == "response":
            answers = tuple(map(_as_written, table.cells(name), answers))
        # As a list of one, an answer that looks like a list stays text.
        columns[answer], roles[role] = [[text] for text in answers], answer
    elif any(answers):
        table = table.with_note(f"the last assistant turns of '{name}' are not used")
    return replace(table, columns={**table.columns, **columns}), roles


def _as_written(cell: Any, answer: str | None) -> str | None:
    """Return a conversation's last answer with its own spaces, which offsets count."""
    if not answer:
        return answer
    turns = parse_literal(cell.strip()) if isinstance(cell, str) else cell
    content = field_of(turns[-1], _CONTENT_FIELDS)
    return content if isinstance(content, str) and as_text(content) == answer else answer


def _divide(turns: list[Turn]) -> tuple[list[Turn], str | None]:
    """Return the prompt and its answer. The prompt is empty if no user asks anything."""
    is_answered = bool(turns) and turns[-1]["role"] == "assistant"
    prompt, answer = (turns[:-1], turns[-1]["content"]) if is_answered else (turns, None)
    if all(turn["role"] != "user" for turn in prompt):
        return [], answer
    if prompt[-1]["role"] != "user":
        raise CellError(
            "expected the conversation to end with a user turn and at most one answer, not with "
            f"{', '.join(turn['role'] for turn in turns[-3:])}; correct or remove the row"
        )
    return prompt, answer


def _with_questions(
    conversations: list[list[Turn]], questions: list[str | None]
) -> list[list[Turn]]:
    """Add each question as the last turn, unless the conversations already hold the questions."""
    pairs = list(zip(conversations, questions, strict=True))
    held = [
        any(turn["role"] == "user" and question in turn["content"] for turn in turns)
        for turns, question in pairs
        if turns and question
    ]
    is_history = sum(held) <= len(held) / 2
    return [
        [*turns, {"role": "user", "content": question}]
        if question and (is_history or not turns)
        else turns
        for turns, question in pairs
    ]


def _role_of_answers(
    table: InputTable,
    roles: Roles,
    options: ReadOptions,
    answers: Sequence[str | None],
    may_hold_references: bool,
) -> str | None:
    """Decide whether the last assistant turns are references, given answers or neither."""
    may_be_given = options.response_column is None and "response" not in roles
    if may_be_given and roles.keys() & {"label", "spans"}:
        return "response"
    if not any(answers):
        return None
    if not may_hold_references:
        return "response" if may_be_given else None
    if "references" not in roles:
        return "references" if options.references_column is None else None
    cells = table.cells(roles["references"])
    repeats = sum(
        isinstance(cell, str) and cell.strip() == answer
        for cell, answer in zip(cells, answers, strict=True)
    )
    return "response" if may_be_given and repeats <= len(answers) / 2 else None


def parse_turns(cell: Any) -> list[Turn]:
    """Read a list of turns, or text that spells one out."""
    if isinstance(cell, str):
        text = as_text(cell)
        cell = parse_literal(text) if text and text.startswith("[") else text
    if not isinstance(cell, list | dict) and as_text(cell) is None:
        return []
    if not isinstance(cell, list) or not all(isinstance(turn, dict) for turn in cell):
        raise CellError(
            f"""expected turns such as [{{"role": "user", "content": "Why?"}}], not """
            f"{shown(cell)}; correct the cell, or name another column with --messages-column"
        )
    turns = map(_parse_turn, cell)
    return [turn for turn in turns if turn["content"] or turn["role"] != "system"]


def _role_of(fields: dict[Any, Any]) -> str | None:
    speaker = field_of(fields, _ROLE_FIELDS)
    return _SPEAKERS.get(speaker.strip().lower()) if isinstance(speaker, str) else None


def _parse_turn(fields: dict[Any, Any]) -> Turn:
    role = _role_of(fields)
    if role is None or fields.get("tool_calls"):
        raise CellError(
            f"expected a turn of text whose role is system, user or assistant, not "
            f"{shown(fields)}; correct or remove the row"
        )
    if all(name_key(str(name)) not in _CONTENT_FIELDS for name in fields):
        raise CellError(f"the turn {shown(fields)} has no 'content'; correct or remove the row")
    content = field_of(fields, _CONTENT_FIELDS)
    parts = content if isinstance(content, list) else [content]
    return {"role": role, "content": as_text("\n".join(filter(None, map(_part_text, parts)))) or ""}


def _part_text(part: Any) -> str | None:
    if not isinstance(part, dict):
        return as_text(part)
    if part.get("text") is None:
        raise CellError(
            f"only text can be read, not the part {shown(part)} of a turn; remove it or the row"
        )
    return as_text(part["text"])

"""Arrange the turns of a conversation, and letter the choices of a question."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from string import ascii_uppercase

Message = Mapping[str, str]
"""One turn as chat templates take it, with the keys `role` and `content`."""

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
LETTERS = ascii_uppercase


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_system(message: Message) -> bool:
    return message["role"] == SYSTEM


def with_preface(preface: str, message: Message) -> Message:
    """Put a paragraph at the start of a turn."""
    return turn(message["role"], "\n\n".join(filter(None, [preface, message["content"]])))


def joined_by_role(turns: Iterable[Message]) -> list[Message]:
    """Make one turn of each run of turns that have the same role."""
    return [
        turn(role, "\n\n".join(each["content"] for each in run))
        for role, run in groupby(turns, itemgetter("role"))
    ]


def without_system(turns: Iterable[Message]) -> list[Message]:
    """Give each system turn's text to the user, for a template that takes no system turns."""
    return joined_by_role(turn(USER, m["content"]) if is_system(m) else m for m in turns)


def lettered(choices: Sequence[str]) -> str:
    """Write each choice on a line of its own, as in `A. tin`."""
    return "\n".join(f"{LETTERS[index]}. {choice}" for index, choice in enumerate(choices))

"""Read the JSON of a request, and the texts in it that a detector makes a row of."""

import json
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from probestack.config.base import briefly, shortened
from probestack.data.cells import CellError, as_passage
from probestack.errors import listed
from probestack.models.turns import ASSISTANT, SYSTEM, USER, Message, turn
from probestack.serve.errors import ApiError, invalid

_MAX_DEPTH = 64
_ROLES = {"system": SYSTEM, "developer": SYSTEM, "user": USER, "assistant": ASSISTANT}
_TOOL_FIELDS = "tool_calls", "function_call", "audio"
_SCORE_FIELDS = {
    "question": ("question", "questions", "messages"),
    "response": ("response", "responses", "answer", "answers"),
    "context": ("context", "contexts"),
    "choices": ("choices",),
}
_SCORE_KEYS = [key for keys in _SCORE_FIELDS.values() for key in keys]
# Clients of chat completions send these by habit, and they decide nothing here.
_IDLE_KEYS = "model", "user"


@dataclass(frozen=True)
class RowTexts:
    """The texts of one answer that is to be made or rated."""

    question: str | list[Message]
    context: Any
    """A text or None. A detector of long answers also takes an object, or a list of them."""
    choices: list[str] | None
    response: str | None = None


def parse_json(body: bytes) -> Any:
    """Read JSON, refusing whatever could not be written as JSON in UTF-8 again."""
    try:
        value = json.loads(body)
        _require_shallow(value)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        reason = "it holds half of a \\u escape pair"
    except RecursionError:
        reason = f"it is nested more than {_MAX_DEPTH} levels deep"
    except ValueError as error:
        reason = shortened(str(error), 160)
    else:
        return value
    raise ApiError(400, "invalid_json", f"The request's body is not valid JSON: {reason}.")


def _require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(_MAX_DEPTH):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [
            item for each in nested for item in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return
    raise RecursionError


def given_fields(value: Any, param: str | None = None) -> dict[str, Any]:
    """Return the fields of a JSON object, leaving out those that are null."""
    if not isinstance(value, dict):
        place = f"`{param}`" if param else "the request's body"
        raise invalid(param, f"Expected {place} as a JSON object, not {briefly(value)}.")
    return {key: item for key, item in value.items() if item is not None}


def read_text(value: Any, param: str) -> str:
    if not isinstance(value, str):
        raise invalid(param, f"Expected `{param}` as text, not {briefly(value)}.")
    return value


def read_choices_and_context(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Read the fields of `RowTexts` that stand beside the question."""
    context, choices = fields.get("context"), fields.get("choices")
    if choices is not None and not _is_list_of(choices, str):
        raise invalid("choices", "Expected `choices` as a list of texts.")
    try:
        context = as_passage(context) if _is_list_of(context, str) else context
    except CellError as error:
        raise invalid("context", f"The `context` cannot be used: {error}.") from None
    return {"context": context, "choices": choices}


def read_messages(value: Any) -> list[Message]:
    """Read a conversation in OpenAI's form. It must end with a user turn that has text."""
    if not (isinstance(value, list) and value):
        raise invalid("messages", "Expected `messages` as a list of at least one message.")
    turns = [_read_turn(each, f"messages[{index}]") for index, each in enumerate(value)]
    if turns[-1]["role"] != USER or not turns[-1]["content"].strip():
        raise invalid(
            "messages",
            "The last message before the answer must be the user's, and must not be empty; to "
            "rate an answer, send it to /score, as the last message or as the `response`.",
        )
    return turns


def _read_turn(value: Any, param: str) -> Message:
    fields = given_fields(value, param)
    role, content = read_text(fields.get("role"), f"{param}.role"), fields.get("content")
    if role not in _ROLES or any(map(fields.get, _TOOL_FIELDS)):
        raise invalid(
            param, f"Expected `{param}` as a turn of text with one of the roles {listed(_ROLES)}."
        )
    parts = content if isinstance(content, list) else [content]
    return turn(_ROLES[role], "\n".join(_part_text(part, f"{param}.content") for part in parts))


def _part_text(part: Any, param: str) -> str:
    if isinstance(part, dict) and (kind := part.get("type", "text")) != "text":
        raise invalid(param, f"Only text can be read, not a part of the type {briefly(kind)}.")
    return read_text(part.get("text") if isinstance(part, dict) else part, param)


def read_score_request(body: Any, max_items: int) -> RowTexts | list[RowTexts]:
    """Read one answer to rate, or many: as a list of objects, or as an object of lists."""
    if isinstance(body, dict) and body.keys() - _IDLE_KEYS == {"items"}:
        body = body["items"]
    if isinstance(body, list):
        _require_few(len(body), max_items)
        return [_score_item(_score_fields(each, f"items[{n}]")) for n, each in enumerate(body)]
    fields = _score_fields(body, None)
    lists = {name: value for name, value in fields.items() if _is_one_each(name, value)}
    if _holds_passages(given_fields(body).keys(), lists.keys()):
        lists.pop("context", None)
    if not lists:
        return _score_item(fields)
    lengths = {name: len(value) for name, value in lists.items()}
    if len(set(lengths.values())) > 1:
        found = listed(f"{length:,} for the {name}" for name, length in lengths.items())
        raise invalid(None, f"Expected lists of one length, not {found}.")
    _require_few(max(lengths.values()), max_items)
    items = zip(*lists.values(), strict=True)
    return [_score_item(fields | dict(zip(lists, item, strict=True))) for item in items]


def _score_fields(value: Any, param: str | None) -> dict[str, Any]:
    """Return an object's fields under their singular names."""
    given, fields = given_fields(value, param), {}
    if unknown := [key for key in given if key not in (*_SCORE_KEYS, *_IDLE_KEYS)]:
        message = f"{briefly(unknown[0])} is not known here; use {listed(_SCORE_KEYS)}."
        raise ApiError(400, "unknown_parameter", message, shortened(unknown[0]))
    for name, keys in _SCORE_FIELDS.items():
        if len(found := [key for key in keys if key in given]) > 1:
            raise invalid(found[1], f"Give either `{found[0]}` or `{found[1]}`, not both.")
        if found:
            fields[name] = given[found[0]]
    return fields


def _is_one_each(name: str, value: Any) -> bool:
    """Tell a list with a value for each answer from one conversation, or one list of choices."""
    parts = {"question": dict, "choices": str}.get(name)
    return isinstance(value, list) and not (parts and _is_list_of(value, parts))


def _holds_passages(keys: Set[str], listed_fields: Set[str]) -> bool:
    """Say whether a list as the context is the passages of one, and not a context for each answer.

    It is for a lone answer, and where one question has a `context` and several `responses`.
    """
    if "question" in listed_fields:
        return False
    is_singular = "context" in keys and not keys.isdisjoint({"responses", "answers"})
    return is_singular or listed_fields <= {"context"}


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _score_item(fields: Mapping[str, Any]) -> RowTexts:
    asked, response = fields.get("question", ""), fields.get("response")
    if isinstance(asked, list) and asked and response is None:
        last = _read_turn(asked[-1], f"messages[{len(asked) - 1}]")
        if last["role"] == ASSISTANT:
            asked, response = asked[:-1], last["content"]
    question = read_messages(asked) if isinstance(asked, list) else read_text(asked, "question")
    beside = read_choices_and_context(fields)
    return RowTexts(question, response=read_text(response, "response"), **beside)


def _require_few(n_items: int, max_items: int) -> None:
    if n_items > max_items:
        raise ApiError(
            413,
            "request_too_large",
            f"The request has {n_items:,} answers, and the queue holds {max_items:,}; send fewer "
            "at once, or start the server with a higher --max-queue.",
        )

"""Read a request for a chat completion, refusing each parameter that cannot be honoured."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from probestack.config.base import briefly, shortened
from probestack.models.turns import Message
from probestack.serve.bodies import (
    RowTexts,
    given_fields,
    read_choices_and_context,
    read_messages,
    read_text,
)
from probestack.serve.errors import ApiError, invalid

_MAX_STOPS, _MAX_STOP_LENGTH = 16, 100
_LIMITS = "max_tokens", "max_completion_tokens"
_ROW_FIELDS = "messages", "context", "choices"
_READ = {*_ROW_FIELDS, *_LIMITS, "model", "stream", "stream_options", "stop"}

# No value of these can change a greedy answer without tools.
_WITHOUT_EFFECT = {
    *("user", "metadata", "safety_identifier", "prompt_cache_key", "seed", "parallel_tool_calls")
}
_FOR_ONE_TEXT: dict[str, list[Any]] = {
    "n": [1],
    "logprobs": [False],
    "top_logprobs": [0],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
}
"""The values that ask for one answer of plain text, which is what a detector rates."""
_FOR_GREEDY: dict[str, list[Any]] = {
    "temperature": [0],
    "top_p": [1],
    "top_k": [0, -1, 1],
    "min_p": [0],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "store": [False],
    "service_tier": ["auto", "default"],
}
"""The values that ask for nothing but greedy decoding. A generator may honour others."""


@dataclass(frozen=True)
class ChatRequest:
    """What a client asks of `/v1/chat/completions`."""

    messages: list[Message]
    texts: RowTexts
    stream: bool
    include_usage: bool
    max_tokens: int | None
    stop: tuple[str, ...]
    parameters: Mapping[str, Any]
    """The parameters to pass on to a generator, as they were given."""

    @classmethod
    def parse(cls, body: Any, has_generator: bool) -> "ChatRequest":
        fields = given_fields(body)
        _require_neutral(fields, _FOR_ONE_TEXT, "a detector rates one answer of plain text")
        if not has_generator:
            _require_neutral(fields, _FOR_GREEDY, "a detector's model decodes greedily")
            _require_known(fields, {*_READ, *_WITHOUT_EFFECT, *_FOR_ONE_TEXT, *_FOR_GREEDY})
        read_text(fields.get("model", ""), "model")
        options = given_fields(fields.get("stream_options", {}), "stream_options")
        _require_neutral(options, {"include_obfuscation": [False]}, "chunks are not padded")
        _require_known(options, {"include_usage", "include_obfuscation"})
        messages = read_messages(fields.get("messages"))
        question = messages if len(messages) > 1 else messages[0]["content"]
        return cls(
            messages,
            RowTexts(question, **read_choices_and_context(fields)),
            _switch(fields, "stream"),
            _switch(options, "include_usage"),
            _max_tokens(fields),
            _stop_strings(fields.get("stop", [])),
            {key: fields[key] for key in fields if key not in (*_ROW_FIELDS, *_FOR_ONE_TEXT)},
        )


def _require_neutral(fields: Mapping[str, Any], neutral: dict[str, list[Any]], why: str) -> None:
    for key in filter(neutral.__contains__, fields):
        value, usual = fields[key], neutral[key][0]
        # In Python, true equals 1.
        if value not in neutral[key] or isinstance(value, bool) != isinstance(usual, bool):
            raise ApiError(
                400,
                "unsupported_value",
                f"This value of `{key}` cannot be honoured, because {why}; leave it out, or "
                f"send {json.dumps(usual)}.",
                key,
            )


def _require_known(fields: Mapping[str, Any], known: set[str]) -> None:
    if unknown := [key for key in fields if key not in known]:
        message = f"The parameter {briefly(unknown[0])} cannot be honoured; leave it out."
        raise ApiError(400, "unsupported_parameter", message, shortened(unknown[0]))


def _switch(fields: Mapping[str, Any], key: str) -> bool:
    if not isinstance(value := fields.get(key, False), bool):
        raise invalid(key, f"Expected `{key}` as true or false, not {briefly(value)}.")
    return value


def _max_tokens(fields: Mapping[str, Any]) -> int | None:
    limits = {key: fields[key] for key in _LIMITS if key in fields}
    for key, value in limits.items():
        if type(value) is not int or not 0 < value < 2**31:
            raise invalid(key, f"Expected `{key}` as a count of tokens, not {briefly(value)}.")
    return min(limits.values(), default=None)


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = [read_text(each, "stop") for each in (value if isinstance(value, list) else [value])]
    if len(strings) > _MAX_STOPS or any(len(each) > _MAX_STOP_LENGTH for each in strings):
        raise invalid(
            "stop",
            f"Expected at most {_MAX_STOPS} stop strings, of up to {_MAX_STOP_LENGTH} characters.",
        )
    return tuple(filter(None, strings))

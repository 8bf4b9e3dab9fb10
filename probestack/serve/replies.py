"""Write an answer as OpenAI's chat completion, whole or as a stream of chunks."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from probestack.serve.errors import ApiError
from probestack.serve.service import Reply, ReplyStream

_Events = AsyncGenerator[dict[str, Any], None]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx would hold the chunks back.
]


@dataclass(frozen=True)
class ChatCompletion:
    """The reply to one request for a chat completion."""

    model: str
    answer: ReplyStream
    id: str = field(default_factory=lambda: f"chatcmpl-{token_hex(12)}")
    created: int = field(default_factory=lambda: int(time.time()))

    async def whole(self) -> Response:
        (reply,) = [item async for item in self.answer if isinstance(item, Reply)]
        message = {"role": "assistant", "content": reply.content, "refusal": None, **reply.asides}
        choice = _choice(reply, message=message)
        return JSONResponse(self._object("chat.completion", choices=[choice], usage=_usage(reply)))

    def streamed(self, include_usage: bool) -> Response:
        return _EventStream(self._chunks(include_usage))

    async def _chunks(self, include_usage: bool) -> _Events:
        kind, role = "chat.completion.chunk", {"role": "assistant", "content": ""}
        usage = {"usage": None} if include_usage else {}
        async with aclosing(self.answer):
            async for item in self.answer:
                if role:
                    yield self._object(kind, choices=[_choice(None, delta=role)], **usage)
                    role = {}
                reply = item if isinstance(item, Reply) else None
                delta = reply.asides if reply else {"content": item}
                yield self._object(kind, choices=[_choice(reply, delta=delta)], **usage)
                if reply and include_usage:
                    yield self._object(kind, choices=[], usage=_usage(reply))

    def _object(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
        } | fields


def _choice(reply: Reply | None, **text: Any) -> dict[str, Any]:
    choice = {"index": 0, **text, "logprobs": None, "finish_reason": reply and reply.finish_reason}
    return choice | ({"hallucination": reply.hallucination} if reply else {})


def _usage(reply: Reply) -> dict[str, int] | None:
    if reply.n_tokens is None:
        return None
    prompt, answer = reply.n_tokens
    return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}


class _EventStream(Response):
    """Server-sent events. The status waits for the first, so that a refusal gets its own."""

    def __init__(self, events: _Events) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: str, more: bool = True) -> None:
            body = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async with aclosing(self._events) as events:
            first = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await write(json.dumps(first))
            try:
                async for event in events:
                    await write(json.dumps(event))
            except Exception as error:
                await write(json.dumps(ApiError.of(error).body()))
        await write("[DONE]", more=False)

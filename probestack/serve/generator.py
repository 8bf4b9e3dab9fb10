"""Take each answer from another OpenAI-compatible server, and rate it."""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import openai

from probestack.api_client import ApiClient, ApiUse, encodable
from probestack.config.serve import ServeConfig
from probestack.data.cells import tidied
from probestack.models.turns import USER, Message, lettered, turn
from probestack.serve.chat import ChatRequest
from probestack.serve.errors import ApiError
from probestack.serve.jobs import AnswerJob
from probestack.serve.service import DetectorService, Reply, ReplyStream

_CHATTING = ApiUse("/chat/completions", role="generator", results="answers")
# With these statuses, a server says that the request is at fault. That is the client's to mend.
_REFUSAL_STATUSES = 400, 413, 422
_ASIDES = "refusal", "reasoning_content", "reasoning"


@dataclass
class _Received:
    """What has arrived of a generator's answer."""

    pieces: list[str] = field(default_factory=list)
    asides: dict[str, list[str]] = field(default_factory=dict)
    length: int = 0
    finish_reason: str | None = None
    n_tokens: tuple[int, int] | None = None

    def add(self, reply: Any) -> str:
        """Take in a whole completion or a chunk of one, and return its text."""
        usage: Any = reply.get("usage") or {}
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if all(type(count) is int for count in counts):
            self.n_tokens = counts
        choice = (reply["choices"] or [{}])[0]
        if reason := choice.get("finish_reason"):
            self.finish_reason = encodable(reason)
        message = choice.get("message") or choice.get("delta") or {}
        self.pieces.append(text := encodable(message.get("content") or ""))
        self.length += len(text)
        for key in _ASIDES:
            if (aside := message.get(key)) and isinstance(aside, str):
                self.asides.setdefault(key, []).append(encodable(aside))
                self.length += len(aside)
        return text


class RemoteGenerator:
    """The server behind this one. It gets the key in OPENAI_API_KEY, and never a client's."""

    def __init__(self, url: str, config: ServeConfig) -> None:
        self._api = ApiClient(url, config.generator_model or "", _CHATTING)
        self._client, self._config = self._api.connect_async(config.generator_timeout), config

    async def close(self) -> None:
        await self._client.close()

    async def model_names(self) -> list[str]:
        """Return the names of its models, or none if it does not list them."""
        with suppress(ApiError), self._as_gateway_errors():
            options = self._api.request_options()
            listing: Any = await self._client.get("/models", cast_to=object, options=options)
            return [encodable(model["id"]) for model in listing["data"]]
        return []

    async def answer(self, chat: ChatRequest, model: str, service: DetectorService) -> ReplyStream:
        # A prompt that cannot be rated is refused before the generator is paid for it.
        (job,) = await service.prepare([replace(chat.texts, response="")])
        messages = _shown(chat, job)
        body, received = {**chat.parameters, "model": model, "messages": messages}, _Received()
        with self._as_gateway_errors():
            async with aclosing(self._replies(body, chat.stream)) as replies:
                async for reply in replies:
                    if (text := received.add(reply)) and chat.stream:
                        yield text
                    if received.length > self._config.max_body_bytes:
                        raise _failure("gave an answer that is longer than --max-body-bytes")
        if received.finish_reason is None:
            raise _failure("did not finish its answer")
        content = "".join(received.pieces)
        rating = await service.rate_or_flag(replace(chat.texts, response=content))
        asides = {key: "".join(pieces) for key, pieces in received.asides.items()}
        yield Reply(content, received.finish_reason, rating, received.n_tokens, asides)

    async def _replies(self, body: dict[str, Any], stream: bool) -> AsyncGenerator[Any, None]:
        """Yield each chunk, or the whole completion. Servers stray from the client's types."""
        chunks = await self._client.post(
            _CHATTING.route,
            body=body,
            cast_to=object,
            options=self._api.request_options(),
            stream=True,
            stream_cls=openai.AsyncStream[object],
        )
        async with chunks:
            if stream and "json" not in chunks.response.headers.get("content-type", ""):
                async for chunk in chunks:
                    yield chunk
            else:
                yield json.loads(await chunks.response.aread())

    @contextmanager
    def _as_gateway_errors(self) -> Iterator[None]:
        try:
            yield
        except ApiError:
            raise
        except openai.APIStatusError as error:
            reason = self._api.describe(error)
            if error.status_code in _REFUSAL_STATUSES:
                raise ApiError(400, "generator_refused", f"The generator {reason}.") from None
            # A model that this server has fixed is not the client's to mend.
            if error.status_code == 404 and not self._config.generator_model:
                message = f"The generator {reason}; check `model`, and the URL in --generator."
                raise ApiError(404, "model_not_found", message, "model") from None
            if error.status_code == 429:
                raise _busy(reason, error.response.headers.get("retry-after", "")) from None
            raise _failure(reason) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _failure("did not answer with a chat completion") from None
        except Exception as error:  # Within a stream, the HTTP library's own errors get through.
            cause = type(error.__cause__ or error).__name__
            if "Timeout" in cause + type(error).__name__:
                message = f"The generator was silent for too long ({cause})."
                raise ApiError(504, "generator_timeout", message) from None
            raise _failure(f"cannot be reached, or broke off its answer ({cause})") from None


def _failure(what: str) -> ApiError:
    return ApiError(502, "generator_error", f"The generator {what}.")


def _busy(reason: str, seconds: str) -> ApiError:
    """Pass on the generator's limit on the rate, so that clients wait as long as it asks."""
    headers = {"Retry-After": seconds} if seconds.isascii() and seconds.isdigit() else None
    return ApiError(429, "generator_busy", f"The generator {reason}.", headers=headers)


def _shown(chat: ChatRequest, job: AnswerJob) -> list[Message]:
    """Write the context and the choices into the last turn, since no other server knows them."""
    *earlier, last = chat.messages
    context = None if _already_hold(chat.messages, job.context or "") else job.context
    parts = [context and f"Context: {context}", last["content"], lettered(job.choices)]
    return [*earlier, turn(USER, "\n".join(filter(None, parts)))]


def _already_hold(messages: list[Message], context: str) -> bool:
    """Say whether each passage of the context is in the messages, however it is spaced there."""
    written = "".join(word for each in messages for word in tidied(each["content"]).split())
    return all("".join(passage.split()) in written for passage in context.split("\n\n"))

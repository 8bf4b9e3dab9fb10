"""Send requests to an OpenAI-compatible API, with retries. Nothing goes anywhere but to its URL."""

import json
import os
import ssl
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from probestack.config.base import is_http_url
from probestack.errors import ConfigError, ModelError
from probestack.progress import note

if TYPE_CHECKING:
    import openai

T = TypeVar("T")
R = TypeVar("R")

_CONNECT_SECONDS, _READ_SECONDS = 10, 300
_RETRIES = 4
_BACKOFF_SECONDS = 0.5
_MAX_DOUBLINGS = 7
_RATE_LIMIT_SECONDS = 30 * 60

# One prompt can cause these statuses: it is too long, or a content filter has stopped it.
_REFUSAL_STATUSES = (400, 403, 413, 422)
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Refusal:
    """The server's rejection of one prompt."""

    reason: str
    """A clause for messages, as in "answered 400 (the prompt is too long)"."""


RequestBody = Mapping[str, Any]
SendRequest = Callable[[RequestBody, RequestBody], Any]
"""Sends its first argument, and returns a `Refusal`, the reply's JSON, or None if it is not JSON.

The second is a request that any working server accepts. It tells a prompt that keeps failing,
which counts as refused, from a server that is down, which raises `ModelError`.
"""


@dataclass(frozen=True)
class ApiUse:
    """What a server is used for, which decides where requests go and what messages call it."""

    route: str
    role: str
    """What the model is called in messages, such as "judge"."""
    results: str
    """What it gives, such as "verdicts"."""


class ApiClient:
    """A model behind an OpenAI-compatible API. The key is read from OPENAI_API_KEY."""

    def __init__(self, url: str, model: str, use: ApiUse) -> None:
        if not is_http_url(url):
            raise ConfigError(
                f"The {use.role}'s endpoint must be a URL such as http://localhost:8000/v1."
            )
        self._url = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._address = urlsplit(url)
        self._model = model
        self._use = use
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        self._notes: set[str] = set()

    @property
    def identity(self) -> dict[str, str]:
        # The port is left out, so that labelling resumes if the server restarts on another.
        return {"model": self._model, "host": self._address.hostname or ""}

    def ask_all(
        self,
        ask: Callable[[SendRequest, T], R],
        items: Iterable[T],
        at_once: int = 1,
        read_seconds: float = _READ_SECONDS,
    ) -> list[R]:
        """Call `ask` on each item, several at once, with a function that sends requests."""
        stopped = Event()
        with self._connect(read_seconds) as client, ThreadPoolExecutor(at_once) as pool:
            try:
                return list(pool.map(partial(ask, partial(self._send, client, stopped)), items))
            finally:
                # After an error or Ctrl-C, no thread may go on waiting for a rate limit to end.
                stopped.set()

    def _connect(self, read_seconds: float) -> "openai.OpenAI":
        import openai

        return self._client(openai.OpenAI, openai.DefaultHttpxClient, read_seconds)

    def connect_async(self, read_seconds: float) -> "openai.AsyncOpenAI":
        """Open a client that does not retry. Each request needs the `request_options`."""
        import openai

        return self._client(openai.AsyncOpenAI, openai.DefaultAsyncHttpxClient, read_seconds)

    def _client(
        self, kind: Callable[..., T], http_kind: Callable[..., Any], read_seconds: float
    ) -> T:
        import openai

        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError("OPENAI_API_KEY holds a character that no key has; set it again.")
        is_local = self._address.scheme == "http" and self._address.hostname in _LOOPBACK_HOSTS
        try:
            http_client = http_kind(
                follow_redirects=False,
                # A proxy from the environment could not reach this machine's loopback address.
                trust_env=not is_local,
                verify=_trusted_certificates(),
            )
            return kind(
                base_url=self._url,
                # The client demands a key. Without one, `request_options` omits the header.
                api_key=self._key or "none",
                http_client=http_client,
                timeout=openai.Timeout(read_seconds, connect=_CONNECT_SECONDS),
                # The client's retries treat rate limits, spent quotas and dead servers alike.
                max_retries=0,
            )
        except Exception as error:  # A bad URL, proxy or certificate file each has its own class.
            raise self.failure(f"cannot be reached ({type(error).__name__})") from None

    def _send(
        self, client: "openai.OpenAI", stopped: Event, body: RequestBody, test_body: RequestBody
    ) -> Any:
        """Send one request, waiting out rate limits and retrying other transient errors."""
        import openai

        deadline = time.monotonic() + _RATE_LIMIT_SECONDS
        attempts, failures = count(), count(1)
        while True:
            backoff = _BACKOFF_SECONDS * 2 ** min(next(attempts), _MAX_DOUBLINGS)
            try:
                return self._post(client, body)
            except openai.APIConnectionError as error:
                reason = f"cannot be reached ({type(error.__cause__ or error).__name__})"
                may_be_this_prompt = isinstance(error, openai.APITimeoutError)
                delay, may_retry = backoff, next(failures) <= _RETRIES
            except openai.APIStatusError as error:
                reason, status = self.describe(error), error.status_code
                if status in _REFUSAL_STATUSES:
                    return Refusal(reason)
                delay = max(_BACKOFF_SECONDS, _retry_after(error.response.headers, backoff))
                may_be_this_prompt = status == 408 or status >= 500
                if status == 429 and "insufficient_quota" not in (error.code, error.type):
                    self.note_once("rate", "limits the rate of requests, so the work waits")
                    may_retry = True
                else:
                    may_retry = may_be_this_prompt and next(failures) <= _RETRIES
            if not may_retry or time.monotonic() + delay > deadline:
                # One prompt can crash a server or outlast the time limit on every try.
                if may_be_this_prompt and body != test_body:
                    self._send(client, stopped, test_body, test_body)
                    return Refusal(reason)
                raise self.failure(reason)
            if stopped.wait(delay):
                raise CancelledError

    def request_options(self) -> "openai.RequestOptions":
        import openai

        return {"headers": {} if self._key else {"Authorization": openai.omit}}

    def _post(self, client: "openai.OpenAI", body: RequestBody) -> Any:
        # The raw body is read, because compatible servers stray from the client's types.
        content = client.post(
            self._use.route,
            body={"model": self._model, **body},
            cast_to=bytes,
            options=self.request_options(),
        )
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            return None

    def describe(self, error: "openai.APIStatusError") -> str:
        """Say what the server answered, in a clause that never holds the key."""
        if error.status_code in (401, 403):
            # A refusal of a key may quote part of the key.
            return f"answered {error.status_code} (check OPENAI_API_KEY)"
        text = error.response.text.replace(self._key, "***") if self._key else error.response.text
        return f"answered {error.status_code} ({' '.join(text.split())[:300]})"

    def failure(self, what: str) -> ModelError:
        """Make the error that says what the server did, as in "answered 404"."""
        return ModelError(
            f"The {self._use.role} '{self._model}' at {self._address.netloc} {what}; "
            f"any {self._use.results} so far are kept, so fix that and run the same command again."
        )

    def note_once(self, topic: str, what: str) -> None:
        if topic not in self._notes:
            self._notes.add(topic)
            note(f"The {self._use.role} '{self._model}' {what}.")


def _trusted_certificates() -> ssl.SSLContext | bool:
    """Trust the file or folder that `requests` would, and otherwise the client's own default."""
    if not (bundle := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")):
        return True
    if Path(bundle).is_dir():
        return ssl.create_default_context(capath=bundle)
    return ssl.create_default_context(cafile=bundle)


def _retry_after(headers: Any, default: float) -> float:
    """Return the seconds that the server asks to wait. It may give a number or a date."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return default


def encodable(text: str) -> str:
    """Replace any lone surrogate, which can be neither sent nor stored."""
    return text.encode(errors="replace").decode()

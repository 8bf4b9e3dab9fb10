"""Query a judge behind an OpenAI-compatible API. Nothing is sent anywhere but to its URL."""

import json
import os
import ssl
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from probestack.errors import ConfigError, ModelError
from probestack.progress import note

if TYPE_CHECKING:
    import openai

_REQUESTS_AT_ONCE = 8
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


class Endpoint:
    """A model behind an OpenAI-compatible API, which is called with a list of prompts."""

    def __init__(self, url: str, model: str, test_prompt: str) -> None:
        """`test_prompt` must be short and harmless, so that any working server accepts it."""
        if not _is_http_url(url):
            raise ConfigError(
                "The labeller's endpoint must be a URL such as http://localhost:8000/v1."
            )
        self._url = url.rstrip("/").removesuffix("/chat/completions")
        self._address = urlsplit(url)
        self._model = model
        self._test_prompt = test_prompt
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        self._accepts_temperature = True
        self._notes: set[str] = set()

    @property
    def identity(self) -> dict[str, str]:
        # The port is left out, so that labelling resumes if the server restarts on another.
        return {"model": self._model, "host": self._address.hostname or ""}

    def check(self) -> None:
        """Send the test prompt, and raise `ModelError` unless the server replies to it."""
        [reply] = self._ask_all([self._test_prompt])
        if isinstance(reply, Refusal):
            raise self._failure(reply.reason)

    def __call__(self, prompts: list[str]) -> list[str | Refusal]:
        replies = self._ask_all(prompts)
        if refusals := [reply for reply in replies if isinstance(reply, Refusal)]:
            # A wrong model name or an unpaid account can give the same statuses as a bad prompt.
            self.check()
            self._note_once("refusal", f"refused a row: it {refusals[0].reason}")
        return replies

    def _ask_all(self, prompts: list[str]) -> list[str | Refusal]:
        stopped = Event()
        with self._connect() as client, ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            try:
                return list(pool.map(partial(self._ask, client, stopped), prompts))
            finally:
                # After an error or Ctrl-C, no thread may go on waiting for a rate limit to end.
                stopped.set()

    def _connect(self) -> "openai.OpenAI":
        import openai

        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError("OPENAI_API_KEY holds a character that no key has; set it again.")
        is_local = self._address.scheme == "http" and self._address.hostname in _LOOPBACK_HOSTS
        try:
            http_client = openai.DefaultHttpxClient(
                follow_redirects=False,
                # A proxy from the environment could not reach this machine's loopback address.
                trust_env=not is_local,
                verify=_trusted_certificates(),
            )
            return openai.OpenAI(
                base_url=self._url,
                # The client demands a key. Without one, `_post` leaves the header out.
                api_key=self._key or "none",
                http_client=http_client,
                timeout=openai.Timeout(_READ_SECONDS, connect=_CONNECT_SECONDS),
                # The client's retries treat rate limits, spent quotas and dead servers alike.
                max_retries=0,
            )
        except Exception as error:  # A bad URL, proxy or certificate file each has its own class.
            raise self._failure(f"cannot be reached ({type(error).__name__})") from None

    def _ask(self, client: "openai.OpenAI", stopped: Event, prompt: str) -> str | Refusal:
        """Ask at temperature 0, or with the server's default if the model refuses that."""
        if not self._accepts_temperature:
            return self._send(client, stopped, prompt)
        reply = self._send(client, stopped, prompt, temperature=0)
        if isinstance(reply, Refusal) and "temperature" in reply.reason.lower():
            reply = self._send(client, stopped, prompt)
            if not isinstance(reply, Refusal):
                self._accepts_temperature = False
                self._note_once("temperature", "refuses temperature 0, so its default is used")
        return reply

    def _send(
        self, client: "openai.OpenAI", stopped: Event, prompt: str, **options: Any
    ) -> str | Refusal:
        """Send one prompt, waiting out rate limits and retrying other transient errors."""
        import openai

        deadline = time.monotonic() + _RATE_LIMIT_SECONDS
        attempts, failures = count(), count(1)
        while True:
            backoff = _BACKOFF_SECONDS * 2 ** min(next(attempts), _MAX_DOUBLINGS)
            try:
                return self._post(client, prompt, options)
            except openai.APIConnectionError as error:
                reason = f"cannot be reached ({type(error.__cause__ or error).__name__})"
                may_be_this_prompt = isinstance(error, openai.APITimeoutError)
                delay, may_retry = backoff, next(failures) <= _RETRIES
            except openai.APIStatusError as error:
                reason, status = self._describe(error), error.status_code
                if status in _REFUSAL_STATUSES:
                    return Refusal(reason)
                delay = max(_BACKOFF_SECONDS, _retry_after(error.response.headers, backoff))
                may_be_this_prompt = status == 408 or status >= 500
                if status == 429 and "insufficient_quota" not in (error.code, error.type):
                    self._note_once("rate", "limits the rate of requests, so labelling waits")
                    may_retry = True
                else:
                    may_retry = may_be_this_prompt and next(failures) <= _RETRIES
            if not may_retry or time.monotonic() + delay > deadline:
                # One prompt can crash a server or outlast the time limit on every try.
                if may_be_this_prompt and prompt != self._test_prompt:
                    self._send(client, stopped, self._test_prompt, **options)
                    return Refusal(reason)
                raise self._failure(reason)
            if stopped.wait(delay):
                raise CancelledError

    def _post(self, client: "openai.OpenAI", prompt: str, options: dict[str, Any]) -> str:
        import openai

        # The raw body is read, because compatible servers stray from the client's types.
        response = client.chat.completions.with_raw_response.create(
            model=self._model,
            messages=[{"role": "user", "content": _encodable(prompt)}],
            extra_headers={} if self._key else {"Authorization": openai.omit},
            **options,
        )
        try:
            message = json.loads(response.content)["choices"][0]["message"]
            return _encodable(_text_of(message.get("content")))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._failure("did not answer with a chat completion") from None

    def _describe(self, error: "openai.APIStatusError") -> str:
        if error.status_code in (401, 403):
            # A refusal of a key may quote part of the key.
            return f"answered {error.status_code} (check OPENAI_API_KEY)"
        text = error.response.text.replace(self._key, "***") if self._key else error.response.text
        return f"answered {error.status_code} ({' '.join(text.split())[:300]})"

    def _failure(self, what: str) -> ModelError:
        return ModelError(
            f"The judge '{self._model}' at {self._address.netloc} {what}; verdicts so far are "
            "kept, so fix that and run the same command again."
        )

    def _note_once(self, topic: str, what: str) -> None:
        if topic not in self._notes:
            self._notes.add(topic)
            note(f"The judge '{self._model}' {what}.")


def _trusted_certificates() -> ssl.SSLContext | bool:
    """Trust the file or folder that `requests` would, and otherwise the client's own default."""
    if not (bundle := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")):
        return True
    if Path(bundle).is_dir():
        return ssl.create_default_context(capath=bundle)
    return ssl.create_default_context(cafile=bundle)


def _is_http_url(url: str) -> bool:
    try:
        address = urlsplit(url)
        return (
            url.startswith(("http://", "https://")) and bool(address.hostname) and address.port != 0
        )
    except ValueError:
        return False


def _retry_after(headers: Any, default: float) -> float:
    """Return the seconds that the server asks to wait. It may give a number or a date."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return default


def _text_of(content: Any) -> str:
    """Return the text of a message. Of a list of parts, those with reasoning are left out."""
    if isinstance(content, list):
        return "".join(map(_text_of, content))
    if isinstance(content, dict):
        is_text = content.get("type", "text") in ("text", "output_text")
        return _text_of(content.get("text")) if is_text else ""
    return "" if content is None else str(content)


def _encodable(text: str) -> str:
    """Replace any lone surrogate, which can be neither sent nor stored."""
    return text.encode(errors="replace").decode()

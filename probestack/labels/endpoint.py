"""Query a judge behind an OpenAI-compatible API. Nothing is sent anywhere but to its URL."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from probestack.errors import ConfigError, ModelError

if TYPE_CHECKING:
    import requests


_REQUESTS_AT_ONCE = 8
_RETRIES = 4
_BACKOFF_SECONDS = 0.5
_CONNECT_AND_READ_SECONDS = (10, 300)


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str

    def __post_init__(self) -> None:
        if not self.url.startswith(("http://", "https://")):
            raise ConfigError(
                "The labeller's endpoint must be a URL such as http://localhost:8000/v1."
            )

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    @property
    def identity(self) -> dict[str, str]:
        # The port is left out, so that labelling resumes if the server restarts on another.
        return {"model": self.model, "host": urlsplit(self.url).hostname or ""}

    def __call__(self, prompts: list[str]) -> list[str]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(self._ask, prompts))

    def _ask(self, prompt: str) -> str:
        import requests

        body: dict[str, Any] = {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt}],
            "temperature": 0,
        }
        url = self.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        try:
            reply = self._session.post(
                url, json=body, timeout=_CONNECT_AND_READ_SECONDS, allow_redirects=False
            )
        except requests.RequestException as error:
            raise self._failure(f"cannot be reached ({type(error).__name__})") from None
        if reply.status_code != 200:
            # A refusal of a key may quote the key.
            detail = "check OPENAI_API_KEY" if reply.status_code in (401, 403) else reply.text[:200]
            raise self._failure(f"answered {reply.status_code} ({' '.join(detail.split())})")
        try:
            return str(reply.json()["choices"][0]["message"]["content"] or "")
        except (ValueError, LookupError, TypeError):
            raise self._failure("did not answer with a chat completion") from None

    def _failure(self, what: str) -> ModelError:
        return ModelError(
            f"The judge '{self.model}' at {self.host} {what}; verdicts so far are kept, so fix "
            "that and run the same command again."
        )

    @cached_property
    def _session(self) -> "requests.Session":
        import requests
        from requests.adapters import HTTPAdapter
        from urllib3 import Retry

        retry = Retry(
            _RETRIES,
            allowed_methods=None,
            status_forcelist=(408, 429, 500, 502, 503, 504),
            backoff_factor=_BACKOFF_SECONDS,
            raise_on_status=False,
        )
        session = requests.Session()
        session.mount(f"{urlsplit(self.url).scheme}://", HTTPAdapter(max_retries=retry))
        if key := os.environ.get("OPENAI_API_KEY"):
            session.headers["Authorization"] = f"Bearer {key}"
        return session

"""Write requests for a server's completions API, and read its replies.

The chat API is not used, because the server would then write the prompt with its own template.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from probestack.api_client import RequestBody, encodable

# llama.cpp takes a 32-bit seed, of which the highest value asks for a random one.
_N_SEEDS = 2**31


@dataclass(frozen=True)
class CompletionSettings:
    """How a server is to choose one answer's tokens. The defaults are greedy."""

    max_tokens: int
    end_ids: tuple[int, ...]
    stop: tuple[str, ...]
    seed: int | None = None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0


@dataclass(frozen=True)
class Dialect:
    """One form of request. A server is asked in the first of `DIALECTS` that it accepts."""

    takes_tokens: bool
    extra_fields: Callable[[CompletionSettings], RequestBody]
    """The fields beyond OpenAI's. They also turn off the sampling defaults of a model's files."""
    has_top_k: bool = True

    def request(self, prompt: str | Sequence[int], settings: CompletionSettings) -> RequestBody:
        body: dict[str, Any] = {
            "prompt": prompt,
            # Without token ids, only a further token tells an answer that ends just at the limit
            # from one that is cut off there.
            "max_tokens": settings.max_tokens + (not self.takes_tokens),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
        }
        if settings.stop:
            body["stop"] = settings.stop
        if settings.seed is not None:
            body["seed"] = settings.seed % _N_SEEDS
        return {**body, **self.extra_fields(settings)}


def _inference_server_fields(settings: CompletionSettings) -> RequestBody:
    """Return the fields of vLLM, SGLang and llama.cpp, each of which ignores the others'."""
    return {
        "top_k": settings.top_k or -1,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "stop_token_ids": settings.end_ids,
        "skip_special_tokens": False,
        "return_token_ids": True,
        "include_stop_str_in_output": True,  # vLLM
        "no_stop_trim": True,  # SGLang
        # llama.cpp lists token ids only with their probabilities, and applies the temperature last.
        "logprobs": 1,
        "samplers": ["temperature", "top_k", "top_p"],
    }


def _transformers_fields(settings: CompletionSettings) -> RequestBody:
    """Return the fields of `transformers serve`, which refuses any that it does not know."""
    config = {
        "do_sample": settings.temperature > 0,
        "top_k": settings.top_k or 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "eos_token_id": settings.end_ids or None,
    }
    return {"generation_config": json.dumps(config)}


DIALECTS = (
    Dialect(takes_tokens=True, extra_fields=_inference_server_fields),
    Dialect(takes_tokens=False, extra_fields=_transformers_fields),
    Dialect(takes_tokens=False, extra_fields=lambda _: {}, has_top_k=False),
)


@dataclass(frozen=True)
class Completion:
    """What a server generated for one request."""

    text: str
    ids: list[int] | None
    """The tokens that the server lists. They may lack some, so the text has to confirm them."""
    hit_limit: bool
    n_tokens: int | None
    """The number of tokens that the server says it generated."""
    n_prompt_tokens: int | None

    @classmethod
    def parse(cls, reply: Any) -> "Completion | None":
        """Read a reply's JSON, or return None if it is not a completion that ran to its end."""
        try:
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            if choice["finish_reason"] not in ("stop", "length"):
                return None
            return cls(
                encodable(choice["text"]),
                _listed_ids(choice),
                choice["finish_reason"] == "length",
                _count(usage.get("completion_tokens")),
                _count(usage.get("prompt_tokens")),
            )
        except (LookupError, TypeError, AttributeError):
            return None

    @property
    def hides_tokens(self) -> bool:
        """Whether the server generated more tokens than it lists."""
        return self.ids is not None and len(self.ids) < (self.n_tokens or 0)


def _listed_ids(choice: dict[str, Any]) -> list[int] | None:
    ids = choice.get("token_ids")
    if ids is None and (entries := (choice.get("logprobs") or {}).get("content")) is not None:
        ids = [entry.get("id") for entry in entries]
    is_valid = isinstance(ids, list) and all(type(id_) is int and 0 <= id_ < 2**31 for id_ in ids)
    return ids if is_valid else None


def _count(value: Any) -> int | None:
    return value if type(value) is int else None

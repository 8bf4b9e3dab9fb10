"""Define requests, the answers that grow from them, and the criteria that end an answer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

# White space, and then any fenced block of code, whose first line is no answer by itself.
_OPENING = re.compile(r"\s*(?:(`{3,}+).*?(?:\1|\Z))?", re.DOTALL)


@dataclass(frozen=True)
class Request:
    """A prompt to be answered."""

    prompt_ids: Sequence[int]
    given_ids: Sequence[int] | None = None
    """An answer to feed to the model in place of its own (teacher forcing)."""
    seed: int | None = None
    """The seed of a sampled answer. It shares the prefill of an equal prompt just before it."""
    unconditional_prompt_ids: Sequence[int] | None = None
    """The prompt without its context, for a strategy that compares the two."""
    captured: bool = True
    """Whether its activations are kept."""


@dataclass(frozen=True)
class StopCriteria:
    """The conditions that end an answer: a token limit, end tokens and stop strings."""

    max_new_tokens: int
    end_ids: frozenset[int]
    strings: tuple[str, ...]
    to_text: Callable[[list[int]], str]
    skip_leading_space: bool = False
    """Whether a stop string of white space is ignored in leading space and a leading code block."""

    def first_stop(self, text: str) -> int | None:
        """Return the index at which the first stop string begins, or None if there is none."""
        opening = _OPENING.match(text) if self.skip_leading_space else None
        n_skipped = opening.end() if opening else 0
        found = (text.find(stop, n_skipped if stop.isspace() else 0) for stop in self.strings)
        return min((index for index in found if index >= 0), default=None)

    def may_be_stopping(self, text: str) -> bool:
        """Say whether the text ends in what could be the start of a stop string."""
        beginnings = (stop[:n] for stop in self.strings for n in range(1, len(stop)))
        # U+FFFD stands for a character whose bytes have not all been generated.
        return text.endswith((*beginnings, "\ufffd"))


@dataclass
class Answer:
    """The tokens of one answer, without its end token or stop string."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    """One of `eos`, `stop`, `length`, `given` and `skipped`, or None while the answer grows."""
    provisional: bool = False
    """Whether the newest token may yet turn out to belong to a stop string."""
    _text_lengths: list[int] = field(default_factory=lambda: [0])

    def copy(self) -> "Answer":
        lists = "ids", "logprobs", "entropies", "_text_lengths"
        return replace(self, **{name: getattr(self, name).copy() for name in lists})

    def extend(self, token: int, logprob: float, entropy: float, stop: StopCriteria) -> None:
        """Add a token that the model chose, unless it is an end token, and apply the criteria."""
        if token in stop.end_ids:
            self.finish_reason = "eos"
            return
        self.append(token, logprob, entropy)
        self.text = stop.to_text(self.ids)
        self._text_lengths.append(len(self.text))
        if (stop_at := stop.first_stop(self.text)) is not None:
            self._truncate(stop_at)
        elif len(self.ids) == stop.max_new_tokens:
            self.finish_reason = "length"
        self.provisional = self.finish_reason is None and stop.may_be_stopping(self.text)

    def append(self, token: int, logprob: float, entropy: float) -> None:
        """Add a token without applying any stop criteria."""
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.entropies.append(entropy)

    def _truncate(self, stop_at: int) -> None:
        n_before = max(n for n, length in enumerate(self._text_lengths) if length <= stop_at)
        # A token such as "%\n" holds both answer text and the stop string, so it is kept.
        straddles = bool(self.text[self._text_lengths[n_before] : stop_at].strip())
        n_kept = n_before + straddles
        del self.ids[n_kept:], self.logprobs[n_kept:], self.entropies[n_kept:]
        self.text = self.text[:stop_at]
        self.finish_reason = "stop"

    def newest_is_least_likely(self) -> bool:
        return self.logprobs[-1] < min(self.logprobs[:-1], default=float("inf"))


@dataclass(frozen=True)
class Budget:
    """The limits on a batch, with defaults that suit a CPU.

    They change speed and memory, and change results only by rounding.
    """

    rows: int = 256
    """The maximum number of rows that are decoded at once."""
    prompt_tokens: int = 256
    """The number of prompt tokens to prefill in one step, besides its first prompt. The default
    keeps a core's matrix products at full speed, and still lets long answers end while other
    prompts are being read."""
    slot_bytes: int = 2 * 2**30
    """The memory for the keys, values and running positions of all rows together."""

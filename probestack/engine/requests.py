"""An answer as it grows, token by token, and the rule that ends it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    given_ids: Sequence[int] | None = None
    """An answer to feed to the model in place of its own (teacher forcing)."""
    seed: int | None = None
    """Asks for a sampled answer. After a request with the same prompt, it shares that pass."""
    bare_prompt_ids: Sequence[int] | None = None
    """The prompt without its context, for a strategy that compares the two."""
    captured: bool = True


@dataclass(frozen=True)
class StopCriteria:
    max_new_tokens: int
    end_ids: frozenset[int]
    strings: tuple[str, ...]
    to_text: Callable[[list[int]], str]

    def first_stop(self, text: str) -> int | None:
        return min((text.find(stop) for stop in self.strings if stop in text), default=None)

    def may_be_stopping(self, text: str) -> bool:
        """Whether the text ends in what could be the start of a stop string."""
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
    """`eos`, `stop`, `length`, `given` or `skipped`; None while the answer grows."""
    provisional: bool = False
    """Whether the newest token may yet turn out to belong to a stop string."""
    _text_lengths: list[int] = field(default_factory=lambda: [0])

    def copy(self) -> "Answer":
        lists = "ids", "logprobs", "entropies", "_text_lengths"
        return replace(self, **{name: getattr(self, name).copy() for name in lists})

    def extend(self, token: int, logprob: float, entropy: float, stop: StopCriteria) -> None:
        """Add a token of the model's choosing, unless it ends the answer."""
        if token in stop.end_ids:
            self.finish_reason = "eos"
            return
        self.append(token, logprob, entropy)
        self.text = stop.to_text(self.ids)
        self._text_lengths.append(len(self.text))
        if (stop_at := stop.first_stop(self.text)) is not None:
            self._cut(stop_at)
        elif len(self.ids) == stop.max_new_tokens:
            self.finish_reason = "length"
        self.provisional = self.finish_reason is None and stop.may_be_stopping(self.text)

    def append(self, token: int, logprob: float, entropy: float) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.entropies.append(entropy)

    def _cut(self, stop_at: int) -> None:
        n_before = max(n for n, length in enumerate(self._text_lengths) if length <= stop_at)
        # A token such as "%\n" holds both answer text and the stop string. It stays.
        straddles = bool(self.text[self._text_lengths[n_before] : stop_at].strip())
        n_kept = n_before + straddles
        del self.ids[n_kept:], self.logprobs[n_kept:], self.entropies[n_kept:]
        self.text = self.text[:stop_at]
        self.finish_reason = "stop"

    def newest_is_least_likely(self) -> bool:
        return self.logprobs[-1] < min(self.logprobs[:-1], default=float("inf"))


@dataclass(frozen=True)
class Budget:
    """They change speed and memory, and results only by rounding. The defaults suit a CPU."""

    rows: int = 256
    prompt_tokens: int = 256
    """Prompt tokens read in one step, besides its first prompt. Enough to keep a core's matrix
    products at full speed, and so few that long answers end while other prompts are still read."""
    slot_bytes: int = 2 * 2**30
    """For the keys, values and running positions of all rows together."""

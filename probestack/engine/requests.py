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
    """An answer that the model reads, in one pass, in place of making its own."""
    seed: int | None = None
    """The seed of a sampled answer. It shares the prefill of an equal prompt just before it."""
    unconditional_prompt_ids: Sequence[int] | None = None
    """The prompt without its context, for a strategy that compares the two."""
    captured: bool = True
    """Whether its activations are kept."""
    given_logprobs: Sequence[float] | None = None
    """The given answer's stored log-probabilities. With them, a replay picks the same least likely
    token as the first time, although rounding may have changed their order."""
    watched_ids: Sequence[int] = ()
    """Tokens whose log-probabilities right after the prompt are kept, such as choices' letters."""
    context: range = range(0)
    """The tokens of the prompt that `context_attention` measures the attention on."""


@dataclass(frozen=True)
class StopCriteria:
    """The conditions that end an answer: a token limit, end tokens and stop strings."""

    max_new_tokens: int
    end_ids: frozenset[int]
    strings: tuple[str, ...]
    to_text: Callable[[list[int]], str]
    skip_leading_space: bool = False
    """Whether a stop string of white space is ignored in leading space and a leading code block."""
    forced_after: Callable[[Sequence[int]], Sequence[int]] | None = None
    """A function that returns the tokens that have to follow an answer's, such as those that end
    its thinking."""

    def first_stop(self, text: str) -> int | None:
        """Return the index at which the first stop string begins, or None if there is none."""
        opening = _OPENING.match(text) if self.skip_leading_space else None
        n_skipped = opening.end() if opening else 0
        found = (text.find(stop, n_skipped if stop.isspace() else 0) for stop in self.strings)
        return min((index for index in found if index >= 0), default=None)

    def recent_text(self, ids: list[int]) -> str:
        """Decode just enough of the last tokens to show any stop string that the newest ends."""
        # A token has at least one byte. Up to three more may be needed to complete a character.
        n_tokens = max(len(stop.encode()) for stop in self.strings) + 2
        for n_more in range(4):
            if not (text := self.to_text(ids[-n_tokens - n_more :])).startswith("\ufffd"):
                break
        return text

    def may_be_stopping(self, text: str) -> bool:
        """Say whether the text ends in what could be the start of a stop string."""
        beginnings = (stop[:n] for stop in self.strings for n in range(1, len(stop)))
        # U+FFFD stands for a character whose bytes have not all been generated.
        return text.endswith((*beginnings, "\ufffd"))

    def settled(self, text: str) -> str:
        """Return the part of a growing answer's text that no later token can take back."""
        text = text.rstrip("\ufffd")
        begun = (n for stop in self.strings for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]


@dataclass
class Answer:
    """The tokens of one answer, without its end token or stop string."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Each token's log-probability. Like the entropies, it is empty after a read without logits."""
    entropies: list[float] = field(default_factory=list)
    text: str = ""
    """The text of an answer that the model has made. It is set when the answer ends."""
    finish_reason: str | None = None
    """One of `eos`, `stop`, `length`, `given` and `skipped`, or None while the answer grows."""
    provisional: bool = False
    """Whether the newest token may yet turn out to belong to a stop string."""
    _least_likely: int = 0
    _forced: Sequence[int] = ()

    def copy(self) -> "Answer":
        lists = "ids", "logprobs", "entropies"
        return replace(self, **{name: getattr(self, name).copy() for name in lists})

    def take_forced_token(self, stop: StopCriteria) -> int | None:
        """Return the token that has to come next, or None if the model may choose."""
        if stop.forced_after is None or self.finish_reason is not None:
            return None
        forced = self._forced or stop.forced_after(self.ids)
        self._forced = forced[1:]
        return forced[0] if forced else None

    def extend(self, token: int, logprob: float, entropy: float, stop: StopCriteria) -> None:
        """Add a token that the model chose, unless it is an end token, and apply the criteria."""
        if token in stop.end_ids:
            self._finish("eos", stop)
            return
        self.append(token, logprob, entropy)
        # The whole answer is decoded only when its end shows a stop string.
        recent = stop.recent_text(self.ids) if stop.strings else ""
        if any(string in recent for string in stop.strings):
            self._cut_at_stop_string(stop)
        if self.finish_reason is None and len(self.ids) == stop.max_new_tokens:
            self._finish("length", stop)
        self.provisional = self.finish_reason is None and stop.may_be_stopping(recent)

    def append(self, token: int, logprob: float, entropy: float) -> None:
        """Add a token without applying any stop criteria."""
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.entropies.append(entropy)
        if logprob < self.logprobs[self._least_likely]:
            self._least_likely = len(self.ids) - 1

    def _finish(self, reason: str, stop: StopCriteria) -> None:
        self.text, self.finish_reason = stop.to_text(self.ids) if self.ids else "", reason

    def _cut_at_stop_string(self, stop: StopCriteria) -> None:
        text = stop.to_text(self.ids)
        if (stop_at := stop.first_stop(text)) is None:
            return
        n_before, length = len(self.ids), len(text)
        while length > stop_at:
            n_before -= 1
            length = len(stop.to_text(self.ids[:n_before])) if n_before else 0
        # A token such as "%\n" holds both answer text and the stop string, so it is kept.
        n_kept = n_before + bool(text[length:stop_at].strip())
        del self.ids[n_kept:], self.logprobs[n_kept:], self.entropies[n_kept:]
        self.text, self.finish_reason = text[:stop_at], "stop"

    def newest_is_least_likely(self) -> bool:
        return self._least_likely == len(self.ids) - 1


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
    padded_tokens: int = 4096
    """The number of prompt tokens, with padding, that start one batch of the stock back end.
    A runner raises it for long answers, since their steps are cheaper in a larger batch."""
    reading_tokens: int = 1024
    """The number of tokens in one pass of reading, unless a single row has more."""
    slot_bytes: int = 2 * 2**30
    """The memory for the keys, values and running positions of all rows together."""

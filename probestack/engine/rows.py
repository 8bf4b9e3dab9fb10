"""Define the sequences that a back end is given: a shared prefix, and the rows that follow it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from probestack.engine.requests import Answer, StopCriteria


@dataclass(frozen=True)
class Prefix:
    """The tokens that all prompts begin with, already read by the model."""

    ids: tuple[int, ...] = ()
    cache: Mapping[int, Tensor] = field(default_factory=dict)
    """Each attention layer's keys and values side by side, as (1, kv_head, token, feature)."""
    max_state: Tensor | None = None
    """The element-wise maximum of its captured states, if a position needs it."""


class Transcript(NamedTuple):
    """A prompt with a known answer, to be read in one pass."""

    own_prompt: Sequence[int]
    """The part of the prompt after the shared prefix, which is never empty."""
    answer: Sequence[int] = ()
    context: range = range(0)
    """The tokens of the context, counted from the start of the whole prompt."""

    @property
    def n_tokens(self) -> int:
        return len(self.own_prompt) + len(self.answer)


@dataclass
class Row:
    """One sequence that is being decoded. A request has one row, or several under some decoders."""

    index: int
    """A number that it shares only with the other rows of its request."""
    own_prompt: Sequence[int]
    """The part of the prompt after the shared prefix, which is never empty."""
    seed: int | None = None
    captured: bool = False
    """Whether its states are kept."""
    unconditional: bool = False
    """Whether it is fed another row's answer after that row's prompt without the context."""
    state: Any = None
    """Whatever the decoding strategy keeps for this row."""
    answer: Answer = field(default_factory=Answer)
    stop: StopCriteria | None = None
    """The conditions that end its answer, if they are not the engine's."""
    n_fed: int = 0
    """The number of answer tokens that the model has read."""
    token_states: list[Tensor] = field(default_factory=list)
    checkpoints: dict[int, Tensor] = field(default_factory=dict)
    """The positions' values by answer length, kept in case a stop string cuts the answer back."""

    @property
    def n_cached(self) -> int:
        return len(self.own_prompt) + self.n_fed

    @property
    def done(self) -> bool:
        """Whether the answer has ended and the model has also read its last token."""
        return self.answer.finish_reason is not None and self.n_fed >= len(self.answer.ids)

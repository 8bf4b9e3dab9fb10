"""Stream more tokens than memory holds through one buffer, in a random order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BUFFER_BYTES = 2**29
# A feature that hardly varies must not turn rounding errors into a signal.
_MIN_DEVIATION = 1e-3


class LabelledTokens(NamedTuple):
    """Some tokens in memory, those of each answer in their order."""

    features: Tensor
    """Float32, of shape (token, feature)."""
    labels: Tensor
    folds: Tensor
    traits: Tensor
    """The hashes that describe the alignment, as (token, trait). A linear probe has no traits."""
    is_first: Tensor
    """Whether each token begins an answer."""

    def at(self, indices: Tensor) -> "LabelledTokens":
        """Return a copy of some tokens."""
        return LabelledTokens(*(each.index_select(0, indices) for each in self))

    def statistics(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each feature's mean and gain, and the logit of the share of positive tokens."""
        mean = self.features.mean(0)
        squares = (part.sub(mean).square_().sum(0) for part in self.features.split(1024))
        deviations = (torch.stack(list(squares)).sum(0) / len(self.features)).sqrt()
        floor = (_MIN_DEVIATION * mean.abs()).clamp(min=_MIN_DEVIATION * deviations.mean() + 1e-12)
        share = (self.labels.sum() + 1) / (len(self.labels) + 2)
        return mean, 1 / deviations.maximum(floor), share.logit()


@dataclass(frozen=True)
class TokenSource:
    """Tokens on disk, in parts that are each read at once."""

    sizes: np.ndarray
    """The number of tokens in each part."""
    width: int
    n_folds: int
    read: Callable[[int], LabelledTokens]

    @property
    def n_tokens(self) -> int:
        return int(self.sizes.sum())

    def buffers(
        self, random: np.random.Generator, device: torch.device
    ) -> Iterator[LabelledTokens]:
        """Yield the parts, several at a time, epoch after epoch. Each buffer overwrites the last.

        The parts come in a random order, so the first buffer can stand for them all.
        """
        capacity = min(self.n_tokens, max(BUFFER_BYTES // (4 * self.width), self.sizes.max()))
        memory = torch.empty(capacity, self.width, device=device)
        with_tokens = np.flatnonzero(self.sizes)
        if capacity == self.n_tokens:
            yield from repeat(self._filled(memory, with_tokens.tolist()))
        while True:
            chosen, room = list[int](), capacity
            for part in random.permutation(with_tokens).tolist():
                if self.sizes[part] > room:
                    yield self._filled(memory, chosen)
                    chosen, room = [], capacity
                chosen.append(part)
                room -= self.sizes[part]
            yield self._filled(memory, chosen)

    def _filled(self, memory: Tensor, parts: Sequence[int]) -> LabelledTokens:
        others, end = [], 0
        for features, *rest in map(self.read, parts):
            start, end = end, end + len(features)
            memory[start:end] = features
            others.append(rest)
        columns = zip(*others, strict=True)
        return LabelledTokens(
            memory[:end], *(torch.cat(each).to(memory.device) for each in columns)
        )


@dataclass(frozen=True)
class TokenFit:
    """The run's settings for a fit. None leaves a choice to the kind of probe."""

    device: torch.device
    seed: int = 0
    c_values: Sequence[float] | None = None
    epochs: int | None = None
    learning_rate: float | None = None


@dataclass(frozen=True)
class FoldProbes:
    """The probes that were fitted without each fold, for each of some choices of C."""

    c_values: Sequence[float | None]
    logits: Callable[[LabelledTokens], Tensor]
    """A function that scores tokens on the CPU, as (token, fold, choice)."""
    weights: Callable[[int], dict[str, Tensor]]
    """A function that gives, for one choice, the probe whose logit is the mean of the folds'."""

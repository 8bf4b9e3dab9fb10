"""What a score is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from probestack.config.labels import Equivalence
from probestack.labels.base import after_thinking
from probestack.models.pair_classifier import Pair


@dataclass(frozen=True)
class Sample:
    text: str
    tokens: Sequence[str] = ()
    surprisals: Sequence[float] = ()

    @property
    def final(self) -> str:
        """Without any thinking."""
        return after_thinking(self.text) or ""

    @property
    def surprisal(self) -> float:
        return sum(self.surprisals)

    @property
    def mean_surprisal(self) -> float:
        return self.surprisal / max(1, len(self.surprisals))


@dataclass(frozen=True)
class Question:
    text: str
    main: Sample
    samples: Sequence[Sample]

    def stated(self, answer: str) -> str:
        """A short answer means little without its question."""
        return f"{self.text} {answer}".strip()


Ask = Callable[[Sequence[Sequence[Pair]]], list[np.ndarray]]
"""From each question's pairs to the helper model's outputs for them, (pair, output)."""


@dataclass(frozen=True)
class ScoreContext:
    ask: Ask
    equivalence: Equivalence = "strict"
    yes_or_no: bool = False
    """The answers are chains of thought that end in one of the two."""


Score = Callable[[Sequence[Question], ScoreContext], list[float]]
"""Takes many questions, so that their pairs are batched."""

CONTRADICTION, NEUTRAL, ENTAILMENT = range(3)
"""The order of an NLI helper's logits."""

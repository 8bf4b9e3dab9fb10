"""Define the inputs and the signature of an uncertainty score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

import numpy as np

from probestack.config.labels import Equivalence
from probestack.final_answer import after_thinking
from probestack.labels.base import AnswerToLabel
from probestack.labels.choice import judge_choice
from probestack.models.pair_classifier import Pair


@dataclass(frozen=True)
class Sample:
    """One answer, with its tokens and the negative log-probability of each."""

    text: str
    tokens: Sequence[str] = ()
    surprisals: Sequence[float] = ()

    @property
    def final(self) -> str:
        """The answer's text without any thinking."""
        return after_thinking(self.text) or ""

    @property
    def surprisal(self) -> float:
        return sum(self.surprisals)

    @property
    def mean_surprisal(self) -> float:
        return self.surprisal / max(1, len(self.surprisals))


@dataclass(frozen=True)
class Question:
    """A question with its main answer and its sampled answers."""

    text: str
    main: Sample
    samples: Sequence[Sample]
    choices: tuple[str, ...] = ()
    """The choices that the model was shown."""

    def picks(self, sample: Sample) -> tuple[str, ...]:
        """Return the texts of the choices that an answer picks."""
        if not self.choices:
            return ()
        # With every choice as a reference, any pick has a verdict, whose `raw` lists its letters.
        verdict = judge_choice(AnswerToLabel(self.text, sample.final, self.choices, self.choices))
        letters = (verdict.raw or "").split(", ")
        by_letter = zip(ascii_uppercase, self.choices, strict=False)
        return tuple(choice for letter, choice in by_letter if letter in letters)

    def said_by(self, sample: Sample) -> str:
        """Return an answer for a helper model, to which a choice's letter would mean nothing."""
        return ", ".join(self.picks(sample)) or sample.final

    def with_question(self, answer: str) -> str:
        """Put the question before an answer, since a short answer means little without it."""
        return f"{self.text} {answer}".strip()


PairScorer = Callable[[Sequence[Sequence[Pair]]], list[np.ndarray]]
"""Maps each question's pairs of texts to the helper model's outputs, of shape (pair, output)."""


@dataclass(frozen=True)
class ScoreContext:
    """What a score needs besides the questions."""

    score_pairs: PairScorer
    equivalence: Equivalence = "strict"
    task: str = "short_answer"
    """The store's task, which decides what part of an answer is its result."""


Score = Callable[[Sequence[Question], ScoreContext], list[float]]
"""Gives one value for each question. It takes many at once, so that their pairs are batched."""

CONTRADICTION, NEUTRAL, ENTAILMENT = range(3)
"""The order of an NLI model's logits."""

"""What a labeller is given and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Answer:
    """A model's response to a question, and the answers that count as right."""

    question: str
    response: str
    references: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    """What a labeller made of one answer."""

    hallucinated: bool | None
    """None where no verdict is possible."""

    score: float | None = None
    """The measure that the labeller thresholded, on its own scale, such as a ROUGE F-measure."""

    abstained: bool = False
    """The model declined to answer."""

    raw: str | None = None
    """The text behind the verdict, such as the reference that matched or a judge's reply."""


Labeller = Callable[[Sequence[Answer]], list[Verdict]]
"""Takes a batch, so that a labeller that runs a model can batch too. One verdict per answer."""


def one_by_one(judge: Callable[[Answer], Verdict]) -> Labeller:
    """Make a labeller from a function that has nothing to gain from batching."""

    def label(answers: Sequence[Answer]) -> list[Verdict]:
        return [judge(answer) for answer in answers]

    return label


@dataclass(frozen=True)
class Prepared:
    """A labeller that is ready to be called. Any model of its own is loaded at the first call."""

    label: Labeller
    identity: Mapping[str, str] = field(default_factory=dict)
    """What decides its verdicts besides its name, such as a model and its revision."""
    costly: bool = False
    """Its verdicts are worth saving as they come."""

"""What a labeller is given and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from probestack.config.labels import LabelConfig
from probestack.errors import ConfigError

if TYPE_CHECKING:
    import polars as pl

    from probestack.store.snapshot import Snapshot


@dataclass(frozen=True)
class AnswerToLabel:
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


@dataclass(frozen=True)
class AnswerLabeller:
    """A labeller that judges each answer by its text. It loads any model at its first call."""

    label: Callable[[Sequence[AnswerToLabel]], list[Verdict]]
    """Gives one verdict for each answer. It takes many at once, so that a model can batch them."""
    identity: Mapping[str, str] = field(default_factory=dict)
    """What decides its verdicts besides its name, such as a model and its revision."""
    costly: bool = False
    """Whether its verdicts are worth saving as they come."""

    @classmethod
    def of_function(
        cls, judge: Callable[[AnswerToLabel], Verdict], config: LabelConfig
    ) -> "AnswerLabeller":
        """Make a labeller from a function that judges one answer and needs no model."""
        if config.labeller_model or config.labeller_endpoint:
            raise ConfigError("Only the labellers nli and judge take a model or an endpoint.")
        return cls(lambda answers: [judge(answer) for answer in answers])


@dataclass(frozen=True)
class StoreLabeller:
    """A labeller that needs a whole store, such as one that thresholds a stored score."""

    label: "Callable[[Snapshot], tuple[Mapping[str, str], pl.DataFrame]]"
    """Gives what decided the verdicts, as `AnswerLabeller.identity` does, and their table."""


Labeller = AnswerLabeller | StoreLabeller


def after_thinking(response: str) -> str | None:
    """None if the thinking never ends."""
    # Some chat templates put the opening tag in the prompt, so only the closing one is needed.
    _, closed, rest = response.rpartition("</think>")
    if "<think>" in rest:
        return None
    return rest.strip() if closed else response

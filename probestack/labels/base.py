"""Define the kinds of labeller, what they are given and what they return."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from probestack.cluster.helper_job import HelperJob
from probestack.config.labels import LabelConfig
from probestack.errors import ConfigError
from probestack.final_answer import final_answer, final_answer_span, reply_span
from probestack.labels.working import breaks_off
from probestack.progress import note

if TYPE_CHECKING:
    import polars as pl

    from probestack.store.snapshot import Snapshot


RULES_VERSION = "2"
"""The version of the rules that decide verdicts, which a label set records as its `rules`.

A set that records none is of version 1, which judged a whole reply and not its final answer.
"""


@dataclass(frozen=True)
class AnswerToLabel:
    """A model's response to a question, and the answers that count as right."""

    question: str
    response: str
    references: tuple[str, ...]
    choices: tuple[str, ...] = ()
    """For multiple choice, the texts of the choices A, B, C and so on."""
    cut_off: bool | None = None
    """Whether the limit on its length ended the response, or None if that is not recorded."""
    context: str | None = None
    """The source that the response should rest on. Only a labeller of spans is given it."""

    @cached_property
    def reply(self) -> str:
        """The response without its thinking, or any further question that it asks itself."""
        return self.response[slice(*reply_span(self.response) or (0, 0))]

    @cached_property
    def final(self) -> str:
        """The last answer that the reply explicitly gives, or else all of the reply."""
        return final_answer(self.response)

    @property
    def never_concludes(self) -> bool:
        """Whether the response stops during its working, before it has given an answer."""
        if final_answer_span(self.response):
            return False
        return breaks_off(self.reply) if self.cut_off is None else self.cut_off


@dataclass(frozen=True)
class Verdict:
    """A labeller's decision about one answer."""

    hallucinated: bool | None
    """Whether the answer is hallucinated, or None if no verdict is possible."""

    score: float | None = None
    """The measure that the labeller thresholded, on its own scale, such as a ROUGE F-measure."""

    abstained: bool = False
    """Whether the model declined to answer."""

    raw: str | None = None
    """The text behind the verdict, such as the reference that matched or a judge's reply."""

    final: bool = True
    """Whether a costly labeller's verdict may be saved. If not, the next run asks again."""

    spans: tuple[tuple[int, int], ...] | None = None
    """From a labeller of spans, the start and end of each unsupported part of the response."""


@dataclass(frozen=True)
class AnswerLabeller:
    """A labeller that judges each answer by its text. It loads any model at its first call."""

    label: Callable[[Sequence[AnswerToLabel]], list[Verdict]]
    """A function that returns one verdict per answer. It takes many, so a model can batch them."""
    identity: Mapping[str, str] = field(default_factory=dict)
    """Everything besides its name that decides its verdicts, such as a model and its revision."""
    costly: bool = False
    """Whether its verdicts are expensive enough to be saved as they are made."""
    marks_spans: bool = False
    """Whether its verdicts have spans. It gets every answer whole, with or without references."""
    check: Callable[[], None] = lambda: None
    """A quick test that raises an error if labelling is sure to fail, as with a wrong URL."""
    review: Callable[[Iterable[str | None]], None] = lambda raws: None
    """A function that gets every verdict's `raw` at the end, to report rows that it failed on."""
    job: Callable[[], HelperJob[Sequence[AnswerToLabel], list[Verdict]]] | None = None
    """For a labeller that runs a model, a function that describes `label` to the workers."""

    @classmethod
    def of_function(
        cls, judge: Callable[[AnswerToLabel], Verdict], config: LabelConfig
    ) -> "AnswerLabeller":
        """Make a labeller from a function that judges one answer and needs no model."""
        if config.labeller_model or config.labeller_endpoint:
            raise ConfigError(
                "Only the labellers nli, judge and spans take a model or an endpoint."
            )
        return cls(lambda answers: [judge(answer) for answer in answers])


@dataclass(frozen=True)
class StoreLabeller:
    """A labeller that needs a whole store, such as one that thresholds a stored score."""

    label: "Callable[[Snapshot], tuple[Mapping[str, str], pl.DataFrame]]"
    """A function that returns an identity, like `AnswerLabeller.identity`, and the verdicts."""


Labeller = AnswerLabeller | StoreLabeller


def report_unjudged(reasons: Mapping[str, str], raws: Iterable[str | None]) -> None:
    """Count the answers that got no verdict, for each `raw` that `reasons` explains."""
    counts = Counter(raw.strip() for raw in raws if raw is not None)
    for raw, reason in reasons.items():
        if counts[raw]:
            note(f"{counts[raw]:,} of {counts.total():,} answers {reason}. They have no verdict.")

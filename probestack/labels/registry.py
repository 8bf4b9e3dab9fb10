"""List the labellers. A labeller's module is imported only when that labeller is used."""

from dataclasses import dataclass
from pkgutil import resolve_name

from probestack.config.labels import LabelConfig
from probestack.labels.base import AnswerLabeller, Labeller


@dataclass(frozen=True)
class LabellerEntry:
    """The place where a labeller is defined, as `module:function` within this package."""

    judge: str | None = None
    """For a labeller without settings: a function from an `AnswerToLabel` to a `Verdict`."""
    prepare: str | None = None
    """For any other labeller: a function from a `LabelConfig` to a `Labeller`."""
    scores: tuple[str, ...] = ()
    """The uncertainty scores that it reads. An extraction computes those before it labels."""
    has_model: bool = False
    """Whether it runs a helper model on the workers, unless it is given an endpoint."""

    def load(self, config: LabelConfig) -> Labeller:
        function = resolve_name(f"{__package__}.{self.judge or self.prepare}")
        return AnswerLabeller.of_function(function, config) if self.judge else function(config)


GIVEN = "given"
"""The name that stands for a labeller where the verdicts come from a file."""
SPAN_LABELLER = "spans"
"""The judge that marks spans. Its set is the default of a store that has nothing else to go by."""

LABELLERS = {
    "match": LabellerEntry(judge="match:judge_match"),
    "rouge1": LabellerEntry(judge="rouge:judge_rouge1"),
    "rougeL": LabellerEntry(judge="rouge:judge_rouge_l"),
    "exact": LabellerEntry(judge="exact:judge_exact"),
    "yes_no": LabellerEntry(judge="yes_no:judge_yes_no"),
    "choice": LabellerEntry(prepare="choice:prepare"),
    "math": LabellerEntry(prepare="maths.labeller:prepare"),
    "nli": LabellerEntry(prepare="nli:prepare", has_model=True),
    "judge": LabellerEntry(prepare="judge:prepare", has_model=True),
    SPAN_LABELLER: LabellerEntry(prepare="span_judge:prepare"),
    "semantic-entropy": LabellerEntry(
        prepare="semantic_entropy:prepare", scores=("semantic-entropy-discrete",)
    ),
}


def runs_a_model(config: LabelConfig) -> bool:
    """Say whether the settings name a labeller that needs workers."""
    entry = LABELLERS.get(config.labeller or "")
    return bool(entry and entry.has_model and not config.labeller_endpoint)


def scores_needed_by(labeller: str | None) -> tuple[str, ...]:
    """Return the uncertainty scores that a labeller reads. Most read none."""
    return LABELLERS[labeller].scores if labeller in LABELLERS else ()

"""Run the stage after extraction, which labels a store and scores its sampled answers."""

from collections.abc import Iterable
from functools import partial
from itertools import filterfalse

from probestack.config.labels import UncertaintyConfig
from probestack.errors import (
    ConfigError,
)
from probestack.extract.labelling import label_extraction
from probestack.extract.plan import ExtractionPlan
from probestack.flows.tasks import as_task
from probestack.labels.registry import scores_needed_by
from probestack.progress import note
from probestack.store.derived import describe_score
from probestack.store.labels import describe_labels
from probestack.store.snapshot import Snapshot
from probestack.uncertainty.registry import chosen_scores
from probestack.uncertainty.scoring import score_store


def label(
    plan: ExtractionPlan,
    snapshot: Snapshot,
    retries: int,
    scoring: UncertaintyConfig = UncertaintyConfig(),
) -> None:
    """Bring the store's label sets and uncertainty scores up to date.

    The scores come between two rounds of labelling: the condition that selects the questions to
    score may read labels, and some labellers read scores.
    """

    def label_by(names: Iterable[str]) -> None:
        for name in names:
            body = partial(label_extraction, snapshot, name, plan.config.data, plan.rows)
            labels = as_task("label", f"{plan.title} by {name}", body, retries)()
            note(describe_labels(labels, snapshot.samples))

    note(f"Labelling {plan.config.out}")
    label_by(filterfalse(scores_needed_by, plan.label_sets))
    if snapshot.n_draws > 1:
        body = partial(score_store, snapshot, scoring_for(plan, scoring))
        for score in as_task("score", plan.title, body, retries)():
            note(describe_score(score))
    label_by(filter(scores_needed_by, plan.label_sets))


def scoring_for(plan: ExtractionPlan, scoring: UncertaintyConfig) -> UncertaintyConfig:
    """Add the scores that the store's labellers read to those that were asked for."""
    for labeller in filter(scores_needed_by, plan.label_sets):
        if scoring.where:
            raise ConfigError(
                f"The labeller '{labeller}' needs every question scored; leave 'where' out of "
                "[uncertainty]."
            )
        scores = *chosen_scores(scoring), *scores_needed_by(labeller)
        scoring = scoring.model_copy(update={"scores": scores})
    return scoring

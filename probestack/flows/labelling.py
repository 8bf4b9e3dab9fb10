"""The stage after extraction: a store's label sets, and its scores from sampled answers."""

from functools import partial

from probestack.config.uncertainty import UncertaintyConfig
from probestack.errors import ConfigError
from probestack.extract.own_labels import label_extraction
from probestack.extract.plan import ExtractionPlan
from probestack.extract.uncertainty.labels import ENTROPY_LABELLER
from probestack.extract.uncertainty.registry import DISCRETE_ENTROPY, chosen_scores
from probestack.extract.uncertainty.scoring import score_store
from probestack.flows.tasks import as_task
from probestack.progress import note
from probestack.store.labels import describe_labels
from probestack.store.scores import describe_score
from probestack.store.snapshot import Snapshot


def label(
    plan: ExtractionPlan,
    snapshot: Snapshot,
    retries: int,
    scoring: UncertaintyConfig = UncertaintyConfig(),
) -> None:
    """Scores come between: their condition may read labels, and one label set is made of them."""

    def by(name: str) -> None:
        body = partial(label_extraction, snapshot, name, plan.cell.data, plan.rows)
        labels = as_task("label", f"{plan.title} by {name}", body, retries)()
        note(describe_labels(labels, snapshot.samples))

    note(f"Labelling {plan.cell.out}")
    for name in plan.label_sets:
        if name != ENTROPY_LABELLER:
            by(name)
    if snapshot.n_draws > 1:
        body = partial(score_store, snapshot, scoring_for(plan, scoring))
        for score in as_task("score", plan.title, body, retries)():
            note(describe_score(score))
    if ENTROPY_LABELLER in plan.label_sets:
        by(ENTROPY_LABELLER)


def scoring_for(plan: ExtractionPlan, scoring: UncertaintyConfig) -> UncertaintyConfig:
    if ENTROPY_LABELLER not in plan.label_sets:
        return scoring
    if scoring.where:
        raise ConfigError(
            f"The labeller '{ENTROPY_LABELLER}' needs every question scored; leave 'where' out of "
            "[uncertainty]."
        )
    return scoring.model_copy(update={"scores": (*chosen_scores(scoring), DISCRETE_ENTROPY)})

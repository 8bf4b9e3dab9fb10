"""Run the stage after extraction, which labels a store and scores its sampled answers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse

from probestack.cluster.workers import Cluster
from probestack.config.labels import UncertaintyConfig
from probestack.errors import ConfigError
from probestack.evaluate.report.letters import letter_table
from probestack.extract.labelling import label_extraction
from probestack.extract.plan import ExtractionPlan
from probestack.flows.tasks import as_task
from probestack.labels.registry import runs_a_model, scores_needed_by
from probestack.progress import note
from probestack.store.derived import describe_score
from probestack.store.labels import describe_labels
from probestack.store.snapshot import Snapshot
from probestack.uncertainty.registry import SCORES, chosen_scores
from probestack.uncertainty.scoring import score_store


@contextmanager
def labelling_stage(
    plans: Iterable[ExtractionPlan],
    cluster: Cluster,
    scoring: UncertaintyConfig = UncertaintyConfig(),
) -> Iterator[None]:
    """Hold extraction's workers only if helper models will need them, and free them afterwards.

    A Slurm job that is given up may wait for hours to start again, and one that is idle is wasted.
    """
    if not any(_has_helper_model(plan, scoring) for plan in plans):
        cluster.end_extraction()
    yield
    cluster.end_extraction()


def _has_helper_model(plan: ExtractionPlan, scoring: UncertaintyConfig) -> bool:
    is_sampled = plan.manifest.recipe.decoding.samples
    scores = chosen_scores(scoring_for(plan, scoring)) if is_sampled else []
    return runs_a_model(plan.config.data) or any(SCORES[name].model_setting for name in scores)


def label(
    plan: ExtractionPlan,
    snapshot: Snapshot,
    retries: int,
    scoring: UncertaintyConfig = UncertaintyConfig(),
    cluster: Cluster | None = None,
) -> None:
    """Bring the store's label sets and uncertainty scores up to date.

    The scores come between two rounds of labelling: the condition that selects the questions to
    score may read labels, and some labellers read scores. Helper models run on the cluster.
    """

    def label_by(names: Iterable[str]) -> None:
        for name in names:
            body = partial(label_extraction, snapshot, name, plan.config.data, plan.rows, cluster)
            labels = as_task("label", f"{plan.title} by {name}", body, retries)()
            note(describe_labels(labels, snapshot.samples))

    note(f"Labelling {plan.config.out}")
    label_by(filterfalse(scores_needed_by, plan.label_sets))
    if letters := letter_table(snapshot):
        note(letters.text())
    if snapshot.n_draws > 1:
        body = partial(score_store, snapshot, scoring_for(plan, scoring), cluster)
        for score in as_task("score", plan.title, body, retries)():
            note(describe_score(score))
    label_by(filter(scores_needed_by, plan.label_sets))


def scoring_for(plan: ExtractionPlan, scoring: UncertaintyConfig) -> UncertaintyConfig:
    """Add the scores that the store's labellers read to those that were asked for."""
    for labeller in filter(scores_needed_by, plan.labellers):
        if scoring.where:
            raise ConfigError(
                f"The labeller '{labeller}' needs every question scored; leave 'where' out of "
                "[uncertainty]."
            )
        scores = *chosen_scores(scoring), *scores_needed_by(labeller)
        scoring = scoring.model_copy(update={"scores": scores})
    return scoring

"""Choose and make the label sets that come with every extraction."""

import polars as pl

from probestack.cluster.workers import Cluster
from probestack.config.experiment import DatasetConfig
from probestack.config.extract import LONG_FORM
from probestack.config.labels import LabelConfig
from probestack.data.hub import preset_labeller
from probestack.errors import ConfigError
from probestack.extract.drift import INPUT_KEY
from probestack.extract.tasks import TASKS
from probestack.labels.answers import prepare_labeller
from probestack.labels.base import AnswerLabeller
from probestack.labels.label_sets import (
    apply_to_store,
    commit_labels,
    require_long_form,
    store_verdicts,
)
from probestack.labels.registry import GIVEN, SPAN_LABELLER, scores_needed_by
from probestack.labels.versions import same_labeller
from probestack.progress import note
from probestack.store import schema
from probestack.store.files import files_at
from probestack.store.labels import LabelSet, find_label_set, read_label_set
from probestack.store.recipe import Recipe
from probestack.store.snapshot import Snapshot

UNLABELLED_NOTE = (
    "The rows have no spans, verdicts or references, so the answers stay unlabelled; `probestack "
    f"label` can mark their spans with --labeller {SPAN_LABELLER}, or import them with --from."
)


def extraction_label_sets(
    data: DatasetConfig, recipe: Recipe, rows: pl.DataFrame
) -> tuple[str, ...]:
    """Return the names of the label sets to make. The first is the default for training."""
    given = GIVEN if rows["hallucinated"].is_not_null().any() else None
    if scores_needed_by(data.labeller) and not recipe.decoding.samples:
        raise ConfigError(f"The labeller '{data.labeller}' needs 'samples', such as 10.")
    if data.labeller == SPAN_LABELLER:
        require_long_form(recipe)
    if data.labeller != given or data.labeller_model or data.labeller_endpoint:
        prepare_labeller(data.labeller or "match", data)
    has_references = (rows["references"].list.len() > 0).any()
    is_labelled_otherwise = given or recipe.prompt.task == LONG_FORM
    task = TASKS[recipe.prompt.task]
    task_labellers = task.labellers if has_references or not is_labelled_otherwise else ()
    return tuple(
        dict.fromkeys(filter(None, [data.labeller, given, preset_labeller(data), *task_labellers]))
    )


def preset_label_notes(data: DatasetConfig, default_labels: str) -> list[str]:
    """Say what a preset's labeller costs, unless the user has chosen one."""
    if data.labeller or not default_labels == preset_labeller(data) == "rouge1":
        return []
    return [
        "This preset keeps the paper's labels, 'rouge1', which can pass a wrong answer that shares "
        "a word with a reference. A detector learns those mistakes; for one to rely on, train "
        "with --labels match."
    ]


def check_labeller(data: DatasetConfig) -> None:
    """Test the labeller before an extraction, so that a wrong URL, key or model shows at once.

    For a judge behind an endpoint this sends one request, so a dry run must not call it.
    """
    if data.labeller and data.labeller != GIVEN:
        labeller = prepare_labeller(data.labeller, data)
        if isinstance(labeller, AnswerLabeller):
            labeller.check()


def label_extraction(
    snapshot: Snapshot,
    name: str,
    data: DatasetConfig,
    rows: pl.DataFrame,
    cluster: Cluster | None = None,
) -> LabelSet:
    """Bring one of the `extraction_label_sets` up to date. `rows` are the rows of the input."""
    earlier = find_label_set(snapshot.files, name)
    if data.from_store:
        return _copy_labels(snapshot, read_label_set(files_at(data.from_store), name), earlier)
    if earlier and earlier.labeller["name"] != name:
        note(
            f"The label set '{name}' was replaced by other verdicts, so it is kept as it is; "
            "new rows have none there."
        )
        return earlier
    if name != GIVEN:
        return apply_to_store(
            snapshot, name, name, data if name == data.labeller else LabelConfig(), cluster
        )
    # The verdict of a row that has been edited is about another answer than the stored one.
    unedited = rows.join(snapshot.samples.select(INPUT_KEY).collect(), INPUT_KEY, "semi")
    verdicts = unedited.select("id", "hallucinated", "spans")
    if earlier:
        # A row that was edited or removed stays in the store, and so must its verdict.
        kept = earlier.table.select(pl.selectors.by_name(verdicts.columns, require_all=False))
        verdicts = pl.concat([verdicts, kept], how="diagonal")
    return store_verdicts(snapshot, verdicts.unique("id", keep="first"), GIVEN)


def _copy_labels(snapshot: Snapshot, theirs: LabelSet, earlier: LabelSet | None) -> LabelSet:
    """Give the store's answers the verdicts that they have in the store that they came from."""
    if earlier and not same_labeller(earlier.labeller, theirs.labeller):
        note(
            f"The label set '{theirs.name}' is by another labeller here than in the store that the "
            "answers come from, so it is kept as it is; new rows have no verdict there."
        )
        return earlier
    # A row that the other store has lost stays in this one, and so must its verdict.
    # A verdict by another version of the rules is not kept beside theirs.
    kept = [earlier.table] if earlier and earlier.labeller == theirs.labeller else []
    table = pl.concat([theirs.table, *kept], how="diagonal")
    table = table.unique(schema.ANSWER_KEY, keep="first")
    return commit_labels(snapshot, theirs.name, theirs.labeller, table, schema.ANSWER_KEY)

"""Describe what a run will do and what it will need, and check it, before it starts."""

from collections.abc import Callable, Sequence

import polars as pl

from probestack.config.data import SPLITS
from probestack.config.extract import LONG_FORM
from probestack.config.train import TrainConfig
from probestack.errors import ConfigError, StoreError, listed
from probestack.extract.capture_plan import sites_after
from probestack.extract.labelling import check_labeller
from probestack.extract.plan import ExtractionPlan
from probestack.progress import size_text
from probestack.store import schema
from probestack.store.labels import label_set_names
from probestack.store.plans import even_shards
from probestack.store.sql import matching_rows
from probestack.train.blocks import plan_blocks
from probestack.train.plan import count_probes, run_bytes
from probestack.train.rows import require_sample_activations
from probestack.train.target_source import TargetSource


def preview(
    plans: Sequence[ExtractionPlan],
    show: Callable[[str], None],
    train: TrainConfig | None = None,
    scoring_where: str | None = None,
) -> None:
    """Describe each store, then refuse the run if the disk cannot hold them all."""
    needed = 0
    for plan in plans:
        blocks = (
            plan_blocks(plan.manifest, train, sites_after(plan), _has_spans(plan))
            if train and plan.is_trained_on
            else ()
        )
        disk = plan.n_missing * plan.sizing.row_bytes
        if train and plan.n_missing:
            disk += run_bytes(plan.manifest, blocks, len(plan.rows))
        if train and plan.is_trained_on:
            _check_training(plan, train)
        matching_rows(_empty_samples(plan), scoring_where)
        needed += disk
        show(_describe(plan, disk, count_probes(plan.manifest, blocks)))
    free = plans[0].files.free_bytes()
    if free is not None and needed > free:
        raise StoreError(
            f"This run needs about {size_text(needed)} of disk, and only {size_text(free)} is free "
            f"at {plans[0].files.location}; free some, write elsewhere, or lower the limit or the "
            "components, positions or layers captured."
        )


def check_before_extraction(plans: Sequence[ExtractionPlan]) -> None:
    """Try the file system, generator and labeller of each store that has rows to extract.

    This writes a temporary file and may send a request, so a dry run leaves it out.
    """
    for plan in plans:
        if plan.n_missing:
            plan.files.require_atomic_create()
            if plan.answers:
                plan.answers.check(plan.rows, plan.source, plan.manifest.recipe)
            check_labeller(plan.config.data)


def _has_spans(plan: ExtractionPlan) -> bool:
    return plan.manifest.recipe.prompt.task == LONG_FORM and plan.rows["spans"].count() > 0


def _check_training(plan: ExtractionPlan, train: TrainConfig) -> None:
    """Check the labels, the target and the conditions now, and not after hours of extraction."""
    known = dict.fromkeys([*plan.label_sets, *label_set_names(plan.files)])
    if not (train.labels or train.target or plan.training_labels in known):
        origin = plan.config.data.from_store or plan.config.out
        raise StoreError(f"{origin} has no label set to train on; `probestack label` makes one.")
    if train.labels is not None and train.labels not in known:
        raise ConfigError(
            f"{plan.config.out} will have no label set '{train.labels}' to train on; "
            f"choose from {listed(known)}."
        )
    if train.with_samples:
        require_sample_activations([plan.manifest])
    samples = _empty_samples(plan)
    for condition in train.where, train.test_where:
        matching_rows(samples, condition)
    if train.target:
        source = TargetSource.of(train, samples.collect_schema(), known)
        if source.label_set is None:
            source.column(samples, known)


def _empty_samples(plan: ExtractionPlan) -> pl.LazyFrame:
    """Return an empty table with the columns that the store will have, to try SQL on."""
    verdicts = {name: schema.SPAN_LABELS[name] for name in schema.JOINED_VERDICT}
    columns = {**schema.SAMPLES, **verdicts, "input": plan.rows.schema["input"]}
    optional = schema.optional_inputs(plan.rows)
    if "choices" in optional:
        optional.append("choice_probabilities")
    if (decoding := plan.manifest.recipe.decoding).generator or decoding.answers_from:
        optional.append("retokenized")
    if plan.manifest.recipe.prompt.task == LONG_FORM:
        optional.append("token_ranges")
    columns |= {name: schema.OPTIONAL_SAMPLES[name] for name in optional}
    return pl.LazyFrame(schema=columns)


def _describe(plan: ExtractionPlan, disk: int, n_probes: int) -> str:
    recipe, splits = plan.manifest.recipe, plan.rows["split"]
    by_split = ", ".join(f"{(splits == s).sum():,} {s}" for s in SPLITS)
    n_shards = len(even_shards(plan.n_missing, plan.sizing.shard_rows))
    fields = {
        "model": f"{recipe.model.name}, {recipe.model.dtype}",
        "prompt": recipe.prompt.describe(),
        "decoding": recipe.decoding.describe() + _by_whom(plan),
        "rows": f"{len(plan.rows):,} ({by_split})",
        "to extract": f"{plan.n_missing:,} row{'s' * (plan.n_missing > 1)}, "
        f"in {n_shards:,} shard{'s' * (n_shards > 1)}"
        if plan.n_missing
        else "nothing: the store has every row",
        "labels": ", ".join(plan.label_sets) or "none",
    }
    if n_probes:
        fields["probes"] = f"{n_probes:,}"
    if plan.n_missing:
        fields["disk"] = f"about {size_text(disk)}"
        fields["memory"] = f"about {size_text(plan.sizing.worker_bytes)} a worker"
    lines = [f"  {name:<11}{value}" for name, value in fields.items()]
    notes = filter(None, [plan.origin.inferred_task, *plan.notes])
    return "\n".join([f"Store {plan.config.out}", *lines, *(f"  {line}" for line in notes)])


def _by_whom(plan: ExtractionPlan) -> str:
    if origin := plan.config.data.from_store:
        return f", as stored in {origin}"
    url = plan.config.extract.generator
    return f", by '{plan.manifest.recipe.decoding.generator}' at {url}" if url else ""

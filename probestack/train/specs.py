"""From settings to the runs that they call for: the one asked for, and its companions."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import PurePosixPath

import polars as pl

from probestack.config.train import TrainConfig
from probestack.errors import ConfigError, StoreError
from probestack.progress import note
from probestack.store import schema
from probestack.store.commits import check_name
from probestack.store.records import digest_of
from probestack.store.runs import Block, ProbeRun, RunSpec, begin_run, find_run
from probestack.store.shards import table_digest
from probestack.store.snapshot import Snapshot
from probestack.train.features import is_captured
from probestack.train.kinds import describe_estimator, resolve_kinds
from probestack.train.rows import can_fold, select_rows, shuffled
from probestack.train.sites import plan_blocks

# The sites are in the blocks, however they were asked for.
_SETTINGS = {
    "where",
    "c_values",
    "folds",
    "fuse",
    "epochs",
    "learning_rate",
    "resplit_seed",
    "seed",
}


def begin_runs(
    snapshots: Sequence[Snapshot], config: TrainConfig, may_grow: bool = False
) -> list[ProbeRun]:
    """The run, then its companions. Whatever can be refused is, before any is committed.

    With `may_grow`, a name that is taken by the same training on earlier rows gets a suffix.
    """
    labels = config.labels or snapshots[0].manifest.default_labels
    blocks = plan_blocks(snapshots[0].manifest, config)
    _check_stores(snapshots, blocks, config)
    rows, spec = select_rows(snapshots, labels, config), _spec(snapshots, labels, config, blocks)
    main = _sealed(spec, rows)
    name = config.name or f"{labels[:70]}-{main.digest[:8]}"
    earlier = find_run(snapshots[0].files, name) if may_grow else None
    if earlier and earlier.spec.source_digest != main.source_digest:
        name = f"{name[:70]}-{main.digest[:8]}"

    runs = {name: (main, rows)}
    for number in range(1, config.repeats + 1):
        split_seed = {"resplit_seed": (config.resplit_seed or 0) + number}
        resplit = select_rows(snapshots, labels, config.model_copy(update=split_seed))
        runs[f"{name}+split{number}"] = _companion(name, spec, split_seed, resplit)
    for number in range(1, config.shuffles + 1):
        noise = shuffled(rows, [config.seed, number])
        runs[f"{name}+shuffle{number}"] = _companion(name, spec, {"shuffle": number}, noise)
    for each in runs:
        check_name(each, "probe run")
    return [begin_run(snapshots[0].files, each, *work) for each, work in runs.items()]


def _check_stores(
    snapshots: Sequence[Snapshot], blocks: Sequence[Block], config: TrainConfig
) -> None:
    if len({snapshot.files.location for snapshot in snapshots}) < len(snapshots):
        raise ConfigError("A store is named twice; name each once.")
    for snapshot in snapshots:
        if snapshot.unfinished and not config.allow_unfinished:
            raise StoreError(
                f"{snapshot.unfinished}; finish the extraction, or pass --allow-unfinished."
            )
        snapshot.require_model_of(snapshots[0])
        for block in blocks:
            if block.layers and not is_captured(block, snapshot.manifest.recipe.capture):
                raise StoreError(
                    f"The store {snapshot.files.location} lacks {block.component}/{block.position} "
                    f"at some of the layers {block.layers[0]} to {block.layers[-1]}; choose "
                    "--components, --positions and --layers that every store has, as "
                    "`probestack info` lists them."
                )


def _spec(
    snapshots: Sequence[Snapshot], labels: str, config: TrainConfig, blocks: tuple[Block, ...]
) -> RunSpec:
    kinds, others = resolve_kinds(config.probe), snapshots[1:]
    settings = config.model_dump(mode="json", include=_SETTINGS) | {
        "probe": ",".join(kinds),
        "estimators": [describe_estimator(each) for each in kinds.values() if each is not None],
        "other_recipes": [other.manifest.fingerprint for other in others],
        "other_labels": [other.labels_like(labels) for other in others],
    }
    settings |= config.model_dump(include={"with_samples"}, exclude_defaults=True)
    return RunSpec(
        digest="",
        created=datetime.now(UTC),
        labels=labels,
        source_digest=snapshots[0].source_digest(labels),
        settings=settings,
        blocks=blocks,
        other_stores=tuple(PurePosixPath(other.files.location).name for other in others),
    )


def _sealed(spec: RunSpec, rows: pl.DataFrame) -> RunSpec:
    of_probes = tuple(block for block in spec.blocks if block.layers)
    if of_probes != spec.blocks and not can_fold(rows, spec.settings):
        note("Nothing is fused: one class of the training rows has too few questions for folds.")
        spec = spec.model_copy(update={"blocks": of_probes})
    work = spec.model_dump(mode="json", include={"labels", "settings", "blocks", "source_digest"})
    digest = digest_of([work, table_digest(rows.drop(schema.TOKEN_SCORES))])
    return spec.model_copy(update={"digest": digest})


def _companion(
    name: str, spec: RunSpec, change: dict[str, int], rows: pl.DataFrame
) -> tuple[RunSpec, pl.DataFrame]:
    changed = spec.model_copy(update={"settings": spec.settings | change, "companion_of": name})
    return _sealed(changed, rows), rows

"""Size a probe run, check its stores, and commit its spec."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from math import prod
from pathlib import PurePosixPath
from typing import get_args

import polars as pl

from probestack.config.train import TargetType, TrainConfig
from probestack.errors import ConfigError, StoreError, listed
from probestack.methods.features import is_captured, layer_shape, site_shape
from probestack.methods.probe_kinds import kind_of
from probestack.progress import note
from probestack.store import schema
from probestack.store.commits import check_name
from probestack.store.manifest import Manifest
from probestack.store.records import digest_of
from probestack.store.run_specs import Block, ProbeBlock, RunSpec, Target
from probestack.store.runs import ProbeRun, begin_run, find_run
from probestack.store.shards import table_digest
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import SPAN_BLOCK, marks_spans
from probestack.train.blocks import plan_blocks
from probestack.train.forerunners import has_fewer_sites
from probestack.train.kinds import describe_estimator, resolve_kinds
from probestack.train.rows import can_fold, select_rows, shuffled
from probestack.train.target_source import labels_read
from probestack.train.targets import left_out_notes

# The sites are not listed here, since the blocks record them however they were specified.
_RECORDED_SETTINGS = {
    "where",
    "c_values",
    "folds",
    "fuse",
    "epochs",
    "learning_rate",
    "resplit_seed",
    "seed",
}
# Leaving these out by default keeps the digests, and so the names, of the runs that lack them.
_RECORDED_IF_SET = {"with_samples", "target", "test_where"}


def count_probes(manifest: Manifest, blocks: Sequence[Block]) -> int:
    return sum(
        prod(site_shape(manifest, block)) for block in blocks if isinstance(block, ProbeBlock)
    )


def run_bytes(manifest: Manifest, blocks: Sequence[Block], n_rows: int) -> int:
    """Estimate a run's size on disk.

    Each probe stores its weights, and for each row a score, a logit and perhaps an out-of-fold
    score.
    """
    return sum(
        4
        * count_probes(manifest, [block])
        * (3 * n_rows + kind_of(block.kind).n_weights(layer_shape(manifest.model, block)[-1]))
        for block in blocks
        if isinstance(block, ProbeBlock)
    )


def begin_runs(
    snapshots: Sequence[Snapshot], config: TrainConfig, may_grow: bool = False
) -> list[ProbeRun]:
    """Commit the specs of a run and of its repeats and shuffles, and return them in that order.

    Every check is made before anything is committed. A run that exists under the given name keeps
    the sites that it began with. With `may_grow`, the name gets a suffix instead, if the same
    training on earlier rows or on fewer sites already has it.
    """
    own = snapshots[0]
    for sentence in (each for snapshot in snapshots for each in snapshot.catalogue.unfinished):
        note(sentence)
    labels = labels_read(own, config)
    blocks = plan_blocks(own.manifest, config, own.arrays, marks_spans(own, labels))
    named = find_run(own.files, config.name) if config.name else None
    outgrown = named is not None and has_fewer_sites(own, config, named, blocks)
    if named and outgrown and not may_grow:
        blocks = named.spec.blocks
    _check_stores(snapshots, blocks, config)
    with_spans = SPAN_BLOCK in blocks
    rows, target = select_rows(snapshots, labels, config, with_spans)
    if target:
        _introduce_target(target, rows, config)
    spec = _spec(snapshots, labels, config, blocks, target)
    main = _with_digest(spec, rows)
    stem = "-".join(re.findall(r"\w+", target.name) or ["target"]) if target else labels
    name = config.name or f"{stem[:70]}-{main.digest[:8]}"
    if named and may_grow and (outgrown or named.spec.source_digest != main.source_digest):
        name = f"{name[:70]}-{main.digest[:8]}"
    elif named and outgrown and named.spec.digest == main.digest:
        note(
            f"The probe run '{name}' keeps the sites that it began with; to probe those that were "
            "added since, give another name, or none."
        )

    runs = {name: (main, rows)}
    for number in range(1, config.repeats + 1):
        split_seed = {"resplit_seed": (config.resplit_seed or 0) + number}
        same_type = {"target_type": target and target.type}
        settings = config.model_copy(update=split_seed | same_type)
        resplit, its_target = select_rows(snapshots, labels, settings, with_spans)
        # Other training rows may have other classes.
        repeat = spec.model_copy(update={"target": its_target})
        runs[f"{name}+split{number}"] = _companion(name, repeat, split_seed, resplit)
    for number in range(1, config.shuffles + 1):
        control = shuffled(rows, [config.seed, number])
        runs[f"{name}+shuffle{number}"] = _companion(name, spec, {"shuffle": number}, control)
    for each in runs:
        check_name(each, "probe run")
    return [begin_run(snapshots[0].files, each, *work) for each, work in runs.items()]


def _introduce_target(target: Target, rows: pl.DataFrame, config: TrainConfig) -> None:
    """Say how the target was read, and refuse the kinds of probe that cannot predict it."""
    if target.type != "binary" and (others := resolve_kinds(config.probe).keys() - {"linear"}):
        raise ConfigError(
            f"Only linear probes can predict {target.describe()}, since {listed(sorted(others))} "
            "can only tell two classes apart; leave --probe out."
        )
    if config.target_type is None:
        choices = listed(get_args(TargetType))
        note(f"Inferred the type of {target.describe()}; --target-type takes {choices}.")
    for sentence in left_out_notes(rows):
        note(sentence)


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
            if isinstance(block, ProbeBlock) and not is_captured(block, snapshot.arrays):
                raise StoreError(
                    f"The store {snapshot.files.location} lacks {block.array} "
                    f"at some of the layers {block.layers[0]} to {block.layers[-1]}; choose "
                    "--components, --positions and --layers that every store has, as "
                    "`probestack info` lists them, or add the sites with `probestack capture`."
                )


def _spec(
    snapshots: Sequence[Snapshot],
    labels: str,
    config: TrainConfig,
    blocks: tuple[Block, ...],
    target: Target | None,
) -> RunSpec:
    kinds, others = resolve_kinds(config.probe), snapshots[1:]
    settings = config.model_dump(mode="json", include=_RECORDED_SETTINGS) | {
        "probe": ",".join(kinds),
        "estimators": [describe_estimator(each) for each in kinds.values() if each is not None],
        "other_recipes": [other.manifest.fingerprint for other in others],
        "other_labels": [labels and other.labels_like(labels) for other in others],
    }
    settings |= config.model_dump(include=_RECORDED_IF_SET, exclude_defaults=True)
    settings |= {"target_type": target.type} if target else {}
    return RunSpec(
        digest="",
        created=datetime.now(UTC),
        labels=labels,
        source_digest=snapshots[0].source_digest(labels),
        settings=settings,
        blocks=blocks,
        other_stores=tuple(PurePosixPath(other.files.location).name for other in others),
        target=target,
    )


def _with_digest(spec: RunSpec, rows: pl.DataFrame) -> RunSpec:
    """Add the digest that identifies the run's work, after dropping fusions that lack folds."""
    probe_blocks = tuple(block for block in spec.blocks if isinstance(block, ProbeBlock))
    has_fusions = probe_blocks != spec.blocks and SPAN_BLOCK not in spec.blocks
    if has_fusions and not can_fold(rows, spec.settings):
        note("Nothing is fused: one class of the training rows has too few questions for folds.")
        spec = spec.model_copy(update={"blocks": probe_blocks})
    work = spec.model_dump(mode="json", include={"labels", "settings", "blocks", "source_digest"})
    digest = digest_of([work, table_digest(rows.drop(schema.TOKEN_SCORES))])
    return spec.model_copy(update={"digest": digest})


def _companion(
    name: str, spec: RunSpec, change: dict[str, int], rows: pl.DataFrame
) -> tuple[RunSpec, pl.DataFrame]:
    """Return the spec and the rows of a repeat or a shuffle of the named run."""
    changed = spec.model_copy(update={"settings": spec.settings | change, "companion_of": name})
    return _with_digest(changed, rows), rows

"""Plan which probes a run trains, split them into blocks, and commit the run's spec."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from math import prod
from pathlib import PurePosixPath
from typing import TypeVar

import polars as pl

from probestack.config.extract import layer_numbers
from probestack.config.train import TrainConfig
from probestack.errors import ConfigError, StoreError, listed
from probestack.methods.features import FUSED, FUSED_EARLY, is_captured, site_shape
from probestack.methods.probe_kinds import kind_of
from probestack.progress import note
from probestack.sites import AFTER_TOKENS, CONTRAST, CONTRAST_PAIR, TOKENS, ArrayName
from probestack.store import schema
from probestack.store.commits import check_name
from probestack.store.manifest import Manifest
from probestack.store.records import digest_of
from probestack.store.runs import (
    Block,
    FusionBlock,
    ProbeBlock,
    ProbeRun,
    RunSpec,
    begin_run,
    find_run,
)
from probestack.store.shards import table_digest
from probestack.store.snapshot import Snapshot
from probestack.train.fusion import is_fusion_input
from probestack.train.kinds import describe_estimator, resolve_kinds
from probestack.train.rows import can_fold, select_rows, shuffled

T = TypeVar("T")

_LAYERS_PER_BLOCK = 8
_BASELINE_KINDS = ("linear", "saplma")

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


def plan_blocks(manifest: Manifest, config: TrainConfig) -> tuple[Block, ...]:
    """Plan the chosen kinds at the chosen sites, the paper's baselines and the fused detectors."""
    capture, n_layers = manifest.recipe.capture, manifest.model.n_layers
    stored = dict.fromkeys(CONTRAST if p in CONTRAST_PAIR else p for p in capture.positions)
    components = _chosen("component", config.components, capture.components)
    positions = _chosen("position", config.positions, list(stored))
    layers = _chosen("layer", layer_numbers(config.layers or (), n_layers), capture.layers)
    # MA, MC and MV are built from the first kind that has a probe at each site.
    kinds = sorted(resolve_kinds(config.probe), key=lambda kind: kind_of(kind).reads != "site")
    blocks: list[ProbeBlock] = []
    if "residual" in components and "last" in positions and kind_of(kinds[0]).reads != "site":
        blocks += _split_into_blocks("linear", "residual", "last", layers)
    for kind in kinds:
        # Only that first kind is also trained after 1, 2, 4, ... answer tokens.
        per_token = TOKENS in positions and kind == kinds[0] and kind_of(kind).reads == "site"
        n_tokens = manifest.recipe.decoding.max_new_tokens if per_token else 0
        arrays = _arrays(kind, components, positions, n_tokens)
        blocks += [block for array in arrays for block in _split_into_blocks(kind, *array, layers)]
    if "residual" in components and "last" in positions and n_layers - 1 in layers:
        blocks += [
            ProbeBlock(kind=kind, component="residual", position="last", layers=(n_layers - 1,))
            for kind in _BASELINE_KINDS
            if kind not in {block.kind for block in blocks}
        ]
    fusions = (FUSED, FUSED_EARLY) if config.fuse and "linear" in kinds else ()
    return (
        *blocks,
        *(
            FusionBlock(kind=f)
            for f in fusions
            if any(is_fusion_input(block, f) for block in blocks)
        ),
    )


def _arrays(
    kind: str, components: Sequence[str], positions: Sequence[str], n_tokens: int
) -> list[ArrayName]:
    """List the arrays that probes of this kind are trained on."""
    if kind_of(kind).reads == "contrast":
        if CONTRAST not in positions:
            raise ConfigError(
                f"The probe '{kind}' needs the position 'contrast'; extract with it among "
                "--positions, and include it in any --positions for training."
            )
        return [ArrayName(component, CONTRAST) for component in components]
    arrays = [ArrayName(c, p) for c in components for p in positions if p not in (TOKENS, CONTRAST)]
    arrays += [
        ArrayName(components[0], f"{AFTER_TOKENS}{2**n}") for n in range(n_tokens.bit_length())
    ]
    if not arrays:
        raise ConfigError(
            f"The probe '{kind}' cannot be trained on {listed(positions)}; "
            "add a position such as 'last'."
        )
    return arrays


def _split_into_blocks(
    kind: str, component: str, position: str, layers: tuple[int, ...]
) -> Iterator[ProbeBlock]:
    step = len(layers) if kind_of(kind).reads == "all layers" else _LAYERS_PER_BLOCK
    for start in range(0, len(layers), step):
        some = layers[start : start + step]
        yield ProbeBlock(kind=kind, component=component, position=position, layers=some)


def _chosen(what: str, asked: Sequence[T] | None, stored: Sequence[T]) -> tuple[T, ...]:
    """Return the requested values in stored order, or all stored values if none is requested."""
    for name in asked or ():
        if name not in stored:
            raise ConfigError(
                f"The {what} {name!r} is not captured, so cannot be probed; "
                f"choose from {listed(stored, most=130)}."
            )
    return tuple(name for name in stored if not asked or name in asked)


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
        * (3 * n_rows + kind_of(block.kind).n_weights(manifest.model.shapes[block.component][-1]))
        for block in blocks
        if isinstance(block, ProbeBlock)
    )


def begin_runs(
    snapshots: Sequence[Snapshot], config: TrainConfig, may_grow: bool = False
) -> list[ProbeRun]:
    """Commit the specs of a run and of its repeats and shuffles, and return them in that order.

    Every check is made before anything is committed. With `may_grow`, the name gets a suffix if the
    same training on earlier rows already has it.
    """
    labels = config.labels or snapshots[0].manifest.default_labels
    blocks = plan_blocks(snapshots[0].manifest, config)
    _check_stores(snapshots, blocks, config)
    rows, spec = select_rows(snapshots, labels, config), _spec(snapshots, labels, config, blocks)
    main = _with_digest(spec, rows)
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
        control = shuffled(rows, [config.seed, number])
        runs[f"{name}+shuffle{number}"] = _companion(name, spec, {"shuffle": number}, control)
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
            if isinstance(block, ProbeBlock) and not is_captured(
                block, snapshot.manifest.recipe.capture
            ):
                raise StoreError(
                    f"The store {snapshot.files.location} lacks {block.array} "
                    f"at some of the layers {block.layers[0]} to {block.layers[-1]}; choose "
                    "--components, --positions and --layers that every store has, as "
                    "`probestack info` lists them."
                )


def _spec(
    snapshots: Sequence[Snapshot], labels: str, config: TrainConfig, blocks: tuple[Block, ...]
) -> RunSpec:
    kinds, others = resolve_kinds(config.probe), snapshots[1:]
    settings = config.model_dump(mode="json", include=_RECORDED_SETTINGS) | {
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


def _with_digest(spec: RunSpec, rows: pl.DataFrame) -> RunSpec:
    """Add the digest that identifies the run's work, after dropping fusions that lack folds."""
    probe_blocks = tuple(block for block in spec.blocks if isinstance(block, ProbeBlock))
    if probe_blocks != spec.blocks and not can_fold(rows, spec.settings):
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

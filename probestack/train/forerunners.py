"""Find the runs that a training command made before sites were added to the store.

A run keeps the sites that it began with. The same command finishes such a forerunner, and a new
run copies the blocks that it shares with one, so that only the added sites are trained.
"""

from collections.abc import Sequence

import polars as pl

from probestack.config.train import TrainConfig
from probestack.errors import ConfigError
from probestack.sites import ArrayName
from probestack.store.captures import Sites
from probestack.store.run_specs import Block, ProbeBlock
from probestack.store.runs import OUT_OF_FOLD_FILE, WEIGHTS_FILE, ProbeRun, all_runs
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import HELD_OUT_FILE, SPAN_BLOCK, is_span_run
from probestack.train.blocks import plan_blocks
from probestack.train.fusion import needs_folds


def has_fewer_sites(
    snapshot: Snapshot, config: TrainConfig, earlier: ProbeRun, blocks: Sequence[Block]
) -> bool:
    """Return whether these settings, which now plan `blocks`, once planned the earlier run's.

    The store then held at least what its extraction captures and what that run reads.
    """
    probed = set(earlier.spec.probe_blocks.values())
    if probed == _probe_blocks(blocks):
        return False
    try:
        held = _held_for(snapshot, earlier)
        then = plan_blocks(snapshot.manifest, config, held, SPAN_BLOCK in blocks)
    except ConfigError:
        return False
    return probed == _probe_blocks(then)


def _probe_blocks(blocks: Sequence[Block]) -> set[ProbeBlock]:
    return {block for block in blocks if isinstance(block, ProbeBlock)}


def _held_for(snapshot: Snapshot, run: ProbeRun) -> Sites:
    held = {array: set(layers) for array, layers in snapshot.manifest.arrays.items()}
    for block in run.spec.probe_blocks.values():
        for position in block.array.stored_positions:
            held.setdefault(ArrayName(block.component, position), set()).update(block.layers)
    return {array: tuple(sorted(held[array])) for array in snapshot.arrays if array in held}


def forerunners(snapshot: Snapshot, config: TrainConfig, run: ProbeRun) -> list[ProbeRun]:
    """Return the runs that are the same work as this one, but for the sites added since."""
    if snapshot.arrays == snapshot.manifest.arrays:
        return []
    same = {"labels", "source_digest", "settings"}
    return [
        other
        for other in all_runs(snapshot.files)
        if other.spec.model_dump(include=same) == run.spec.model_dump(include=same)
        and has_fewer_sites(snapshot, config, other, run.spec.blocks)
        and other.all_rows.equals(run.all_rows)
    ]


def find_original(
    run: ProbeRun, number: int, earlier: Sequence[ProbeRun]
) -> tuple[str, int] | None:
    """Return the name of a forerunner that has this block of probes, and its number there."""
    if not isinstance(block := run.spec.blocks[number], ProbeBlock):
        return None
    for other in reversed(earlier):
        if block in other.spec.blocks and needs_folds(other, block) == needs_folds(run, block):
            return other.name, other.spec.blocks.index(block)
    return None


def copy_block(source: ProbeRun, original: int, run: ProbeRun, number: int) -> bool:
    """Commit a forerunner's block to a run. Return False for one from release 1, without logits."""
    predictions = source.block_scores(original).select("scores", "logits")
    if predictions["logits"].has_nulls() and run.target_type == "binary":
        return False
    parts = [source.block_metrics(original), predictions]
    if needs_folds(run, run.spec.probe_blocks[number]):
        parts.append(source.block_scores(original, OUT_OF_FOLD_FILE).select(out_of_fold="scores"))
    names = [WEIGHTS_FILE, *[HELD_OUT_FILE] * is_span_run(run)]
    files = {name: source.read_file(original, name) for name in names}
    run.write_block(number, pl.concat(parts, how="horizontal"), files)
    return True

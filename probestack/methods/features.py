"""Turn activations into the features that a block's probes read, and name those probes."""

from collections.abc import Callable, Iterable
from functools import partial
from math import prod

import numpy as np
import polars as pl

from probestack.methods.probe_kinds import kind_of
from probestack.methods.rules import logit_key
from probestack.sites import CONTRAST, CONTRAST_PAIR, ArrayName, ProbeName, Site
from probestack.store.arrays import unpadded
from probestack.store.captures import Sites
from probestack.store.manifest import Manifest
from probestack.store.recipe import ModelInfo
from probestack.store.run_specs import ProbeBlock
from probestack.store.snapshot import Snapshot

ActivationReader = Callable[[ArrayName, list[int]], np.ndarray]
"""A function that reads some layers of an array as (row, layer, *features)."""

FUSED, FUSED_EARLY = "fused", "fused-early"


def store_reader(
    snapshot: Snapshot, row_indices: np.ndarray, keep_half: bool = False
) -> ActivationReader:
    """Return a reader of the activations of these rows. With `keep_half`, it may give float16."""
    return partial(_read, snapshot, row_indices, keep_half)


def _read(
    snapshot: Snapshot,
    row_indices: np.ndarray,
    keep_half: bool,
    array: ArrayName,
    layers: list[int],
) -> np.ndarray:
    if array.tokens_seen is not None:
        return snapshot.read_after(array.component, array.tokens_seen, layers, row_indices)
    return snapshot.read(*array, layers, rows=row_indices, keep_half=keep_half)


def readable_layers(stored: Sites, array: ArrayName) -> tuple[int, ...]:
    """Return the layers at which the stored arrays hold everything that `array` is read from."""
    first, *others = (
        stored.get(ArrayName(array.component, position), ()) for position in array.stored_positions
    )
    return tuple(layer for layer in first if all(layer in other for other in others))


def is_captured(block: ProbeBlock, stored: Sites) -> bool:
    """Return whether everything that the block reads is captured."""
    return set(block.layers) <= set(readable_layers(stored, block.array))


def layer_shape(model: ModelInfo, block: ProbeBlock) -> tuple[int, ...]:
    """Return the shape of the block's layers without the store's padding.

    Only a probe that reads all layers may have layers of several shapes. It gets the largest.
    """
    shapes = filter(None, (model.shape_at(block.component, layer) for layer in block.layers))
    return tuple(map(max, zip(*shapes, strict=True)))


def block_features(read: ActivationReader, block: ProbeBlock, shape: tuple[int, ...]) -> np.ndarray:
    """Read a block's features as (site, row, feature), with sites ordered by layer, then head.

    `shape` is its `layer_shape`. A probe that reads all layers gets (1, row, layer, feature).
    """
    layers = list(block.layers)
    arrays = [block.array]
    if block.position == CONTRAST:
        arrays = [ArrayName(block.component, half) for half in CONTRAST_PAIR]
    parts = [unpadded(read(array, layers), shape) for array in arrays]
    values = np.concatenate(parts, axis=-1) if len(parts) > 1 else np.ascontiguousarray(parts[0])
    if kind_of(block.kind).reads == "all layers":
        return values.reshape(1, len(values), len(layers), prod(values.shape[2:]))
    return values.reshape(len(values), prod(values.shape[1:-1]), values.shape[-1]).swapaxes(0, 1)


def layer_bytes(manifest: Manifest, block: ProbeBlock, n_rows: int) -> int:
    """Return the memory that one layer of the block takes in float32, as it is read."""
    return (
        4
        * n_rows
        * prod(manifest.model.shapes[block.component])
        * len(block.array.stored_positions)
    )


def batches(manifest: Manifest, block: ProbeBlock, n_rows: int) -> list[ProbeBlock]:
    """Split a block into the groups of layers that are held in memory together."""
    kind, layers = kind_of(block.kind), block.layers
    if kind.reads == "all layers":
        return [block]
    step = max(1, kind.batch_bytes // layer_bytes(manifest, block, n_rows))
    parts = (layers[start : start + step] for start in range(0, len(layers), step))
    return [block.at_layers(part) for part in parts]


def probe_names(probes: pl.DataFrame) -> list[str]:
    """Name the probe in each row of one of a run's tables."""
    rows = probes.select("kind", *Site._fields).iter_rows()
    return [str(ProbeName(kind, Site(*site))) for kind, *site in rows]


def positions_read(inputs: Iterable[str]) -> set[str | None]:
    """Return the positions that a rule's inputs read. None stands for an input that is no probe."""
    return {probe.site.position if (probe := ProbeName.parse(name)) else None for name in inputs}


def reads_prompt_only(names: Iterable[str]) -> bool:
    """Return whether these inputs are all known before the answer is generated."""
    return positions_read(names) == {"prompt_last"}


def named_scores(predictions: pl.DataFrame) -> dict[str, np.ndarray]:
    """Return each probe's scores from a table of predictions, by the probe's name."""
    scores = (row.to_numpy() for row in predictions["scores"])
    return dict(zip(probe_names(predictions), scores, strict=True))


def named_logits(predictions: pl.DataFrame) -> dict[str, np.ndarray]:
    """Return the logits of the probes that stored them, each under its `logit_key`."""
    stored = predictions.drop_nulls("logits")
    pairs = zip(probe_names(stored), stored["logits"], strict=True)
    return {logit_key(name): logits.to_numpy() for name, logits in pairs}


def site_shape(manifest: Manifest, block: ProbeBlock) -> tuple[int, ...]:
    """Return the shape of a block's sites: (layer,), (layer, head), or () for a single probe."""
    if kind_of(block.kind).reads == "all layers":
        return ()
    return len(block.layers), *layer_shape(manifest.model, block)[:-1]

"""From activations to what a block's probes read."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from probestack.config.extract import CONTRAST, CONTRAST_PAIR
from probestack.store.arrays import TOKENS
from probestack.store.manifest import CaptureRecipe, Manifest
from probestack.store.runs import Block
from probestack.store.snapshot import Snapshot
from probestack.train.kinds import kind_of
from probestack.train.sites import AFTER_TOKENS

Read = Callable[[str, str, list[int]], np.ndarray]
"""From a component, a position and layers to float32 (row, layer, *features)."""


def store_reader(snapshot: Snapshot, places: np.ndarray) -> Read:
    return partial(_read, snapshot, places)


def _read(
    snapshot: Snapshot, places: np.ndarray, component: str, position: str, layers: list[int]
) -> np.ndarray:
    if position.startswith(AFTER_TOKENS):
        n_tokens = int(position.removeprefix(AFTER_TOKENS))
        return snapshot.read_after(component, n_tokens, layers, places)
    return snapshot.read(component, position, layers, rows=places)


def stored_positions(block: Block) -> tuple[str, ...]:
    if block.position == CONTRAST:
        return CONTRAST_PAIR
    return (TOKENS,) if block.position.startswith(AFTER_TOKENS) else (block.position,)


def is_captured(block: Block, capture: CaptureRecipe) -> bool:
    return (
        block.component in capture.components
        and set(stored_positions(block)) <= set(capture.positions)
        and set(block.layers) <= set(capture.layers)
    )


def block_features(read: Read, block: Block) -> np.ndarray:
    """(site, row, feature), by layer and then head; or (1, row, layer, feature)."""
    component, layers = block.component, list(block.layers)
    if block.position == CONTRAST:
        values = np.concatenate([read(component, half, layers) for half in CONTRAST_PAIR], axis=-1)
    else:
        values = read(component, block.position, layers)
    if kind_of(block.kind).reads == "all layers":
        return values.reshape(1, len(values), len(layers), prod(values.shape[2:]))
    return values.reshape(len(values), prod(values.shape[1:-1]), values.shape[-1]).swapaxes(0, 1)


def layer_bytes(manifest: Manifest, block: Block, n_rows: int) -> int:
    return 4 * n_rows * prod(manifest.model.shapes[block.component]) * len(stored_positions(block))


def batches(manifest: Manifest, block: Block, n_rows: int) -> list[Block]:
    """The block, cut into the layers that are in memory together."""
    kind, layers = kind_of(block.kind), block.layers
    if kind.reads == "all layers":
        return [block]
    step = max(1, kind.batch_bytes // layer_bytes(manifest, block, n_rows))
    cuts = (layers[start : start + step] for start in range(0, len(layers), step))
    return [block.model_copy(update={"layers": cut}) for cut in cuts]

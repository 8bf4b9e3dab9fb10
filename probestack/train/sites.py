"""Which probes a run trains, cut into blocks."""

from collections.abc import Sequence
from math import prod
from typing import TypeVar

from probestack.config.extract import layer_numbers
from probestack.config.train import TrainConfig
from probestack.errors import ConfigError, listed
from probestack.store.arrays import TOKENS
from probestack.store.manifest import Manifest
from probestack.store.runs import Block
from probestack.train.kinds import PROBE_KINDS

T = TypeVar("T")

_LAYERS_PER_BLOCK = 8
_BASELINE_KINDS = ("linear", "saplma")


def plan_blocks(manifest: Manifest, config: TrainConfig) -> tuple[Block, ...]:
    """The chosen kind at every chosen site, and both baselines at the last layer's last token."""
    if config.probe not in PROBE_KINDS:
        raise ConfigError(f"There is no probe {config.probe!r}; choose from {listed(PROBE_KINDS)}.")
    capture, n_layers = manifest.recipe.capture, manifest.model.n_layers
    components = _chosen("component", config.components, capture.components)
    positions = _chosen("position", config.positions, [p for p in capture.positions if p != TOKENS])
    layers = _chosen("layer", layer_numbers(config.layers or (), n_layers), capture.layers)
    blocks = [
        Block(
            kind=config.probe,
            component=component,
            position=position,
            layers=layers[start : start + _LAYERS_PER_BLOCK],
        )
        for component in components
        for position in positions
        for start in range(0, len(layers), _LAYERS_PER_BLOCK)
    ]
    if "residual" in components and "last" in positions and n_layers - 1 in layers:
        blocks += [
            Block(kind=kind, component="residual", position="last", layers=(n_layers - 1,))
            for kind in _BASELINE_KINDS
            if kind != config.probe
        ]
    return tuple(blocks)


def _chosen(what: str, asked: Sequence[T] | None, stored: Sequence[T]) -> tuple[T, ...]:
    for name in asked or ():
        if name not in stored:
            raise ConfigError(
                f"The {what} {name!r} is not captured, so cannot be probed; "
                f"choose from {listed(stored, most=130)}."
            )
    return tuple(name for name in stored if not asked or name in asked)


def count_probes(manifest: Manifest, blocks: Sequence[Block]) -> int:
    return sum(len(b.layers) * prod(manifest.model.shapes[b.component][:-1]) for b in blocks)


def run_bytes(manifest: Manifest, blocks: Sequence[Block], n_rows: int) -> int:
    """About what a run takes on disk: each probe's weights, and its score for each row."""
    return sum(
        4
        * count_probes(manifest, [block])
        * (n_rows + PROBE_KINDS[block.kind].n_weights(manifest.model.shapes[block.component][-1]))
        for block in blocks
    )

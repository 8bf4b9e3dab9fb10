"""Which probes a run trains, cut into blocks."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import TypeVar

import numpy as np
import polars as pl

from probestack.config.extract import CONTRAST, CONTRAST_PAIR, layer_numbers
from probestack.config.train import TrainConfig
from probestack.errors import ConfigError, listed
from probestack.store import schema
from probestack.store.arrays import TOKENS
from probestack.store.manifest import Manifest
from probestack.store.runs import Block
from probestack.train.kinds import kind_of, resolve_kinds

T = TypeVar("T")

AFTER_TOKENS = "token_"
"""With a number, a position made from `tokens`: the state after that many of the answer's."""
FUSED, FUSED_EARLY = "fused", "fused-early"

_LAYERS_PER_BLOCK = 8
_BASELINE_KINDS = ("linear", "saplma")


def site_names(probes: pl.DataFrame) -> list[str]:
    """Such as `linear/attention/last/12/3`, for each row of one of a run's tables."""
    name = pl.concat_str(schema.SITE.names(), separator="/", ignore_nulls=True)
    return probes.select(name).to_series().to_list()


def positions_read(names: Iterable[str]) -> set[str | None]:
    """Of a rule's inputs. None stands for any that is no probe."""
    return {name.split("/")[2] if name.count("/") > 1 else None for name in names}


def reads_prompt_only(names: Iterable[str]) -> bool:
    return positions_read(names) == {"prompt_last"}


def named_scores(predictions: pl.DataFrame) -> dict[str, np.ndarray]:
    scores = (row.to_numpy() for row in predictions["scores"])
    return dict(zip(site_names(predictions), scores, strict=True))


def plan_blocks(manifest: Manifest, config: TrainConfig) -> tuple[Block, ...]:
    """The chosen kinds at the chosen sites, the paper's baselines, and the fused detectors."""
    capture, n_layers = manifest.recipe.capture, manifest.model.n_layers
    stored = dict.fromkeys(CONTRAST if p in CONTRAST_PAIR else p for p in capture.positions)
    components = _chosen("component", config.components, capture.components)
    positions = _chosen("position", config.positions, list(stored))
    layers = _chosen("layer", layer_numbers(config.layers or (), n_layers), capture.layers)
    # The layers of the first kind that has a probe at each site make MA, MC and MV.
    kinds = sorted(resolve_kinds(config.probe), key=lambda kind: kind_of(kind).reads != "site")
    blocks: list[Block] = []
    if "residual" in components and "last" in positions and kind_of(kinds[0]).reads != "site":
        blocks += _cut("linear", "residual", "last", layers)
    for kind in kinds:
        # Only that kind is followed token by token.
        follows = TOKENS in positions and kind == kinds[0] and kind_of(kind).reads == "site"
        n_tokens = manifest.recipe.decoding.max_new_tokens if follows else 0
        arrays = _arrays(kind, components, positions, n_tokens)
        blocks += [block for array in arrays for block in _cut(kind, *array, layers)]
    if "residual" in components and "last" in positions and n_layers - 1 in layers:
        blocks += [
            Block(kind=kind, component="residual", position="last", layers=(n_layers - 1,))
            for kind in _BASELINE_KINDS
            if kind not in {block.kind for block in blocks}
        ]
    fusions = (FUSED, FUSED_EARLY) if config.fuse and "linear" in kinds else ()
    return (*blocks, *(Block(kind=f) for f in fusions if any(feeds(block, f) for block in blocks)))


def feeds(block: Block, fusion: str) -> bool:
    """A fused detector reads what one pass over the whole answer, or the prompt alone, gives."""
    if block.kind != "linear" or block.position.startswith(AFTER_TOKENS):
        return False
    return fusion == FUSED or block.position == "prompt_last"


def _arrays(
    kind: str, components: Sequence[str], positions: Sequence[str], n_tokens: int
) -> list[tuple[str, str]]:
    if kind_of(kind).reads == "contrast":
        if CONTRAST not in positions:
            raise ConfigError(
                f"The probe '{kind}' needs the position 'contrast'; extract with it among "
                "--positions, and do not leave it out of the training's."
            )
        return [(component, CONTRAST) for component in components]
    arrays = [(c, p) for c in components for p in positions if p not in (TOKENS, CONTRAST)]
    arrays += [(components[0], f"{AFTER_TOKENS}{2**n}") for n in range(n_tokens.bit_length())]
    if not arrays:
        raise ConfigError(
            f"The probe '{kind}' has no use for {listed(positions)}; add a position such as 'last'."
        )
    return arrays


def _cut(kind: str, component: str, position: str, layers: tuple[int, ...]) -> Iterator[Block]:
    step = len(layers) if kind_of(kind).reads == "all layers" else _LAYERS_PER_BLOCK
    for start in range(0, len(layers), step):
        some = layers[start : start + step]
        yield Block(kind=kind, component=component, position=position, layers=some)


def _chosen(what: str, asked: Sequence[T] | None, stored: Sequence[T]) -> tuple[T, ...]:
    for name in asked or ():
        if name not in stored:
            raise ConfigError(
                f"The {what} {name!r} is not captured, so cannot be probed; "
                f"choose from {listed(stored, most=130)}."
            )
    return tuple(name for name in stored if not asked or name in asked)


def site_shape(manifest: Manifest, block: Block) -> tuple[int, ...]:
    """(layer,) or (layer, head); () for a block that is one probe."""
    if not block.layers or kind_of(block.kind).reads == "all layers":
        return ()
    return len(block.layers), *manifest.model.shapes[block.component][:-1]


def count_probes(manifest: Manifest, blocks: Sequence[Block]) -> int:
    return sum(prod(site_shape(manifest, block)) for block in blocks if block.layers)


def run_bytes(manifest: Manifest, blocks: Sequence[Block], n_rows: int) -> int:
    """About what a run takes on disk: each probe's weights, and up to two scores for each row."""
    return sum(
        4
        * count_probes(manifest, [block])
        * (2 * n_rows + kind_of(block.kind).n_weights(manifest.model.shapes[block.component][-1]))
        for block in blocks
        if block.layers
    )

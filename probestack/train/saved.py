"""Trained probes, applied to activations that their run never saw."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from probestack.store.manifest import CaptureRecipe, Manifest
from probestack.store.records import Fields
from probestack.store.runs import Block, ProbeRun
from probestack.train.features import Read, block_features, is_captured
from probestack.train.kinds import PROBE_KINDS
from probestack.train.sites import site_names, site_shape


class ProbeGroup(Fields):
    """Some of a block's probes."""

    block: Block
    """With only the layers that they read."""
    sites_per_layer: int
    """Zero for one probe that reads all the layers."""
    names: tuple[str, ...]
    places: tuple[int, ...]
    """Where each stands among the block's sites."""


@dataclass(frozen=True)
class SavedProbes:
    group: ProbeGroup
    weights: dict[str, np.ndarray]
    """Each is (probe, ...)."""

    def values(self, read: Read) -> dict[str, np.ndarray]:
        import torch

        block = self.group.block
        features = torch.from_numpy(block_features(read, block)[list(self.group.places)])
        weights = {name: torch.from_numpy(array) for name, array in self.weights.items()}
        scores = PROBE_KINDS[block.kind].logits(weights, features).sigmoid().float().numpy()
        return dict(zip(self.group.names, scores, strict=True))

    def names_within(self, capture: CaptureRecipe) -> set[str]:
        """The probes that read nothing but what is captured."""
        block, per_layer = self.group.block, self.group.sites_per_layer
        return {
            name
            for name, place in zip(self.group.names, self.group.places, strict=True)
            for layers in [(block.layers[place // per_layer],) if per_layer else block.layers]
            if is_captured(block.model_copy(update={"layers": layers}), capture)
        }

    def only(self, names: Collection[str]) -> "SavedProbes | None":
        """Those of these names, which then read no other layer."""
        group = self.group
        kept = np.flatnonzero(np.isin(group.names, list(names)))
        if len(kept) in (0, len(group.names)):
            return self if len(kept) else None
        layers, heads = np.divmod(np.take(group.places, kept), group.sites_per_layer)
        used, layers = np.unique(layers, return_inverse=True)
        fewer = group.block.model_copy(
            update={"layers": tuple(group.block.layers[n] for n in used)}
        )
        narrowed = ProbeGroup(
            block=fewer,
            sites_per_layer=group.sites_per_layer,
            names=tuple(group.names[index] for index in kept),
            places=(layers * group.sites_per_layer + heads).tolist(),
        )
        return SavedProbes(narrowed, {name: array[kept] for name, array in self.weights.items()})


def saved_probes(manifest: Manifest, run: ProbeRun) -> Iterator[SavedProbes]:
    """Block by block. A scikit-learn estimator has saved no weights, and is passed over."""
    for number, block in enumerate(run.spec.blocks):
        if block.kind not in PROBE_KINDS:
            continue
        names, shape = site_names(run.block_metrics(number)), site_shape(manifest, block)
        group = ProbeGroup(
            block=block,
            sites_per_layer=len(names) // len(block.layers) if shape else 0,
            names=tuple(names),
            places=tuple(range(len(names))),
        )
        weights = {
            name: array.reshape(len(names), *array.shape[max(1, len(shape)) :])
            for name, array in run.weights(number).items()
        }
        yield SavedProbes(group, weights)

"""Trained probes, applied to activations that their run never saw."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from probestack.engine.requests import Answer
from probestack.methods.features import (
    ActivationReader,
    block_features,
    is_captured,
    probe_names,
    site_shape,
)
from probestack.methods.probe_kinds import kind_of
from probestack.methods.rules import DecisionRule, answer_scores
from probestack.sites import Activations, ArrayName
from probestack.store import schema
from probestack.store.arrays import narrowest
from probestack.store.manifest import Manifest
from probestack.store.recipe import CaptureRecipe
from probestack.store.records import StoredFields
from probestack.store.runs import ProbeBlock, ProbeRun


class ProbeGroup(StoredFields):
    """Some of a block's probes."""

    block: ProbeBlock
    """With only the layers that they read."""
    sites_per_layer: int
    """Zero for one probe that reads all the layers."""
    names: tuple[str, ...]
    places: tuple[int, ...]
    """Where each stands among the block's sites."""

    def layers_read(self, place: int) -> tuple[int, ...]:
        """Return the layers that the probe at this place reads."""
        if kind_of(self.block.kind).reads == "all layers":
            return self.block.layers
        return (self.block.layers[place // self.sites_per_layer],)


@dataclass(frozen=True)
class SavedProbes:
    group: ProbeGroup
    weights: dict[str, np.ndarray]
    """Each is (probe, ...)."""

    def values(self, read: ActivationReader) -> dict[str, np.ndarray]:
        import torch

        from probestack.methods import networks

        block = self.group.block
        features = torch.from_numpy(block_features(read, block)[list(self.group.places)])
        weights = {name: torch.from_numpy(array) for name, array in self.weights.items()}
        logits = getattr(networks, str(kind_of(block.kind).network))
        scores = logits(weights, features).sigmoid().float().numpy()
        return dict(zip(self.group.names, scores, strict=True))

    def names_within(self, capture: CaptureRecipe) -> set[str]:
        """Name the probes that read nothing but what is captured."""
        group = self.group
        return {
            name
            for name, place in zip(group.names, group.places, strict=True)
            if is_captured(group.block.at_layers(group.layers_read(place)), capture)
        }

    def only(self, names: Collection[str]) -> "SavedProbes | None":
        """Those of these names, which then read no other layer."""
        group = self.group
        kept = np.flatnonzero(np.isin(group.names, list(names)))
        if len(kept) in (0, len(group.names)):
            return self if len(kept) else None
        layers, heads = np.divmod(np.take(group.places, kept), group.sites_per_layer)
        used, layers = np.unique(layers, return_inverse=True)
        fewer = group.block.at_layers(group.block.layers[n] for n in used)
        narrowed = ProbeGroup(
            block=fewer,
            sites_per_layer=group.sites_per_layer,
            names=tuple(group.names[index] for index in kept),
            places=(layers * group.sites_per_layer + heads).tolist(),
        )
        return SavedProbes(narrowed, {name: array[kept] for name, array in self.weights.items()})


def saved_probes(manifest: Manifest, run: ProbeRun) -> Iterator[SavedProbes]:
    """Block by block. A scikit-learn estimator has saved no weights, and is passed over."""
    for number, block in run.spec.probe_blocks.items():
        if kind_of(block.kind).network is None:
            continue
        names, shape = probe_names(run.block_metrics(number)), site_shape(manifest, block)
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


@dataclass(frozen=True)
class Scorer:
    rule: DecisionRule
    probes: list[SavedProbes]

    @classmethod
    def of(cls, rule: DecisionRule, probes: Sequence[SavedProbes]) -> "Scorer":
        return cls(rule, [part for some in probes if (part := some.only(rule.inputs))])

    @property
    def capture(self) -> CaptureRecipe:
        """The activations that the probes read."""
        return needed_capture([self])

    def scores(
        self, activations: Activations, layers: Sequence[int], answers: Sequence[Answer] = ()
    ) -> np.ndarray:
        """`layers` are those that were captured."""

        def read(array: ArrayName, wanted: list[int]) -> np.ndarray:
            values = activations[array][:, [layers.index(n) for n in wanted]]
            # As a store rounds them. A probe may lean on a feature that varies by a last bit.
            return narrowest(values).astype(np.float32)

        tokens = [[answer.logprobs for answer in answers], [answer.entropies for answer in answers]]
        columns = {name: schema.SAMPLES[name] for name in schema.TOKEN_SCORES}
        values = answer_scores(pl.DataFrame(tokens, columns, orient="col"))
        for probes in self.probes:
            values |= probes.values(read)
        return self.rule.scores(values)


def needed_capture(scorers: Sequence[Scorer]) -> CaptureRecipe:
    blocks = [probes.group.block for scorer in scorers for probes in scorer.probes]
    return CaptureRecipe(
        components=tuple(sorted({block.component for block in blocks})),
        positions=tuple(
            sorted({name for block in blocks for name in block.array.stored_positions})
        ),
        layers=tuple(sorted({layer for block in blocks for layer in block.layers})),
    )

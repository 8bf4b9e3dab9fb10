"""Apply trained probes to activations from outside their run."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from probestack.engine.requests import Answer
from probestack.methods.features import (
    ActivationReader,
    block_features,
    is_captured,
    layer_shape,
    probe_names,
    site_shape,
)
from probestack.methods.probe_kinds import kind_of
from probestack.methods.rules import DecisionRule, InputValues, answer_scores, logit_key
from probestack.sites import Activations, ArrayName
from probestack.store import schema
from probestack.store.arrays import narrowest
from probestack.store.captures import Sites
from probestack.store.manifest import Manifest
from probestack.store.recipe import CaptureRecipe
from probestack.store.records import StoredFields
from probestack.store.run_specs import ProbeBlock
from probestack.store.runs import ProbeRun

if TYPE_CHECKING:
    import torch


class ProbeGroup(StoredFields):
    """A subset of one block's probes, as a detector's manifest describes it."""

    block: ProbeBlock
    """The block, reduced to the layers that these probes read."""
    sites_per_layer: int
    """The number of sites in a layer. If one probe reads all layers, it is 0 and is not used."""
    names: tuple[str, ...]
    places: tuple[int, ...]
    """The index of each probe among the block's sites."""
    has_logits: bool = False
    """Whether their run ranks by logits. Release 1 kept only probabilities."""
    shape: tuple[int, ...] = ()
    """The shape of each layer without padding. Release 1 had no padding, and left it out."""
    layers_without: tuple[int, ...] = ()
    """The model's layers that lack the block's component. The engine's arrays skip them."""

    def layers_read(self, site_index: int) -> tuple[int, ...]:
        """Return the layers that the probe with this index among the block's sites reads."""
        if kind_of(self.block.kind).reads == "all layers":
            return self.block.layers
        return (self.block.layers[site_index // self.sites_per_layer],)

    def subset(self, kept: Sequence[int]) -> "ProbeGroup":
        """Return the group of the probes at these indices, with only the layers that they read."""
        if kind_of(self.block.kind).reads == "all layers":
            return self
        layers, heads = np.divmod(np.take(self.places, kept), self.sites_per_layer)
        used, layers = np.unique(layers, return_inverse=True)
        reduced = {
            "block": self.block.at_layers(self.block.layers[n] for n in used),
            "names": tuple(self.names[index] for index in kept),
            "places": tuple((layers * self.sites_per_layer + heads).tolist()),
        }
        return self.model_copy(update=reduced)


@dataclass(frozen=True)
class SavedProbes:
    """A group of probes with their trained weights."""

    group: ProbeGroup
    weights: dict[str, np.ndarray]
    """The weight arrays by name, each (probe, ...)."""

    def logits(self, read: ActivationReader, *others: np.ndarray) -> "torch.Tensor":
        """Return the probes' outputs for the rows that `read` gives, as (probe, ..., row).

        `others` are any further inputs that their kind takes.
        """
        import torch

        from probestack.methods import networks

        group, kind = self.group, kind_of(self.group.block.kind)
        sites = block_features(read, group.block, group.shape)
        features = torch.from_numpy(sites[list(group.places)])
        weights = {name: torch.from_numpy(array) for name, array in self.weights.items()}
        network = kind.network if group.has_logits else kind.release_1_network or kind.network
        return getattr(networks, str(network))(weights, features, *map(torch.from_numpy, others))

    def values(self, read: ActivationReader) -> dict[str, np.ndarray]:
        """Return each probe's probabilities, and any logits, for the rows that `read` gives."""
        group, logits = self.group, self.logits(read)
        values = dict(zip(group.names, logits.sigmoid().float().numpy(), strict=True))
        if group.has_logits:
            values |= zip(map(logit_key, group.names), logits.float().numpy(), strict=True)
        return values

    def names_within(self, stored: Sites) -> set[str]:
        """Return the names of the probes whose activations are all captured."""
        group = self.group
        return {
            name
            for name, site_index in zip(group.names, group.places, strict=True)
            if is_captured(group.block.at_layers(group.layers_read(site_index)), stored)
        }

    def only(self, names: Collection[str]) -> "SavedProbes | None":
        """Keep the named probes and the layers that they read. Return None if none is left."""
        kept = np.flatnonzero(np.isin(self.group.names, list(names))).tolist()
        if len(kept) in (0, len(self.group.names)):
            return self if kept else None
        weights = {name: array[kept] for name, array in self.weights.items()}
        return SavedProbes(self.group.subset(kept), weights)


def probes_named(probes: Iterable[SavedProbes], names: Collection[str]) -> list[SavedProbes]:
    """Keep the named probes, without the groups that have none of them."""
    return [part for some in probes if (part := some.only(names))]


def saved_probes(manifest: Manifest, run: ProbeRun) -> Iterator[SavedProbes]:
    """Yield a run's probes block by block, except scikit-learn estimators, which save nothing."""
    model = manifest.model
    for number, block in run.spec.probe_blocks.items():
        if kind_of(block.kind).network is None:
            continue
        names, shape = probe_names(run.block_metrics(number)), site_shape(manifest, block)
        group = ProbeGroup(
            block=block,
            sites_per_layer=len(names) // len(block.layers) if shape else 0,
            names=tuple(names),
            places=tuple(range(len(names))),
            has_logits=not run.block_scores(number)["logits"].has_nulls(),
            shape=layer_shape(model, block),
            layers_without=tuple(
                n for n in range(model.n_layers) if not model.shape_at(block.component, n)
            ),
        )
        weights = {
            name: array.reshape(len(names), *array.shape[max(1, len(shape)) :])
            for name, array in run.weights(number).items()
        }
        yield SavedProbes(group, weights)


@dataclass(frozen=True)
class Scorer:
    """A decision rule together with the probes that it reads."""

    rule: DecisionRule
    probes: list[SavedProbes]

    @classmethod
    def of(cls, rule: DecisionRule, probes: Sequence[SavedProbes]) -> "Scorer":
        return cls(rule, probes_named(probes, rule.inputs))

    @property
    def capture(self) -> CaptureRecipe:
        """The activations that the probes read."""
        return needed_capture([self])

    def scores(
        self, activations: Activations, layers: Sequence[int], answers: Sequence[Answer]
    ) -> np.ndarray:
        """Score answers for reranking. The scores are logits, if the rule has them."""
        return self.rule.ranking(self.values(activations, layers, answers))

    def values(
        self, activations: Activations, layers: Sequence[int], answers: Sequence[Answer] = ()
    ) -> InputValues:
        """Compute the rule's inputs from answers' activations, which were captured at `layers`.

        Each array holds those of the layers that have its component.
        """

        def read(held: list[int], array: ArrayName, wanted: list[int]) -> np.ndarray:
            return as_stored_values(activations[array][:, [held.index(n) for n in wanted]])

        values = answer_scores(token_scores_of(answers))
        for probes in self.probes:
            held = [layer for layer in layers if layer not in probes.group.layers_without]
            values |= probes.values(partial(read, held))
        return values


def token_scores_of(answers: Sequence[Answer]) -> pl.DataFrame:
    """Return the answers' log-probabilities and entropies, as the samples' columns hold them."""
    tokens = [[answer.logprobs for answer in answers], [answer.entropies for answer in answers]]
    columns = {name: schema.SAMPLES[name] for name in schema.TOKEN_SCORES}
    return pl.DataFrame(tokens, columns, orient="col")


def as_stored_values(values: np.ndarray) -> np.ndarray:
    """Round as a store does, since a probe may use a feature that varies only in one bit."""
    return narrowest(values).astype(np.float32)


def needed_capture(scorers: Sequence[Scorer]) -> CaptureRecipe:
    """Return the components, positions and layers that any of these scorers reads."""
    blocks = [probes.group.block for scorer in scorers for probes in scorer.probes]
    return CaptureRecipe(
        components=tuple(sorted({block.component for block in blocks})),
        positions=tuple(
            sorted({name for block in blocks for name in block.array.stored_positions})
        ),
        layers=tuple(sorted({layer for block in blocks for layer in block.layers})),
    )

"""Say which sites a store holds, and in which files: its shards' own, or those of a capture."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from probestack.config.extract import COMPONENTS, POSITIONS
from probestack.errors import ProbestackWarning, StoreError, listed
from probestack.sites import CONTEXT_ATTENTION, CONTRAST, CONTRAST_PAIR, ArrayName
from probestack.store.arrays import Chunk
from probestack.store.captures import Sites, StoredCapture, read_captures
from probestack.store.files import Files
from probestack.store.manifest import Manifest
from probestack.store.recipe import CaptureRecipe, ModelInfo
from probestack.store.shards import ShardCommit

_USUAL_ORDER = *COMPONENTS, *(name for name in POSITIONS if name != CONTRAST), *CONTRAST_PAIR


@dataclass(frozen=True)
class Catalogue:
    """The sites of some shards."""

    files: Files
    manifest: Manifest
    shards: dict[int, ShardCommit]
    """The shards that hold rows, by number."""

    @cached_property
    def captures(self) -> list[StoredCapture]:
        """The captures that were added after extraction, oldest first."""
        return read_captures(self.files, self.manifest, self.shards)

    @cached_property
    def arrays(self) -> Sites:
        """The arrays that every shard has, each with its layers in order."""
        added = (capture.spec.sites for capture in self.captures if not capture.missing)
        return united(self.manifest.arrays, *added)

    @property
    def span(self) -> CaptureRecipe:
        """Every component, position and layer that the store has at some site."""
        own, spanned = self.manifest.recipe.capture, spanning(self.arrays)
        # A layer that extraction was asked for counts, even if it lacks the stored components.
        layers = tuple(sorted({*own.layers, *spanned.layers}))
        return spanned.model_copy(update={"layers": layers})

    @property
    def unfinished(self) -> list[str]:
        """A sentence on each capture of sites that some shards lack."""
        return [self._lack(each) for each in self.captures if each.missing and each.spec.sites]

    def _lack(self, capture: StoredCapture) -> str:
        return (
            f"In {self.files.location}, {len(capture.missing):,} of the {len(self.shards):,} "
            f"shards still lack {describe_sites(capture.spec.sites)}; run `probestack capture` on "
            f"the store to finish that, or `probestack remove --capture {capture.spec.name}` to "
            "give it up."
        )

    def chunks(self, array: ArrayName, layer: int) -> list[Chunk]:
        """Return the chunks of one layer, in the order of their rows."""
        if layer not in self.arrays.get(array, ()):
            self.require(*array, [int(layer)])
        if layer in (own := self.manifest.arrays.get(array, ())):
            return [
                Chunk(shard.folder, array, shard.arrays[str(array)], own.index(layer))
                for shard in self.shards.values()
            ]
        # A site is in two captures only if the older was unfinished, so the newer was read first.
        *_, newest = (each for each in self._holding(array, layer) if not each.missing)
        return [chunk for part in newest.parts.values() for chunk in part.chunks(array, layer)]

    def _holding(self, array: ArrayName, layer: int) -> list[StoredCapture]:
        return [each for each in self.captures if layer in each.spec.sites.get(array, ())]

    def require(self, component: str, position: str, layers: list[int] | None = None) -> list[int]:
        """Return these layers of an array, or else all of its layers. Refuse what is not there."""
        if isinstance(component, str) and isinstance(position, str):
            self._check_captures(ArrayName(component, position), layers)
        self._require("component", component, dict.fromkeys(name for name, _ in self.arrays))
        positions = [array.position for array in self.arrays if array.component == component]
        self._require("position", position, positions, of=component)
        stored = self.arrays[array := ArrayName(component, position)]
        for layer in layers or ():
            if not self.manifest.model.shape_at(component, layer):
                raise StoreError(
                    f"Layer {layer} of the model has no '{component}'; the store has it at "
                    f"{describe_layers(stored)}."
                )
            self._require("layer", layer, stored, of=str(array))
        return list(stored) if layers is None else layers

    def _check_captures(self, array: ArrayName, layers: list[int] | None) -> None:
        """Refuse sites that only some shards have yet, or warn that they will be left out."""
        stored = self.arrays.get(array, ())
        for layer in range(self.manifest.model.n_layers) if layers is None else layers:
            if layer not in stored and (unfinished := self._holding(array, layer)):
                if layers or not stored:
                    raise StoreError(self._lack(unfinished[-1]))
                warnings.warn(self._lack(unfinished[-1]), ProbestackWarning, stacklevel=4)
                return

    def _require(self, what: str, asked: object, stored: Collection[object], of: str = "") -> None:
        if not isinstance(asked, str | int) or asked not in stored:
            # Without captures, all of a store's arrays have the same positions and layers.
            scope = f" for {of}" if of and self.captures else ""
            raise StoreError(
                f"The store {self.files.location} has no {what} {asked!r:.60}; "
                f"it has {listed(stored, most=130)}{scope}."
            )


def united(*collections: Sites) -> Sites:
    """Return the sites that any of these has, with components and positions in the usual order."""
    arrays = dict.fromkeys(array for sites in collections for array in sites)
    return {
        array: tuple(sorted({layer for sites in collections for layer in sites.get(array, ())}))
        for array in sorted(arrays, key=lambda array: tuple(map(_rank, array)))
    }


def without(sites: Sites, others: Sites) -> Sites:
    """Return the sites that are not among the others."""
    return {
        array: rest
        for array, layers in sites.items()
        if (rest := tuple(layer for layer in layers if layer not in others.get(array, ())))
    }


def spanning(sites: Sites) -> CaptureRecipe:
    """Return the fewest components, positions and layers whose combinations cover these sites.

    `context_attention` keeps its own layers, since it is small and is often held at many more.
    """
    of_context = {array: sites[array] for array in sites if array.component == CONTEXT_ATTENTION}
    layers = _layers_in(without(sites, of_context) or sites)
    own = _layers_in(of_context) or layers
    return CaptureRecipe(
        components=tuple(sorted(dict.fromkeys(array.component for array in sites), key=_rank)),
        positions=tuple(sorted(dict.fromkeys(array.position for array in sites), key=_rank)),
        layers=layers,
        component_layers={} if own == layers else {CONTEXT_ATTENTION: own},
    )


def _layers_in(sites: Sites) -> tuple[int, ...]:
    return tuple(sorted({layer for layers in sites.values() for layer in layers}))


def _rank(name: str) -> int:
    """Return a component's or a position's place in the usual order. Unknown ones come last."""
    return _USUAL_ORDER.index(name) if name in _USUAL_ORDER else len(_USUAL_ORDER)


def describe_sites(sites: Sites) -> str:
    """List arrays with their layers, as in `mlp/last, mlp/max at layers 0-5 and ...`."""
    by_layers: dict[tuple[int, ...], list[ArrayName]] = {}
    for array, layers in sites.items():
        by_layers.setdefault(layers, []).append(array)
    return " and ".join(
        f"{listed(arrays, most=30)} at {describe_layers(layers)}"
        for layers, arrays in by_layers.items()
    )


def layers_by_shape(
    model: ModelInfo, component: str, layers: Iterable[int]
) -> dict[tuple[int, ...], list[int]]:
    """Group the layers that have a component by its shape there."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for layer in layers:
        if shape := model.shape_at(component, layer):
            groups.setdefault(shape, []).append(layer)
    return groups


def shape_text(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def describe_shapes(groups: Mapping[tuple[int, ...], Sequence[int]]) -> str:
    """Describe the result of `layers_by_shape`, as in `4 x 8 at layers 0-2; 2 x 8 at layer 3`."""
    return "; ".join(f"{shape_text(s)} at {describe_layers(found)}" for s, found in groups.items())


def describe_layers(layers: Iterable[int]) -> str:
    """Name some layers in the way that `--layers` takes them, as in `layers 0-2,5`."""
    ordered = sorted(set(layers))
    runs = ([n for _, n in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0]))
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layer{'s' * (len(ordered) > 1)} {','.join(spans)}"

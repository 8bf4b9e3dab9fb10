"""Say which sites a store holds, and in which files."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from probestack.errors import StoreError, listed
from probestack.sites import ArrayName
from probestack.store.arrays import Chunk
from probestack.store.files import Files
from probestack.store.manifest import Manifest
from probestack.store.recipe import ModelInfo
from probestack.store.shards import ShardCommit


@dataclass(frozen=True)
class Catalogue:
    """The sites of some shards."""

    files: Files
    manifest: Manifest
    shards: dict[int, ShardCommit]
    """The shards that hold rows, by number."""

    @cached_property
    def arrays(self) -> dict[ArrayName, tuple[int, ...]]:
        """The arrays that every shard has, each with its layers in order."""
        return self.manifest.arrays

    def chunks(self, array: ArrayName, layer: int) -> list[Chunk]:
        """Return the chunks of one layer, in the order of their rows."""
        place = self.arrays[array].index(layer)
        return [
            Chunk(shard.folder, array, shard.arrays[str(array)], place)
            for shard in self.shards.values()
        ]

    def require(self, component: str, position: str, layers: list[int] | None = None) -> list[int]:
        """Return these layers of an array, or else all of its layers. Refuse what is not there."""
        self._require("component", component, dict.fromkeys(name for name, _ in self.arrays))
        self._require("position", position, [p for name, p in self.arrays if name == component])
        stored = self.arrays[ArrayName(component, position)]
        for layer in layers or ():
            if not self.manifest.model.shape_at(component, layer):
                raise StoreError(
                    f"Layer {layer} of the model has no '{component}'; the store has it at "
                    f"{describe_layers(stored)}."
                )
            self._require("layer", layer, stored)
        return list(stored) if layers is None else layers

    def _require(self, what: str, asked: object, stored: Collection[object]) -> None:
        if not isinstance(asked, str | int) or asked not in stored:
            raise StoreError(
                f"The store {self.files.location} has no {what} {asked!r:.60}; "
                f"it has {listed(stored, most=130)}."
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

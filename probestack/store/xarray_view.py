"""Build a lazy xarray view of one array, with a Dask chunk for each shard and layer."""

from dataclasses import dataclass
from functools import lru_cache

import dask.array as da
import numpy as np
import polars as pl
import xarray as xr

from probestack.sites import TOKENS, ArrayName
from probestack.store.arrays import dimension_names
from probestack.store.files import files_at
from probestack.store.shards import ShardCommit, Slice, read_slice
from probestack.store.snapshot import Snapshot

_connect = lru_cache(maxsize=8)(files_at)


@dataclass(frozen=True)
class _ChunkReader:
    """A reader of chunks. It holds a location, not a connection, so Dask workers can receive it."""

    location: str
    shards: list[ShardCommit]
    array: ArrayName
    features: tuple[int, ...]

    def __call__(self, block_id: tuple[int, ...]) -> np.ndarray:
        shard, layer = block_id[:2]
        wanted = Slice(self.array, [layer], heads=None, rows=None)
        shards = self.shards[shard : shard + 1]
        return read_slice(_connect(self.location), shards, wanted, self.features)


def lazy_view(
    snapshot: Snapshot, component: str, position: str, labels: str | None
) -> xr.DataArray:
    name, features = ArrayName(component, position), snapshot.manifest.model.shapes[component]
    layers = snapshot.manifest.recipe.capture.layers
    lengths = tuple(shard.arrays[str(name)].shape[0] for shard in snapshot.shards) or (0,)
    data = da.map_blocks(
        _ChunkReader(snapshot.files.location, snapshot.shards, name, features),
        chunks=(lengths, (1,) * len(layers), *((size,) for size in features)),
        meta=np.empty((0,) * (2 + len(features)), np.float32),
    )
    dimensions = dimension_names(name)
    # Labels are floats, so that a row without a verdict can be NaN.
    rows = snapshot.labelled(labels).select("id", "draw", "split", pl.col("hallucinated") * 1.0)
    rows = rows.gather_every(snapshot.array_stride)
    repeats = snapshot.answer_lengths if position == TOKENS else 1
    coordinates = {
        column.name: (dimensions[0], column.to_numpy().repeat(repeats)) for column in rows.collect()
    }
    coordinates["layer"] = ("layer", np.array(layers))
    if "head" in dimensions:
        coordinates["head"] = ("head", np.arange(features[0]))
    return xr.DataArray(data, coordinates, dimensions, name=f"{component}_{position}")

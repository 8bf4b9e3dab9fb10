"""Build a lazy xarray view of one array, with a Dask chunk for each shard and layer."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import dask.array as da
import numpy as np
import polars as pl
import xarray as xr

from probestack.sites import TOKENS, ArrayName
from probestack.store.arrays import Chunk, dimension_names, read_slice, unpadded
from probestack.store.files import files_at
from probestack.store.snapshot import Snapshot

_connect = lru_cache(maxsize=8)(files_at)


@dataclass(frozen=True)
class _ChunkReader:
    """A reader of chunks. It holds a location, not a connection, so Dask workers can receive it."""

    location: str
    chunks: list[list[Chunk]]
    """The stored chunks of each layer."""
    shapes: list[tuple[int, ...]]
    """Each layer's own shape."""
    stored_shape: tuple[int, ...]

    def __call__(self, block_info: dict[None, Any]) -> np.ndarray:
        (first, end), (layer, _) = block_info[None]["array-location"][:2]
        files, rows = _connect(self.location), np.arange(first, end)
        values = read_slice(files, [self.chunks[layer]], self.stored_shape, rows)
        if (shape := self.shapes[layer]) == self.stored_shape:
            return values
        block = np.full(block_info[None]["chunk-shape"], np.nan, np.float32)
        unpadded(block, shape)[...] = unpadded(values, shape)
        return block


def lazy_view(
    snapshot: Snapshot, name: ArrayName, layers: list[int], labels: str | None
) -> xr.DataArray:
    model, (component, position) = snapshot.manifest.model, name
    shapes = [model.shape_at(component, layer) or () for layer in layers]
    features = tuple(map(max, zip(*shapes, strict=True)))
    chunks = [snapshot.catalogue.chunks(name, layer) for layer in layers]
    lengths = tuple(snapshot.array_lengths(position).tolist()) or (0,)
    data = da.map_blocks(
        _ChunkReader(snapshot.files.location, chunks, shapes, model.shapes[component]),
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

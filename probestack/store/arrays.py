"""Store activations as Zarr, with a file for each array and a checksummed chunk for each layer."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from typing_extensions import TypedDict

from probestack.sites import TOKENS, WITH_HEADS, ArrayName
from probestack.store.commits import Attempt
from probestack.store.files import Files
from probestack.store.records import damaged, read_committed

STORED_BYTES = 2
"""The usual size of one value on disk, for estimates."""
GROUP = "activations.zarr"
_CHECKSUM_BYTES = 4
_READING_THREADS = 8
_EVERY_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


class ArrayEntry(TypedDict):
    """The offsets and checksums of an array's chunks, so that one read fetches and checks each."""

    dtype: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    crc32c: tuple[int, ...]


def dimension_names(array: ArrayName) -> tuple[str, ...]:
    features = ("head", "head_feature") if array.component in WITH_HEADS else ("feature",)
    return ("token" if array.position == TOKENS else "row", "layer", *features)


def narrowest(values: np.ndarray) -> np.ndarray:
    """Convert values to float16, or to float32 if float16 would overflow."""
    peak = max(values.max(initial=0), -values.min(initial=0))
    if not np.isfinite(peak):
        raise FloatingPointError("activations are not finite")
    return values.astype("<f2" if peak <= np.finfo(np.float16).max else "<f4")


def lossless(values: np.ndarray) -> np.ndarray:
    """Convert float32 values to float16 only if that changes none of them."""
    narrow = narrowest(values)
    return narrow if np.array_equal(narrow, values) else values


def write_arrays(
    attempt: Attempt,
    activations: Mapping[ArrayName, np.ndarray],
    answer_lengths: np.ndarray,
    folder: str = "",
    narrow: Callable[[np.ndarray], np.ndarray] = narrowest,
) -> dict[str, ArrayEntry]:
    """Write activations to a folder of an attempt, and return the entry of each array by name."""
    import zarr

    root = posixpath.join(folder, GROUP)
    pending: dict[str, Any] = {}
    group = zarr.create_group(pending)
    if any(array.position == TOKENS for array in activations):
        offsets = np.concatenate([[0], np.cumsum(answer_lengths)]).astype("<i8")
        _add_array(group, "token_offsets", offsets, ("boundary",))
    entries = {}
    for array, values in activations.items():
        name, stored = str(array), narrow(values)
        _add_array(group, name, stored, dimension_names(array))
        shard = pending.get(_file_of(name, stored.ndim))
        entries[name] = _locate_chunks(stored, None if shard is None else shard.as_numpy_array())
        # Each array is written at once, so that only one is in memory twice.
        for path in list(pending):
            if not path.endswith("zarr.json"):
                attempt.write(f"{root}/{path}", memoryview(pending.pop(path).as_numpy_array()))
    for path, metadata in pending.items():
        attempt.write(f"{root}/{path}", metadata.to_bytes())
    return entries


def _add_array(group: Any, name: str, values: np.ndarray, dimensions: tuple[str, ...]) -> None:
    from zarr.codecs import Crc32cCodec

    shard_shape = [max(1, size) for size in values.shape]
    array = group.create_array(
        name,
        shape=values.shape,
        dtype=values.dtype,
        shards=shard_shape,
        chunks=[
            1 if dim == "layer" else size for dim, size in zip(dimensions, shard_shape, strict=True)
        ],
        compressors=[Crc32cCodec()],
        # Other readers see a lost file as the fill value. NaN is never stored, so it stands out.
        fill_value=np.nan if values.dtype.kind == "f" else -1,
        dimension_names=dimensions,
        chunk_key_encoding={"name": "default", "separator": "."},
        config={"write_empty_chunks": True},
    )
    if values.size:
        array[...] = values


def _file_of(name: str, n_dimensions: int) -> str:
    return f"{name}/c" + ".0" * n_dimensions


def _locate_chunks(values: np.ndarray, shard: np.ndarray | None) -> ArrayEntry:
    """Find the offset and checksum of each chunk in a Zarr shard.

    Zarr's index is at the end of the file. It holds the (offset, length) of each chunk, followed by
    a checksum of its own.
    """
    offsets, checksums = [], []
    if shard is not None:
        index = shard[-_CHECKSUM_BYTES - 16 * values.shape[1] : -_CHECKSUM_BYTES].tobytes()
        for offset, length in np.frombuffer(index, "<u8").reshape(-1, 2).tolist():
            offsets.append(offset)
            end = offset + length
            checksums.append(int.from_bytes(shard[end - _CHECKSUM_BYTES : end].tobytes(), "little"))
    return ArrayEntry(
        dtype=values.dtype.name, shape=values.shape, offsets=tuple(offsets), crc32c=tuple(checksums)
    )


class Chunk(NamedTuple):
    """One layer of one stored array, which is the unit of reading."""

    folder: str
    array: ArrayName
    entry: ArrayEntry
    place: int
    """The index among that array's layers, which need not be the model's layer number."""

    @property
    def n_rows(self) -> int:
        return self.entry["shape"][0]

    def read(self, files: Files) -> np.ndarray:
        """Read the values, with shape (row, *features), in their stored dtype."""
        entry = self.entry
        path = f"{self.folder}/{GROUP}/{_file_of(str(self.array), len(entry['shape']))}"
        dtype = np.dtype(entry["dtype"]).newbyteorder("<")
        shape = (self.n_rows, *entry["shape"][2:])
        length = prod(shape) * dtype.itemsize
        data = read_committed(files, path, entry["offsets"][self.place], length)
        if len(data) != length:
            raise damaged(files, path, "is cut short")
        if google_crc32c.value(data) != entry["crc32c"][self.place]:
            raise damaged(files, path, "does not match its checksum")
        return np.frombuffer(data, dtype).reshape(shape)


def read_slice(
    files: Files,
    layers: Sequence[Sequence[Chunk]],
    features: tuple[int, ...],
    rows: np.ndarray,
    heads: Sequence[int] | None = None,
    keep_half: bool = False,
) -> np.ndarray:
    """Read a slice as float32 of shape (row, layer, *features), with only the wanted heads.

    Each layer is given as its chunks in the order of their rows, and `rows` are distinct indices
    that count through all of those. With `keep_half`, the slice is float16 if all its chunks are.
    """
    if heads is not None:
        features = (len(heads), *features[1:])
    is_half = keep_half and all(
        each.entry["dtype"] == "float16" for some in layers for each in some
    )
    result = np.empty((len(rows), len(layers), *features), np.float16 if is_half else np.float32)
    order = np.argsort(rows, kind="stable")
    rows = rows[order]

    def fill(task: tuple[int, int, Chunk, slice]) -> None:
        start, layer, chunk, span = task
        values = chunk.read(files)
        if heads is not None:
            values = values.take(heads, axis=1)
        if span.stop - span.start < len(values):
            values = values[rows[span] - start]
        _widen(values, result[span, layer])

    tasks = []
    for layer, chunks in enumerate(layers):
        starts = [0, *accumulate(chunk.n_rows for chunk in chunks)]
        spans = pairwise(np.searchsorted(rows, starts).tolist())
        for start, chunk, (first, end) in zip(starts, chunks, spans, strict=False):
            if first < end:
                tasks.append((start, layer, chunk, slice(first, end)))
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        # In this order the reads of one file come together.
        list(pool.map(fill, sorted(tasks, key=itemgetter(0))))
    return result if (order[:-1] < order[1:]).all() else result[np.argsort(order)]


def unpadded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a view in which the last axes are cut to a layer's own shape."""
    index: tuple[Any, ...] = (..., *map(slice, shape))
    return values[index]


def _widen(values: np.ndarray, out: np.ndarray) -> None:
    if values.dtype == np.float16 and out.dtype == np.float32:
        # A look-up is several times as fast as numpy's conversion, which is done in software.
        _EVERY_FLOAT16.take(values.view(np.uint16), out=out, mode="wrap")
    else:
        out[...] = values

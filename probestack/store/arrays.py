"""Store activations as Zarr, with a file for each array and a checksummed chunk for each layer."""

from math import prod
from typing import Any

import google_crc32c
import numpy as np

from probestack.sites import TOKENS, Activations, ArrayName
from probestack.store.commits import Attempt
from probestack.store.files import Files
from probestack.store.records import StoredFields, damaged, read_committed

GROUP = "activations.zarr"
_CHECKSUM_BYTES = 4


class ArrayEntry(StoredFields):
    """The offsets and checksums of an array's chunks, so that one read fetches and checks each."""

    dtype: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    crc32c: tuple[int, ...]


def dimension_names(array: ArrayName) -> tuple[str, ...]:
    features = ("head", "head_feature") if array.component == "attention" else ("feature",)
    return ("token" if array.position == TOKENS else "row", "layer", *features)


def write_arrays(
    attempt: Attempt, activations: Activations, answer_lengths: np.ndarray
) -> dict[str, ArrayEntry]:
    """Write a shard's activations to an attempt, and return the entry of each array by name."""
    import zarr

    pending: dict[str, Any] = {}
    group = zarr.create_group(pending)
    if any(array.position == TOKENS for array in activations):
        offsets = np.concatenate([[0], np.cumsum(answer_lengths)]).astype("<i8")
        _add_array(group, "token_offsets", offsets, ("boundary",))
    entries = {}
    for array, values in activations.items():
        name, stored = str(array), narrowest(values)
        _add_array(group, name, stored, dimension_names(array))
        shard = pending.get(_file_of(name, stored.ndim))
        entries[name] = _locate_chunks(stored, None if shard is None else shard.as_numpy_array())
        # Each array is written at once, so that only one is in memory twice.
        for path in list(pending):
            if not path.endswith("zarr.json"):
                attempt.write(f"{GROUP}/{path}", memoryview(pending.pop(path).as_numpy_array()))
    for path, metadata in pending.items():
        attempt.write(f"{GROUP}/{path}", metadata.to_bytes())
    return entries


def narrowest(values: np.ndarray) -> np.ndarray:
    """Convert values to float16, or to float32 if float16 would overflow."""
    peak = max(values.max(initial=0), -values.min(initial=0))
    if not np.isfinite(peak):
        raise FloatingPointError("activations are not finite")
    return values.astype("<f2" if peak <= np.finfo(np.float16).max else "<f4")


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


def read_chunk(files: Files, folder: str, name: str, entry: ArrayEntry, index: int) -> np.ndarray:
    """Read one layer of one shard, with shape (row, *features), in its stored dtype."""
    path = f"{folder}/{GROUP}/{_file_of(name, len(entry.shape))}"
    dtype = np.dtype(entry.dtype).newbyteorder("<")
    shape = (entry.shape[0], *entry.shape[2:])
    length = prod(shape) * dtype.itemsize
    data = read_committed(files, path, entry.offsets[index], length)
    if len(data) != length:
        raise damaged(files, path, "is cut short")
    if google_crc32c.value(data) != entry.crc32c[index]:
        raise damaged(files, path, "does not match its checksum")
    return np.frombuffer(data, dtype).reshape(shape)

"""Reading slices of activations across shards, touching only the chunks that they need."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from probestack.store.arrays import read_chunk
from probestack.store.files import Files
from probestack.store.shards import ShardCommit

_READING_THREADS = 8
_EVERY_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@dataclass(frozen=True)
class Slice:
    array: str
    """`<component>/<position>`"""
    layer_indices: Sequence[int]
    """Places among the stored layers."""
    heads: Sequence[int] | None
    rows: np.ndarray | None
    """Distinct places along the first axis, over all shards; None for all."""


def read_slice(
    files: Files, shards: Sequence[ShardCommit], wanted: Slice, features: tuple[int, ...]
) -> np.ndarray:
    """Returns float32 (row, layer, *features), with only the wanted heads."""
    starts = np.cumsum([0, *(shard.arrays[wanted.array].shape[0] for shard in shards)])
    rows = np.arange(starts[-1]) if wanted.rows is None else wanted.rows
    if wanted.heads is not None:
        features = (len(wanted.heads), *features[1:])
    result = np.empty((len(rows), len(wanted.layer_indices), *features), np.float32)
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    spans = [slice(*span) for span in pairwise(np.searchsorted(rows, starts))]

    def fill(task: tuple[int, int]) -> None:
        number, place = task
        shard, span = shards[number], spans[number]
        entry = shard.arrays[wanted.array]
        chunk = read_chunk(files, shard.folder, wanted.array, entry, wanted.layer_indices[place])
        if wanted.heads is not None:
            chunk = chunk.take(wanted.heads, axis=1)
        if span.stop - span.start < len(chunk):
            chunk = chunk[rows[span] - starts[number]]
        _widen(chunk, result[span, place])

    needed = [number for number, span in enumerate(spans) if span.stop > span.start]
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        list(pool.map(fill, product(needed, range(len(wanted.layer_indices)))))
    return result if (order[:-1] < order[1:]).all() else result[np.argsort(order)]


def _widen(chunk: np.ndarray, out: np.ndarray) -> None:
    if chunk.dtype == np.float16:
        # A look-up is several times as fast as numpy's conversion, which is done in software.
        _EVERY_FLOAT16.take(chunk.view(np.uint16), out=out, mode="wrap")
    else:
        out[...] = chunk

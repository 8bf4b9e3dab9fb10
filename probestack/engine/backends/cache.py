"""Keep the keys and values of the rows being decoded, in memory that follows their lengths.

Rows of similar length share a pool, which is a rectangle that attention reads in place. A row moves
to the next pool when it outgrows its own, so one long row never widens the slots of short ones.
"""

import mmap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from probestack.engine.backends.inspection import AttentionLayer

_SHORTEST_POOL = 64
_FEWEST_SLOT_TOKENS = 1024
"""A pool has room for at least this many tokens, so that a small one is not resized often."""

_RESERVE_FACTOR, _MAX_RESERVED_BYTES = 16, 2**31
"""On a CPU, memory costs nothing until it is touched, so a pool reserves room to grow in place."""


class Place(NamedTuple):
    """The place of one row's keys and values."""

    pool: int
    """The number of tokens that each slot of its pool holds."""
    slot: int


class _Move(NamedTuple):
    """A row that goes from one slot to another."""

    source: int
    target: int
    n_tokens: int


def pool_for(n_tokens: int) -> int:
    """Round a length up to that of a pool: 64, 128, 192, 256, 384, 512, 768 and so on."""
    unit = max(_SHORTEST_POOL, 2 ** ((n_tokens - 1).bit_length() - 2))
    return -(-n_tokens // unit) * unit


class PooledCache:
    """The pools of one batch. In each, the running rows fill the first slots, without gaps."""

    def __init__(self, layers: Iterable[AttentionLayer]) -> None:
        # Layers of one shape on one device share a tensor, so that a row moves in one copy.
        alike = defaultdict(list)
        for layer in layers:
            alike[layer.n_kv_heads, layer.width, layer.dtype, layer.device].append(layer)
        self._groups = list(alike.values())
        self._index_of = {
            layer.number: (group, index)
            for group, members in enumerate(self._groups)
            for index, layer in enumerate(members)
        }
        self._pools: dict[int, list[Tensor]] = {}
        """For each pool and group of layers, (layer, slot, kv_head, token, feature)."""
        self._reserved: dict[int, list[Tensor]] = {}
        """The tensors whose first slots the pools are."""
        self.places: list[Place] = []
        """Where each row of the batch is. Rows that continue from one row share its place."""

    @property
    def n_bytes(self) -> int:
        return sum(tensor.nbytes for pool in self._pools.values() for tensor in pool)

    def of_layer(self, pool: int, layer: AttentionLayer) -> Tensor:
        """Return a layer's keys and values side by side, as (slot, kv_head, token, feature)."""
        group, index = self._index_of[layer.number]
        return self._pools[pool][group][index]

    def arrange(self, running: Sequence[int], new: Sequence[int]) -> None:
        """Give every row a slot of its own. The arguments are the rows' lengths after this step."""
        targets = _compacted(self.places, [pool_for(n_tokens) for n_tokens in running])
        counts = defaultdict[int, int](int)
        for target in targets:
            counts[target.pool] += 1
        moves = defaultdict(list)
        for source, target, n_tokens in zip(self.places, targets, running, strict=True):
            if source != target:
                moves[source.pool, target.pool].append(_Move(source.slot, target.slot, n_tokens))
        # Every moving row is read before any slot is overwritten or freed.
        moving = {pools: self._take(pools[0], rows) for pools, rows in moves.items()}
        for pool in map(pool_for, new):
            targets.append(Place(pool, counts[pool]))
            counts[pool] += 1
        for pool in sorted(self._pools.keys() | counts.keys()):
            self._resize(pool, counts[pool], max(running, default=0))
        for (source_pool, pool), rows in moving.items():
            slots = torch.tensor([move.target for move in moves[source_pool, pool]])
            for tensor, taken in zip(self._pools[pool], rows, strict=True):
                tensor[:, :, :, : taken.shape[3]].index_copy_(1, slots.to(tensor.device), taken)
        self.places = targets

    def _take(self, pool: int, moves: Sequence[_Move]) -> list[Tensor]:
        """Copy out the slots of moving rows, as far as the longest of them is filled."""
        n_tokens = max(move.n_tokens for move in moves)
        return [
            torch.stack([tensor[:, move.source, :, :n_tokens] for move in moves], 1)
            for tensor in self._pools[pool]
        ]

    def _resize(self, pool: int, n_rows: int, n_tokens: int) -> None:
        """Make room for the rows with some to spare, and give back what is mostly unused.

        No row has more than `n_tokens` tokens to keep.
        """
        old = self._pools.get(pool)
        n_slots = old[0].shape[1] if old else 0
        fewest = max(1, _FEWEST_SLOT_TOKENS // pool)
        if not n_rows:
            self._pools.pop(pool, None)
            self._reserved.pop(pool, None)
        elif n_rows > n_slots or n_slots > 4 * max(n_rows, fewest):
            wanted = max(fewest, n_rows + n_rows // 2)
            if not old or not n_slots < wanted <= min(t.shape[1] for t in self._reserved[pool]):
                self._reserved[pool] = [_zeros(layers, wanted, pool) for layers in self._groups]
                n_kept = min(n_rows, n_slots)
                for reserved, tensor in zip(self._reserved[pool], old or (), strict=False):
                    reserved[:, :n_kept, :, :n_tokens] = tensor[:, :n_kept, :, :n_tokens]
            self._pools[pool] = [reserved[:, :wanted] for reserved in self._reserved[pool]]


def _zeros(layers: Sequence[AttentionLayer], n_slots: int, n_tokens: int) -> Tensor:
    """Allocate at least so many slots. A NaN in unused memory would survive a weight of zero."""
    first = layers[0]
    slot = first.n_kv_heads, n_tokens, first.width
    if first.device.type != "cpu":
        return torch.zeros(len(layers), n_slots, *slot, dtype=first.dtype, device=first.device)
    slot_bytes = len(layers) * prod(slot) * first.dtype.itemsize
    n_slots = max(n_slots, min(_RESERVE_FACTOR * n_slots, _MAX_RESERVED_BYTES // slot_bytes))
    memory = torch.frombuffer(_untouched_zeros(n_slots * slot_bytes), dtype=first.dtype)
    return memory.view(len(layers), n_slots, *slot)


def _untouched_zeros(n_bytes: int) -> mmap.mmap:
    """Map memory whose pages the operating system clears one by one, at their first use."""
    try:
        return mmap.mmap(-1, n_bytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(error) from None


def _compacted(sources: Sequence[Place], pools: Sequence[int]) -> list[Place]:
    """Give each row one of the first slots of its pool. A row stays where it is if it can."""
    rows_of = defaultdict(list)
    for row, pool in enumerate(pools):
        rows_of[pool].append(row)
    targets = {}
    for pool, rows in rows_of.items():
        free, homeless = set(range(len(rows))), []
        for row in rows:
            if sources[row].pool == pool and sources[row].slot in free:
                targets[row] = sources[row]
                free.remove(sources[row].slot)
            else:
                homeless.append(row)
        targets |= {row: Place(pool, slot) for row, slot in zip(homeless, free, strict=True)}
    return [targets[row] for row in range(len(pools))]

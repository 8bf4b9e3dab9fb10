"""Work out, once for all layers of a packed pass, which keys each of its queries attends to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from probestack.engine.backends.cache import Place
from probestack.engine.backends.packing import Packed, rectangle

MASKED = -1e30
"""The bias of a hidden key. It is finite, so a part that hides all gets no weight, and not NaN."""

QUERY_BLOCK = 256
"""The most queries of one row that are scored at once, which bounds a long prompt's memory."""

_PREFIX_QUERIES = 512
"""The most queries that are scored against the prefix at once."""

_SHORT_BLOCK = 64
"""Up to this length, padding a block costs less than scoring two blocks would."""

_MAX_BLOCK_SCORES = 2**21
"""The most scores for each head that a block of several rows has."""

_MAX_KEPT_BIAS = 2**18


@dataclass(frozen=True)
class QueryBlock:
    """The queries of several rows, padded to a rectangle and scored together."""

    queries: Tensor
    """Indices into the packed sequence, as (row, query). A short row repeats its last token."""
    offsets: Tensor
    """Each query's position among the keys, as (row, query)."""
    n_keys: int
    keys: Tensor | None = None
    """The keys' indices into the packed sequence, as (row, key), unless they are in a cache."""
    attends_to_prefix: bool = False
    _biases: dict[int | None, Tensor] = field(default_factory=dict)

    def bias(self, window: int | None) -> Tensor | None:
        """Return what hides later keys, and those outside the window, as (row, 1, query, key)."""
        if self.attends_to_prefix and window is None:
            return None
        if (bias := self._biases.get(window)) is None:
            keys = torch.arange(self.n_keys, device=self.offsets.device)
            distance = self.offsets[:, None, :, None] - keys
            hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
            bias = hidden.float().mul_(MASKED)
            if bias.numel() <= _MAX_KEPT_BIAS:
                self._biases[window] = bias
        return bias


@dataclass(frozen=True)
class CacheWrite:
    """The tokens that go into one pool. A shared token is cached in each of its rows' slots."""

    tokens: Tensor
    slots: Tensor
    offsets: Tensor


class Layout:
    """The indices of one packed pass, on one device."""

    def __init__(
        self, packed: Packed, places: Sequence[Place], n_prefix: int, device: torch.device
    ) -> None:
        """`places` has every row's place in the cache, or is empty if nothing is to be cached."""
        self._device, self._offsets, self._n_prefix = device, np.array(packed.offsets), n_prefix
        self.writes = dict(self._writes(packed, places))
        running, new = dict(_running_rows(places[: packed.n_running])), list(_new_rows(packed))
        self.cached_blocks = {pool: self._block(queries) for pool, queries in running.items()}
        """For each pool, the running rows in the order of their slots."""
        self.new_blocks = [self._block(queries, keys) for queries, keys in new]
        """The new rows, whose keys are in the pass."""
        blocks = [*running.values(), *(queries for queries, _ in new)]
        tokens = np.unique(np.concatenate([np.empty(0, np.int64), *blocks], axis=None))
        starts = range(0, len(tokens) if n_prefix else 0, _PREFIX_QUERIES)
        self.prefix_blocks = [self.prefix_block(tokens[n : n + _PREFIX_QUERIES]) for n in starts]
        """All the queries of those blocks again, for the keys of the prefix."""
        self.positions = self._tensor(self._offsets + n_prefix)

    def prefix_block(self, tokens: np.ndarray) -> QueryBlock:
        """Return the block, of one row, in which these tokens attend to the prefix."""
        queries, offsets = tokens[None], self._offsets[tokens[None]] + self._n_prefix
        return QueryBlock(
            self._tensor(queries), self._tensor(offsets), self._n_prefix, attends_to_prefix=True
        )

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def _block(self, queries: np.ndarray, keys: np.ndarray | None = None) -> QueryBlock:
        offsets = self._offsets[queries]
        n_keys, indices = int(offsets.max()) + 1, None if keys is None else self._tensor(keys)
        return QueryBlock(self._tensor(queries), self._tensor(offsets), n_keys, indices)

    def _writes(self, packed: Packed, places: Sequence[Place]) -> Iterator[tuple[int, CacheWrite]]:
        rows = [*([token] for token in range(packed.n_running)), *packed.indices]
        tokens, slots = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        for place, indices in zip(places, rows, strict=False):
            tokens[place.pool] += indices
            slots[place.pool] += [place.slot] * len(indices)
        for pool, indices in tokens.items():
            entries = np.array([indices, slots[pool], self._offsets[indices]])
            yield pool, CacheWrite(*self._tensor(entries))


def _running_rows(places: Sequence[Place]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each pool with the newest tokens of its rows, in the order of their slots."""
    tokens = defaultdict(list)
    for token, place in sorted(enumerate(places), key=lambda each: each[1]):
        tokens[place.pool].append([token])
    return ((pool, np.array(rows)) for pool, rows in tokens.items())


def _new_rows(packed: Packed) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the queries and the keys of blocks. A borrowed token is a query of its first row only.

    The rows of a block are within a factor of two in their numbers of queries and of keys.
    """
    blocks = defaultdict(list)
    for indices, n_borrowed in zip(packed.indices, packed.n_borrowed, strict=True):
        for start in range(n_borrowed, len(indices), QUERY_BLOCK):
            stop = min(start + QUERY_BLOCK, len(indices))
            n_keys, n_queries = (max(n, _SHORT_BLOCK) - 1 for n in (stop, stop - start))
            chunk = start // QUERY_BLOCK, n_keys.bit_length(), n_queries.bit_length()
            blocks[chunk].append((indices[start:stop], indices[:stop]))
    for rows in blocks.values():
        n_queries, n_keys = (max(map(len, each)) for each in zip(*rows, strict=True))
        n_rows = max(1, _MAX_BLOCK_SCORES // (max(n_queries, _SHORT_BLOCK) * n_keys))
        for first in range(0, len(rows), n_rows):
            queries, keys = zip(*rows[first : first + n_rows], strict=True)
            yield rectangle(queries), rectangle(keys)

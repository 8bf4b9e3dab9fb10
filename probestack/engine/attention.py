"""Attention over one copy of the shared prefix and a preallocated cache of each row's own tokens.

The model sees a step's tokens packed into one sequence, with no padding and with explicit
positions. It hands queries, keys and values to `attend`, which keeps the rows apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from probestack.engine.packing import Packed
from probestack.models.architectures import Architecture

# Queries scored at once, of each row or against the prefix: a bound on a long prompt's memory.
_QUERY_BLOCK = 512


def register_attention() -> str:
    """Make `attend` known to transformers, and return the name to load models with."""
    AttentionInterface.register("probestack", attend)
    return "probestack"


class Cache:
    """Keys and values of the rows being decoded. Live rows fill the first slots, without gaps."""

    def __init__(self, shape: Architecture, n_slots: int, n_tokens: int, like: Tensor) -> None:
        # (layer, key or value, slot, kv_head, token, feature). Zeros, because a masked NaN is NaN.
        self.data = like.new_zeros(
            shape.n_layers, 2, n_slots, shape.n_kv_heads, n_tokens, shape.head_size
        )

    def move(self, source: int, target: int, n_tokens: int) -> None:
        self.data[:, :, target, :, :n_tokens] = self.data[:, :, source, :, :n_tokens]


@dataclass(frozen=True)
class _Group:
    """Queries of neighbouring slots, padded to a rectangle and scored together."""

    slots: slice
    tokens: Tensor
    """(row, query): places in the packed sequence. A short row repeats its last token."""
    offsets: Tensor
    """(row, 1, query, 1, 1): each query's place among its row's own tokens."""
    n_keys: int


class Step:
    """Where each token of one forward pass belongs.

    The first `n_continued` slots are each fed one more token. The slots after those are new, and
    are fed whole prompts.
    """

    def __init__(
        self, cache: Cache, prefix: Tensor | None, packed: Packed, n_continued: int
    ) -> None:
        self.cache = cache
        self.prefix = prefix  # (layer, key or value, kv_head, token, feature)
        self.n_continued = n_continued
        self._offsets = self._tensor(packed.offsets)
        self.positions = self._offsets + (0 if prefix is None else prefix.shape[3])
        self.last_tokens_on_host = torch.tensor([places[-1] for places in packed.places])
        self.last_tokens = self.last_tokens_on_host.to(cache.data.device)

        # One entry for each token of each row: a shared token is cached in all its rows' slots.
        lengths = [len(places) for places in packed.places]
        self.slots = self._tensor([slot for slot, n in enumerate(lengths) for _ in range(n)])
        self.tokens = self._tensor([place for places in packed.places for place in places])
        self.offsets = self._offsets[self.tokens]
        ends = self._tensor(list(accumulate(lengths)))
        self._first_entries, self._last_entries = ends - self._tensor(lengths), ends - 1

        cached = packed.offsets[:n_continued]
        longest = max(lengths[n_continued:], default=0)
        new = slice(len(cached), len(lengths))
        self.prompt_tokens = self._tokens_of(new, range(longest))
        self.groups = (
            [self._group(slice(0, len(cached)), range(1), max(cached) + 1)] if cached else []
        )
        for start in range(0, longest, _QUERY_BLOCK):
            stop = min(start + _QUERY_BLOCK, longest)
            self.groups.append(self._group(new, range(start, stop), stop))
        self.unpadding = self._unpadding()
        self.watched_layer: int | None = None
        self.weights: Tensor | None = None
        """(continued row, head, key): that layer's attention, to the prefix and then its own."""

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.cache.data.device)

    def _tokens_of(self, slots: slice, queries: range) -> Tensor:
        entries = self._first_entries[slots, None] + self._tensor(queries)
        return self.tokens[entries.minimum(self._last_entries[slots, None])]

    def _group(self, slots: slice, queries: range, n_keys: int) -> _Group:
        tokens = self._tokens_of(slots, queries)
        return _Group(slots, tokens, self._offsets[tokens][:, None, :, None, None], n_keys)

    def _unpadding(self) -> Tensor:
        """For each packed token, its first place among the groups' padded queries."""
        padded = torch.cat([group.tokens.flatten() for group in self.groups])
        places = torch.arange(len(padded), device=padded.device)
        return torch.zeros_like(self._offsets).scatter_reduce_(
            0, padded, places, "amin", include_self=False
        )


@dataclass(frozen=True)
class _Scoring:
    window: int | None
    softcap: float | None


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    step: Step,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface. Inputs are (1, head, token, feature)."""
    layer: Any = module.layer_idx
    scoring = _Scoring(sliding_window, softcap)
    keys, values = step.cache.data[layer]
    # The layer may be on another GPU than the cache.
    keys[step.slots, :, step.offsets] = key[0].transpose(0, 1).to(keys)[step.tokens]
    values[step.slots, :, step.offsets] = value[0].transpose(0, 1).to(values)[step.tokens]
    query = query.to(keys.device)

    # (token, kv_head, head of that kv_head, feature)
    queries = (query[0].transpose(0, 1).float() * scaling).unflatten(1, (key.shape[1], -1))
    if layer == step.watched_layer and step.n_continued:
        step.weights = _weights(queries[: step.n_continued], step, layer, scoring)
    parts = [_attend_own(queries, keys, values, group, scoring) for group in step.groups]
    output, mass = (
        torch.cat(padded).index_select(0, step.unpadding) for padded in zip(*parts, strict=True)
    )
    if step.prefix is not None:
        for start in range(0, len(queries), _QUERY_BLOCK):
            some = slice(start, start + _QUERY_BLOCK)
            shared, shared_mass = _attend_prefix(
                queries[some], step.prefix[layer], step.positions[some], scoring
            )
            output[some].lerp_(shared, torch.sigmoid(shared_mass - mass[some]))
    return output.to(value).flatten(1, 2)[None], None


def _attend_own(
    queries: Tensor, keys: Tensor, values: Tensor, group: _Group, scoring: _Scoring
) -> tuple[Tensor, Tensor]:
    output, mass = _softmax_part(
        queries[group.tokens].transpose(1, 2),
        keys[group.slots, :, : group.n_keys],
        values[group.slots, :, : group.n_keys],
        _hidden_own(group, scoring),
        scoring.softcap,
    )
    return output.transpose(1, 2).flatten(0, 1), mass.transpose(1, 2).flatten(0, 1)


def _hidden_own(group: _Group, scoring: _Scoring) -> Tensor:
    places = torch.arange(group.n_keys, device=group.offsets.device)
    hidden = places > group.offsets
    if scoring.window is not None:
        hidden |= places <= group.offsets - scoring.window
    return hidden


def _attend_prefix(
    queries: Tensor, prefix: Tensor, positions: Tensor, scoring: _Scoring
) -> tuple[Tensor, Tensor]:
    keys, values = prefix
    hidden = _hidden_prefix(keys, positions, scoring)
    output, mass = _softmax_part(queries.transpose(0, 1), keys, values, hidden, scoring.softcap)
    return output.transpose(0, 1), mass.transpose(0, 1)


def _hidden_prefix(keys: Tensor, positions: Tensor, scoring: _Scoring) -> Tensor | None:
    if scoring.window is None:
        return None
    distance = positions[:, None, None] - torch.arange(keys.shape[1], device=keys.device)
    return distance >= scoring.window


def _weights(queries: Tensor, step: Step, layer: int, scoring: _Scoring) -> Tensor:
    """The continued rows' whole softmax, which `attend` has no need to put together."""
    group = step.groups[0]
    keys = step.cache.data[layer, 0, group.slots, :, : group.n_keys]
    own = _scores(queries[:, :, None], keys, _hidden_own(group, scoring), scoring.softcap)
    parts = [own[:, :, 0]]
    if step.prefix is not None:
        keys = step.prefix[layer, 0]
        hidden = _hidden_prefix(keys, step.positions[group.slots], scoring)
        shared = _scores(queries.transpose(0, 1), keys, hidden, scoring.softcap)
        parts.insert(0, shared.transpose(0, 1))
    return torch.cat(parts, dim=-1).softmax(-1).flatten(1, 2)


def _scores(queries: Tensor, keys: Tensor, hidden: Tensor | None, softcap: float | None) -> Tensor:
    """Queries are (..., query, head, feature), and keys (..., key, feature)."""
    # In float32: some models' scores are so large that half precision would reorder them.
    scores = (queries.flatten(-3, -2) @ keys.float().mT).unflatten(-2, queries.shape[-3:-1])
    if softcap is not None:
        scores.div_(softcap).tanh_().mul_(softcap)
    if hidden is not None:
        # Finite, so that a part with every key hidden gets no mass rather than NaN.
        scores.masked_fill_(hidden, -1e30)
    return scores


def _softmax_part(
    queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Attend to some of the keys. Also returns the log of their softmax mass, to merge parts by."""
    scores = _scores(queries, keys, hidden, softcap)
    peak = scores.amax(-1, keepdim=True)
    weights = scores.softmax(-1)
    # The largest weight is exp(peak) over the mass, which saves a second pass of exponentials.
    mass = peak - weights.amax(-1, keepdim=True).log()
    output = weights.to(values.dtype).flatten(-3, -2) @ values
    return output.float().unflatten(-2, queries.shape[-3:-1]), mass

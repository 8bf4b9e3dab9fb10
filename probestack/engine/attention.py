"""Attend over one copy of the shared prefix and a preallocated KV cache of each row's tokens.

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

# Queries are scored in blocks of this many, which bounds the memory that a long prompt needs.
_QUERY_BLOCK = 512


def register_attention() -> str:
    """Make `attend` known to transformers, and return the name to load models with."""
    AttentionInterface.register("probestack", attend)
    return "probestack"


class Cache:
    """The KV cache of the rows being decoded. Running rows fill the first slots, without gaps."""

    def __init__(
        self, architecture: Architecture, n_slots: int, n_tokens: int, like: Tensor
    ) -> None:
        # The shape is (layer, key or value, slot, kv_head, token, feature). It starts as zeros,
        # because a NaN in unused memory would survive being weighted by zero.
        n_kv_heads, head_size = architecture.n_kv_heads, architecture.head_size
        self.data = like.new_zeros(
            architecture.n_layers, 2, n_slots, n_kv_heads, n_tokens, head_size
        )

    def move(self, source: int, target: int, n_tokens: int) -> None:
        """Copy the keys and values of one slot's first tokens to another slot."""
        self.data[:, :, target, :, :n_tokens] = self.data[:, :, source, :, :n_tokens]


@dataclass(frozen=True)
class _QueryBlock:
    """The queries of neighbouring slots, padded to a rectangle and scored together."""

    slots: slice
    tokens: Tensor
    """Indices into the packed sequence, as (row, query). A short row repeats its last token."""
    offsets: Tensor
    """Each query's position among its row's own tokens, as (row, 1, query, 1, 1)."""
    n_keys: int


class Step:
    """The layout of one forward pass, which says to which row and slot each token belongs.

    The first `n_decoding` slots are each fed one more token. The slots after those are new, and are
    prefilled with whole prompts.
    """

    def __init__(
        self, cache: Cache, prefix: Tensor | None, packed: Packed, n_decoding: int
    ) -> None:
        self.cache = cache
        self.prefix = prefix  # (layer, key or value, kv_head, token, feature)
        self.n_decoding = n_decoding
        self._offsets = self._tensor(packed.offsets)
        self.positions = self._offsets + (0 if prefix is None else prefix.shape[3])
        self.last_token_list = [indices[-1] for indices in packed.indices]
        self.last_tokens = self._tensor(self.last_token_list)

        # Each token of each row gets an entry, since a shared token is cached in every row's slot.
        lengths = [len(indices) for indices in packed.indices]
        self.slots = self._tensor([slot for slot, n in enumerate(lengths) for _ in range(n)])
        self.tokens = self._tensor([place for indices in packed.indices for place in indices])
        self.offsets = self._offsets[self.tokens]
        ends = self._tensor(list(accumulate(lengths)))
        self._first_entries, self._last_entries = ends - self._tensor(lengths), ends - 1

        cached = packed.offsets[:n_decoding]
        longest = max(lengths[n_decoding:], default=0)
        new = slice(len(cached), len(lengths))
        self.prompt_tokens = self._tokens_of(new, range(longest))
        self.blocks = (
            [self._query_block(slice(0, len(cached)), range(1), max(cached) + 1)] if cached else []
        )
        for start in range(0, longest, _QUERY_BLOCK):
            stop = min(start + _QUERY_BLOCK, longest)
            self.blocks.append(self._query_block(new, range(start, stop), stop))
        self.unpadding = self._unpadding()
        self.weights_layer: int | None = None
        """The layer whose attention weights are to be kept, if any."""
        self.weights: Tensor | None = None
        """That layer's weights, as (decoding row, head, key). The prefix's keys come first."""

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.cache.data.device)

    def _tokens_of(self, slots: slice, queries: range) -> Tensor:
        entries = self._first_entries[slots, None] + self._tensor(queries)
        return self.tokens[entries.minimum(self._last_entries[slots, None])]

    def _query_block(self, slots: slice, queries: range, n_keys: int) -> _QueryBlock:
        tokens = self._tokens_of(slots, queries)
        return _QueryBlock(slots, tokens, self._offsets[tokens][:, None, :, None, None], n_keys)

    def _unpadding(self) -> Tensor:
        """Return, for each packed token, its first index among the blocks' padded queries."""
        padded = torch.cat([block.tokens.flatten() for block in self.blocks])
        indices = torch.arange(len(padded), device=padded.device)
        return torch.zeros_like(self._offsets).scatter_reduce_(
            0, padded, indices, "amin", include_self=False
        )


@dataclass(frozen=True)
class _ScoreOptions:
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
    """Implement transformers' attention interface. The inputs are (1, head, token, feature)."""
    layer: Any = module.layer_idx
    options = _ScoreOptions(sliding_window, softcap)
    keys, values = step.cache.data[layer]
    # The layer may be on another GPU than the cache.
    keys[step.slots, :, step.offsets] = key[0].transpose(0, 1).to(keys)[step.tokens]
    values[step.slots, :, step.offsets] = value[0].transpose(0, 1).to(values)[step.tokens]
    query = query.to(keys.device)

    # The queries become (token, kv_head, head of that kv_head, feature).
    queries = (query[0].transpose(0, 1).float() * scaling).unflatten(1, (key.shape[1], -1))
    if layer == step.weights_layer and step.n_decoding:
        step.weights = _attention_weights(queries[: step.n_decoding], step, layer, options)
    parts = [_attend_own(queries, keys, values, block, options) for block in step.blocks]
    output, logsumexp = (
        torch.cat(padded).index_select(0, step.unpadding) for padded in zip(*parts, strict=True)
    )
    if step.prefix is not None:
        for start in range(0, len(queries), _QUERY_BLOCK):
            chunk = slice(start, start + _QUERY_BLOCK)
            shared, shared_logsumexp = _attend_prefix(
                queries[chunk], step.prefix[layer], step.positions[chunk], options
            )
            output[chunk].lerp_(shared, torch.sigmoid(shared_logsumexp - logsumexp[chunk]))
    return output.to(value).flatten(1, 2)[None], None


def _attend_own(
    queries: Tensor, keys: Tensor, values: Tensor, block: _QueryBlock, options: _ScoreOptions
) -> tuple[Tensor, Tensor]:
    output, logsumexp = _partial_attention(
        queries[block.tokens].transpose(1, 2),
        keys[block.slots, :, : block.n_keys],
        values[block.slots, :, : block.n_keys],
        _own_mask(block, options),
        options.softcap,
    )
    return output.transpose(1, 2).flatten(0, 1), logsumexp.transpose(1, 2).flatten(0, 1)


def _own_mask(block: _QueryBlock, options: _ScoreOptions) -> Tensor:
    indices = torch.arange(block.n_keys, device=block.offsets.device)
    masked = indices > block.offsets
    if options.window is not None:
        masked |= indices <= block.offsets - options.window
    return masked


def _attend_prefix(
    queries: Tensor, prefix: Tensor, positions: Tensor, options: _ScoreOptions
) -> tuple[Tensor, Tensor]:
    keys, values = prefix
    masked = _prefix_mask(keys, positions, options)
    output, logsumexp = _partial_attention(
        queries.transpose(0, 1), keys, values, masked, options.softcap
    )
    return output.transpose(0, 1), logsumexp.transpose(0, 1)


def _prefix_mask(keys: Tensor, positions: Tensor, options: _ScoreOptions) -> Tensor | None:
    if options.window is None:
        return None
    distance = positions[:, None, None] - torch.arange(keys.shape[1], device=keys.device)
    return distance >= options.window


def _attention_weights(queries: Tensor, step: Step, layer: int, options: _ScoreOptions) -> Tensor:
    """Compute the decoding rows' whole softmax, which `attend` itself never puts together."""
    block = step.blocks[0]
    keys = step.cache.data[layer, 0, block.slots, :, : block.n_keys]
    own = _scores(queries[:, :, None], keys, _own_mask(block, options), options.softcap)
    parts = [own[:, :, 0]]
    if step.prefix is not None:
        keys = step.prefix[layer, 0]
        masked = _prefix_mask(keys, step.positions[block.slots], options)
        shared = _scores(queries.transpose(0, 1), keys, masked, options.softcap)
        parts.insert(0, shared.transpose(0, 1))
    return torch.cat(parts, dim=-1).softmax(-1).flatten(1, 2)


def _scores(queries: Tensor, keys: Tensor, masked: Tensor | None, softcap: float | None) -> Tensor:
    """Score queries of (..., query, head, feature) against keys of (..., key, feature)."""
    # Some models' scores are so large that half precision would reorder them, so use float32.
    scores = (queries.flatten(-3, -2) @ keys.float().mT).unflatten(-2, queries.shape[-3:-1])
    if softcap is not None:
        scores.div_(softcap).tanh_().mul_(softcap)
    if masked is not None:
        # The fill is finite, so that a part whose keys are all masked gets no weight, and not NaN.
        scores.masked_fill_(masked, -1e30)
    return scores


def _partial_attention(
    queries: Tensor, keys: Tensor, values: Tensor, masked: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Attend to some of the keys. Also return their log-sum-exp, by which parts are merged."""
    scores = _scores(queries, keys, masked, softcap)
    max_score = scores.amax(-1, keepdim=True)
    weights = scores.softmax(-1)
    # The largest weight is exp(max_score - logsumexp), which saves a second pass of exponentials.
    logsumexp = max_score - weights.amax(-1, keepdim=True).log()
    output = weights.to(values.dtype).flatten(-3, -2) @ values
    return output.float().unflatten(-2, queries.shape[-3:-1]), logsumexp

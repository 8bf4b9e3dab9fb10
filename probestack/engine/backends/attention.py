"""Attend a block of queries at a time, with the compiled kernel or with torch's operations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probestack.engine.backends.layout import QueryBlock
from probestack.kernels.library import call_kernel, has_kernels_for

_NO_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class ScoreOptions:
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, queries: Tensor, arguments: Mapping[str, Any]) -> "ScoreOptions":
        """Read the options from the arguments of transformers' attention interface."""
        scale = arguments.get("scaling")
        return cls(queries.shape[-1] ** -0.5 if scale is None else scale, arguments.get("softcap"))


class Attended(NamedTuple):
    """The attention of some queries to a part of their keys."""

    output: Tensor
    """The weighted mean of the values, as (..., head, feature)."""
    logsumexp: Tensor
    """The logarithm of the softmax's denominator in float32, as (..., head)."""

    def merged(self, other: "Attended") -> "Attended":
        """Return the attention to the keys of both parts."""
        share = torch.sigmoid(other.logsumexp - self.logsumexp)[..., None]
        output = self.output.float().lerp(other.output.float(), share)
        return Attended(output, self.logsumexp.logaddexp(other.logsumexp))


class BlockAttention:
    """One layer's attention in one pass, which is filled in a block of queries at a time."""

    def __init__(
        self, queries: Tensor, value_size: int, window: int | None, options: ScoreOptions
    ) -> None:
        """`queries` is contiguous, as (token, head, feature)."""
        self._queries, self._window, self._options = queries, window, options
        self.output = queries.new_empty(*queries.shape[:2], value_size, dtype=torch.float32)
        self.logsumexp = self.output.new_empty(queries.shape[:2])

    def add(self, block: QueryBlock, cached: Tensor) -> None:
        """Attend to a block's keys. A token's own row must be added before the prefix.

        `cached` holds keys and values side by side, as (row, kv_head, key, feature). If the block
        has the indices of its keys, `cached` has one row, which they all pick from.
        """
        if self._options.softcap is None and has_kernels_for(cached.device, cached.dtype):
            self._add_with_kernel(block, cached)
        else:
            self._add_with_torch(block, cached)

    def _add_with_torch(self, block: QueryBlock, cached: Tensor) -> None:
        tokens = block.queries
        if block.keys is not None:
            cached = _picked(cached[0].transpose(0, 1), block.keys).transpose(1, 2)
        queries, bias = _picked(self._queries, tokens), block.bias(self._window)
        part = attend(queries, cached[: len(tokens), :, : block.n_keys], bias, self._options)
        if block.attends_to_prefix:
            own = Attended(_picked(self.output, tokens), _picked(self.logsumexp, tokens))
            part = own.merged(part)
        self.output[tokens], self.logsumexp[tokens] = part.output.float(), part.logsumexp

    def _add_with_kernel(self, block: QueryBlock, cached: Tensor) -> None:
        call_kernel(
            "attend",
            cached.dtype,
            queries=self._queries,
            cached=cached,
            tokens=block.queries,
            offsets=block.offsets,
            keys=block.keys,
            output=self.output,
            logsumexp=self.logsumexp,
            n_rows=block.queries.shape[0],
            n_queries=block.queries.shape[1],
            n_keys=block.n_keys,
            n_heads=self._queries.shape[1],
            n_kv_heads=cached.shape[1],
            key_size=self._queries.shape[2],
            value_size=self.output.shape[2],
            row_stride=cached.stride(0) if block.keys is None else 0,
            head_stride=cached.stride(1),
            key_stride=cached.stride(2),
            window=self._window or _NO_WINDOW,
            merges=block.attends_to_prefix,
            scale=float(self._options.scale),
        )


def _picked(states: Tensor, indices: Tensor) -> Tensor:
    """Return `states[indices]`, which on a CPU is slower than this."""
    return states.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def attend(queries: Tensor, cached: Tensor, bias: Tensor | None, options: ScoreOptions) -> Attended:
    """Attend with queries of (row, query, head, feature). The result has the same first axes.

    `cached` holds keys and values side by side, as (row, kv_head, key, feature), and `bias` is
    (row, 1, query, key). Scores are in float32, since half precision would reorder large ones.
    """
    n_rows, n_queries, n_heads, key_size = queries.shape
    keys, values = cached[..., :key_size], cached[..., key_size:]
    if queries.is_cpu and options.softcap is None and keys.shape == values.shape:
        return _attend_fused(queries, keys, values, bias, options.scale)
    scores = attention_scores(queries, keys, bias, options)
    weights = scores.softmax(-1)
    # The largest weight is exp(largest score - logsumexp), which saves a pass of exponentials.
    logsumexp = scores.amax(-1) - weights.amax(-1).log()
    output = weights.to(values.dtype).view(n_rows, keys.shape[1], -1, keys.shape[2]) @ values
    output = output.view(n_rows, n_heads, n_queries, -1)
    return Attended(output.transpose(1, 2), logsumexp.transpose(1, 2))


def _attend_fused(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
) -> Attended:
    """Use the kernel behind torch's attention on a CPU, which also returns the log-sum-exp."""
    n_rows, n_queries, n_heads, size = queries.shape
    # The heads that share keys become one query's several queries, so the keys are read once.
    folded = queries.view(n_rows, keys.shape[1], -1, size) if n_queries == 1 else None
    output, logsumexp = torch._scaled_dot_product_flash_attention_for_cpu(
        queries.transpose(1, 2) if folded is None else folded,
        keys,
        values,
        attn_mask=bias,
        scale=scale,
    )
    if folded is None:
        return Attended(output.transpose(1, 2), logsumexp.transpose(1, 2))
    return Attended(output.reshape(queries.shape), logsumexp.reshape(n_rows, 1, n_heads))


def attention_scores(
    queries: Tensor, keys: Tensor, bias: Tensor | None, options: ScoreOptions
) -> Tensor:
    """Return float32 scores as (row, head, query, key). The arguments are like `attend`'s."""
    n_rows, n_queries, n_heads, size = queries.shape
    grouped = queries.transpose(1, 2).reshape(n_rows * keys.shape[1], -1, size)
    scores = _float32_product(grouped, keys.flatten(0, 1).mT).mul_(options.scale)
    scores = scores.view(n_rows, n_heads, n_queries, -1)
    if options.softcap is not None:
        scores.div_(options.softcap).tanh_().mul_(options.softcap)
    return scores if bias is None else scores.add_(bias)


def _float32_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply into float32. A GPU does that without a float32 copy of the keys."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())

"""Attend to a part of the keys, in a form that lets the results of several parts be merged."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

MASKED = -1e30
"""The bias of a hidden key. It is finite, so a part that hides all gets no weight, and not NaN."""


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

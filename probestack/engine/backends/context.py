"""Measure how much each head attends to the context, for a few of an answer's queries at a time."""

from collections.abc import Iterator
from math import log

import torch
from torch import Tensor

from probestack.engine.backends.attention import ScoreOptions, attention_scores
from probestack.engine.backends.layout import MASKED

_SMALLEST_WEIGHT = 1e-6
NO_ATTENTION = log(_SMALLEST_WEIGHT)
"""The value of both features where a token does not attend to any context."""

_SCORES_ON_CPU = 2**20
"""This many scores stay in a processor's cache from one pass over them to the next."""
_SCORES_ON_GPU = 2**25
_FEWEST_QUERIES = 16


def attend_with_weights(
    queries: Tensor,
    cached: Tensor,
    context: range,
    window: int | None,
    options: ScoreOptions,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the attention's output for a row's last tokens, and their `context_features`.

    `queries` and the output are (query, head, feature). `cached` has the whole row's keys and
    values side by side, as (kv_head, token, feature).
    """
    (n_queries, n_heads, size), (n_kv_heads, n_keys, _) = queries.shape, cached.shape
    keys, values, mask = cached[..., :size], cached[..., size:], None
    if window is not None and window < n_keys:
        mask = torch.ones(1, n_queries, n_keys, dtype=torch.bool, device=cached.device)
        mask = mask.triu_(n_keys - n_queries - window + 1)
    outputs, features = [], []
    for weights in weight_blocks(queries, keys, mask, options, sinks):
        grouped = weights.to(values.dtype).view(n_kv_heads, -1, weights.shape[2])
        output = torch.bmm(grouped, values[:, : weights.shape[2]])
        outputs.append(output.view(n_heads, -1, output.shape[2]).transpose(0, 1))
        features.append(context_features(weights, context))
    return torch.cat(outputs), torch.cat(features)


def weight_blocks(
    queries: Tensor, keys: Tensor, mask: Tensor | None, options: ScoreOptions, sinks: Tensor | None
) -> Iterator[Tensor]:
    """Yield the attention weights of a row's last tokens, in blocks of (head, query, key).

    `queries` is (query, head, feature), and `keys` is the whole row's (kv_head, key, feature). A
    block ends at its last query's own key. `mask` is (head or 1, query, key), and says which of the
    earlier keys are seen, or holds their bias.
    """
    (n_queries, n_heads, _), n_keys = queries.shape, keys.shape[1]
    n_scores = _SCORES_ON_CPU if queries.is_cpu else _SCORES_ON_GPU
    size = min(n_queries, max(_FEWEST_QUERIES, n_scores // (n_heads * n_keys)))
    first = n_keys - n_queries
    is_plain = options.softcap is None and sinks is None
    in_bfloat16 = is_plain and queries.is_cpu and keys.dtype == torch.bfloat16
    if in_bfloat16:
        # A softmax ignores what all keys have in common, and without that the scores are small
        # enough for half precision, in which a CPU multiplies several times as fast.
        wide = keys.float()
        keys = wide.sub_(wide[:, : first + 1].mean(1, keepdim=True)).mul_(options.scale).to(keys)
    later = torch.full((size, size), MASKED, device=keys.device).triu_(1)
    for start in range(0, n_queries, size):
        some = queries[start : start + size]
        seen = keys[:, : first + start + len(some)]
        if in_bfloat16:
            grouped = some.transpose(0, 1).reshape(len(keys), -1, some.shape[-1])
            scores = torch.bmm(grouped, seen.mT).view(n_heads, len(some), -1)
        else:
            scores = attention_scores(some[None], seen[None], None, options)[0]
        scores[..., first + start :] += later[: len(some), : len(some)].to(scores)
        if mask is not None:
            _hide(scores, mask[:, start : start + size, : seen.shape[1]])
        weights = scores.softmax(-1)
        if sinks is not None:
            weights *= torch.sigmoid(scores.logsumexp(-1) - sinks.view(-1, 1))[..., None]
        yield weights


def _hide(scores: Tensor, mask: Tensor) -> None:
    if mask.dtype == torch.bool:
        scores.masked_fill_(~mask, MASKED)
    else:
        scores += mask


def context_features(weights: Tensor, context: range) -> Tensor:
    """Reduce (head, query, key) weights to the logarithms of their sum and peak on the context.

    The result is (query, head * 2).
    """
    n_heads, n_queries, _ = weights.shape
    if not context:
        return torch.full((n_queries, 2 * n_heads), NO_ATTENTION, device=weights.device)
    on_context = weights[..., context.start : context.stop]
    if weights.dtype == torch.bfloat16:
        # Positive floats are ordered like their bits, and a CPU compares integers much faster.
        peak = on_context.view(torch.int16).amax(-1).view(torch.bfloat16)
    else:
        peak = on_context.amax(-1)
    features = torch.stack([on_context.sum(-1), peak], -1).float().add_(_SMALLEST_WEIGHT).log_()
    return features.transpose(0, 1).flatten(1)

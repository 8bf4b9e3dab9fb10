"""Apply a sequence probe: small convolutional networks over the tokens of an answer.

A probe is one network for each fold, and their weights are stacked along a first axis. A network
adds a token's projected state to the embeddings of its alignment's traits, and then lets the token
see its neighbours.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, gelu, pad

WIDTH = 64
DILATIONS = 1, 2, 4, 8
"""How far each layer looks to either side. Together they reach 15 tokens."""
TOKENS_AT_ONCE = 2048


def trait_numbers(known: Tensor, traits: Tensor) -> Tensor:
    """Return the index of each trait in the sorted `known`, which starts with an unused one."""
    places = torch.searchsorted(known, traits).clamp(max=len(known) - 1)
    return places * (known[places] == traits)


def fold_logits(
    weights: Mapping[str, Tensor],
    standard: Tensor,
    traits: Tensor,
    is_first: Tensor,
    dropout: Callable[[Tensor], Tensor] = lambda hidden: hidden,
) -> Tensor:
    """Return each network's logits, as (fold, token).

    Args:
        weights: A probe's weights.
        standard: The tokens' standardised features, as (token, feature).
        traits: Their traits' hashes, as (token, trait).
        is_first: Whether each token begins an answer. No token sees beyond its own.
        dropout: A function to apply to each layer's (fold, token, width) output, in training.
    """
    numbers = trait_numbers(weights["traits"], traits)
    embedded = embedding_bag(numbers, weights["embeddings"], mode="sum", padding_idx=0)
    both = torch.addmm(embedded, standard, weights["projection"]) + weights["projection_bias"]
    hidden = dropout(gelu(both.unflatten(1, (-1, WIDTH)).transpose(0, 1).contiguous()))
    answers = is_first.cumsum(0)
    for kernel, bias, step in zip(weights["kernels"], weights["biases"], DILATIONS, strict=True):
        mixed = torch.baddbmm(bias[:, None], _with_neighbours(hidden, answers, step), kernel)
        hidden = hidden + dropout(gelu(mixed))
    return (hidden @ weights["output"][..., None])[..., 0] + weights["output_bias"][:, None]


def _with_neighbours(hidden: Tensor, answers: Tensor, step: int) -> Tensor:
    """Join each token's values with those `step` tokens before and after it, or else with zeros."""
    step = min(step, len(answers))
    is_same = (answers[step:] == answers[: len(answers) - step])[:, None].to(hidden)
    before = pad(hidden[:, : len(answers) - step] * is_same, (0, 0, step, 0))
    after = pad(hidden[:, step:] * is_same, (0, 0, 0, step))
    return torch.cat([before, hidden, after], -1)


def raw_fold_logits(
    weights: Mapping[str, Tensor], raw: Tensor, traits: Tensor, is_first: Tensor
) -> Tensor:
    """Return `fold_logits` for (token, feature) activations as they are stored, part by part."""
    parts, reach = [], sum(DILATIONS)
    for start in range(0, max(1, len(raw)), TOKENS_AT_ONCE):
        seen = slice(max(0, start - reach), start + TOKENS_AT_ONCE + reach)
        logits = fold_logits(
            weights, standardised(weights, raw[seen]), traits[seen], is_first[seen]
        )
        parts.append(logits[:, start - seen.start :][:, :TOKENS_AT_ONCE])
    return torch.cat(parts, 1)


def standardised(weights: Mapping[str, Tensor], raw: Tensor) -> Tensor:
    """Standardise features, and bound the huge values that a few tokens have in some of them."""
    return (raw - weights["mean"]).mul_(weights["gain"]).clamp_(-6, 6)

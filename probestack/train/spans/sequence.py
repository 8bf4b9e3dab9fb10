"""Fit the networks of a sequence probe to a stream of tokens, all folds at once."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from probestack.methods.sequence_network import (
    DILATIONS,
    WIDTH,
    fold_logits,
    raw_fold_logits,
    standardised,
)
from probestack.train.spans.buffers import FoldProbes, LabelledTokens, TokenFit, TokenSource

_EPOCHS = 5
_MAX_STEPS = 3000
_WINDOW_TOKENS = 128
_MAX_WINDOWS = 10
_STEPS_IN_EPOCH = 100
"""A batch has fewer windows if an epoch would otherwise have fewer steps than this."""

_DROPOUT = 0.3
_MIN_TRAIT_COUNT = 10
_MAX_TRAITS = 8192


def fit_sequence(source: TokenSource, fit: TokenFit) -> FoldProbes:
    """Fit the networks by AdamW, on windows of consecutive tokens."""
    random = np.random.default_rng(fit.seed)
    generator = torch.Generator(fit.device).manual_seed(int(random.integers(2**63)))
    buffers = source.buffers(random, fit.device)
    weights = _initial_weights(first := next(buffers), source.n_folds, generator)
    n_windows = -(-source.n_tokens // _WINDOW_TOKENS)
    at_once = min(_MAX_WINDOWS, max(1, n_windows // _STEPS_IN_EPOCH))
    batches = (b for each in chain([first], buffers) for b in _batches(each, at_once, random))
    steps_in_epoch = -(-n_windows // at_once)
    n_steps = (
        steps_in_epoch * fit.epochs if fit.epochs else min(_MAX_STEPS, _EPOCHS * steps_in_epoch)
    )

    optimizer = _optimizer(weights)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, n_steps)
    folds, dropout = torch.arange(source.n_folds, device=fit.device), partial(_dropout, generator)
    for batch in islice(batches, n_steps):
        standard = standardised(weights, batch.features)
        logits = fold_logits(weights, standard, batch.traits, batch.is_first, dropout)
        is_used = (batch.folds != folds[:, None]) / (at_once * _WINDOW_TOKENS)
        labels = batch.labels.expand_as(logits)
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(logits, labels, is_used, reduction="sum").backward()
        optimizer.step()
        schedule.step()
    fitted = {name: each.detach().cpu() for name, each in weights.items()}
    return FoldProbes([None], partial(_logits, fitted), lambda _: fitted)


def _logits(weights: dict[str, Tensor], tokens: LabelledTokens) -> Tensor:
    return raw_fold_logits(weights, tokens.features, tokens.traits, tokens.is_first).T[..., None]


def _initial_weights(
    tokens: LabelledTokens, n_folds: int, generator: torch.Generator
) -> dict[str, Tensor]:
    (mean, gain, bias), traits = tokens.statistics(), _common_traits(tokens.traits)

    def drawn(n_inputs: int, *shape: int) -> Tensor:
        bound = n_inputs**-0.5
        return mean.new_empty(shape).uniform_(-bound, bound, generator=generator)

    return {
        "mean": mean,
        "gain": gain,
        "traits": traits,
        "embeddings": mean.new_zeros(len(traits), n_folds * WIDTH),
        "projection": drawn(len(mean), len(mean), n_folds * WIDTH),
        "projection_bias": mean.new_zeros(n_folds * WIDTH),
        "kernels": drawn(3 * WIDTH, len(DILATIONS), n_folds, 3 * WIDTH, WIDTH),
        "biases": mean.new_zeros(len(DILATIONS), n_folds, WIDTH),
        "output": drawn(WIDTH, n_folds, WIDTH),
        "output_bias": bias.repeat(n_folds),
    }


def _common_traits(traits: Tensor) -> Tensor:
    """Return the traits that get an embedding, in sorted order, after one for all the others."""
    found, counts = traits[traits != 0].unique(return_counts=True)
    commonest = counts.argsort(descending=True, stable=True)[:_MAX_TRAITS]
    kept = found[commonest[counts[commonest] >= _MIN_TRAIT_COUNT]].sort().values
    return torch.cat([kept.new_tensor([torch.iinfo(kept.dtype).min]), kept])


def _optimizer(weights: dict[str, Tensor]) -> torch.optim.Optimizer:
    def group(*names: str, **settings: float) -> dict[str, object]:
        return {"params": [weights[name].requires_grad_() for name in names], **settings}

    groups = [
        group("projection", lr=len(weights["mean"]) ** -0.5 / 30, weight_decay=1),
        # The larger epsilon keeps a rare trait from taking steps as long as a common one's.
        group("embeddings", lr=1e-2, eps=1e-5),
        group("projection_bias", "kernels", "biases", "output", "output_bias"),
    ]
    return torch.optim.AdamW(groups, lr=3e-3, weight_decay=0.1, fused=True)


def _dropout(generator: torch.Generator, hidden: Tensor) -> Tensor:
    """Drop the same values in every fold's network, since drawing them is slow."""
    draws = torch.rand(hidden.shape[1:], generator=generator, device=hidden.device)
    return hidden * ((draws > _DROPOUT) / (1 - _DROPOUT))


def _batches(
    tokens: LabelledTokens, at_once: int, random: np.random.Generator
) -> Iterator[LabelledTokens]:
    """Cut the tokens into windows at new places, and yield those in a random order."""
    n_tokens, shift = len(tokens.labels), random.integers(_WINDOW_TOKENS)
    starts = random.permutation(np.arange(0, n_tokens, _WINDOW_TOKENS)) + shift
    offsets = torch.arange(min(_WINDOW_TOKENS, n_tokens), device=tokens.labels.device)
    for some in torch.from_numpy(starts).to(offsets).split(at_once):
        batch = tokens.at((some[:, None] + offsets).flatten() % n_tokens)
        batch.is_first[:: len(offsets)] = True
        yield batch

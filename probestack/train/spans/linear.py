"""Fit logistic regressions to a stream of tokens, by Adam.

One product with a batch of tokens serves every fold and every penalty.
"""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from probestack.train.spans.buffers import FoldProbes, LabelledTokens, TokenFit, TokenSource

_PENALTIES = 0.5, 0.1, 0.02, 0.004, 0.0005
"""The default weights of half the squared norm, beside the mean loss on standardised features."""

_BATCH_TOKENS = 512
_MIN_STEPS = 600
_RATE = 0.06
"""The first learning rate times the root of the width, so that a step moves any logit alike."""
_BIAS_RATE = 0.02


def fit_linear(source: TokenSource, fit: TokenFit) -> FoldProbes:
    """Fit the probes in one epoch by default, or in more if the tokens are few."""
    c_values = fit.c_values or [1 / (penalty * source.n_tokens) for penalty in _PENALTIES]
    penalties = torch.tensor([1 / (c * source.n_tokens) for c in c_values], device=fit.device)
    directions, biases = (each.cpu() for each in _descend(source, fit, penalties))

    def weights(choice: int) -> dict[str, Tensor]:
        return {"direction": directions[..., choice].mean(-1), "bias": biases[:, choice].mean()}

    return FoldProbes(
        c_values, lambda tokens: torch.tensordot(tokens.features, directions, 1) + biases, weights
    )


def _descend(source: TokenSource, fit: TokenFit, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Return the directions for raw features, as (feature, fold, penalty), and the biases."""
    random = np.random.default_rng(fit.seed)
    buffers = source.buffers(random, fit.device)
    mean, gain, bias = (first := next(buffers)).statistics()
    batches = (batch for each in chain([first], buffers) for batch in _batches(each, random))
    steps_in_epoch = -(-source.n_tokens // _BATCH_TOKENS)
    n_steps = steps_in_epoch * fit.epochs if fit.epochs else max(_MIN_STEPS, steps_in_epoch)

    biases = bias.repeat(source.n_folds, len(penalties))
    directions = biases.new_zeros(source.width, *biases.shape)
    rate = fit.learning_rate or _RATE / source.width**0.5
    groups = [{"params": directions, "lr": rate}, {"params": biases, "lr": _BIAS_RATE}]
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, n_steps)
    folds = torch.arange(source.n_folds, device=fit.device)
    for batch in islice(batches, n_steps):
        features = batch.features.sub_(mean).mul_(gain)
        logits = torch.tensordot(features, directions, 1) + biases  # (token, fold, penalty)
        is_used = batch.folds[:, None] != folds
        # A buffer's last batch may be small, and then counts for less.
        shares = is_used / is_used.sum(0).clamp(min=_BATCH_TOKENS // 2)
        errors = (logits.sigmoid() - batch.labels[:, None, None]) * shares[..., None]
        directions.grad = torch.tensordot(features.T, errors, 1) + penalties * directions
        biases.grad = errors.sum(0)
        optimizer.step()
        schedule.step()
    directions *= gain[:, None, None]
    return directions, biases - torch.tensordot(mean, directions, 1)


def _batches(tokens: LabelledTokens, random: np.random.Generator) -> Iterator[LabelledTokens]:
    order = torch.from_numpy(random.permutation(len(tokens.labels))).to(tokens.labels.device)
    return map(tokens.at, order.split(_BATCH_TOKENS))

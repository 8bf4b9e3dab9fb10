"""Fit logistic regressions to more tokens than memory holds, by Adam over shuffled buffers.

One product with a batch of tokens serves every fold and every penalty.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat

import numpy as np
import torch
from torch import Tensor

BUFFER_BYTES = 2**29
_BATCH_TOKENS = 512
_MIN_STEPS = 600
_RATE = 0.06
"""The first learning rate times the root of the width, so that a step moves any logit alike."""
_BIAS_RATE = 0.02
# A feature that hardly varies must not turn rounding errors into a signal.
_MIN_DEVIATION = 1e-3


@dataclass(frozen=True)
class LabelledTokens:
    """Some tokens in memory."""

    features: Tensor
    """Float32, of shape (token, feature)."""
    labels: Tensor
    folds: Tensor


@dataclass(frozen=True)
class TokenSource:
    """Tokens on disk, in parts that are each read at once."""

    sizes: np.ndarray
    """The number of tokens in each part."""
    width: int
    read: Callable[[int], LabelledTokens]


@dataclass(frozen=True)
class TokenFit:
    """The settings of a fit. By default it takes one epoch, or more if the tokens are few."""

    n_folds: int
    penalties: Sequence[float]
    """The weights of half the squared norm, beside the mean loss on standardised features."""
    seed: int = 0
    epochs: int | None = None
    learning_rate: float | None = None


def fit_tokens(source: TokenSource, fit: TokenFit, device: torch.device) -> tuple[Tensor, Tensor]:
    """Fit a probe without each fold for each penalty.

    Returns:
        The directions for raw features, as (feature, fold, penalty), and the biases.
    """
    random = np.random.default_rng(fit.seed)
    buffers = _buffers(source, random, device)
    # The parts come in a random order, so the first buffer stands for them all.
    first = next(buffers)
    mean, gain, bias = _statistics(first)
    batches = (batch for each in chain([first], buffers) for batch in _batches(each, random))
    steps_in_epoch = -(-int(source.sizes.sum()) // _BATCH_TOKENS)
    n_steps = steps_in_epoch * fit.epochs if fit.epochs else max(_MIN_STEPS, steps_in_epoch)

    biases = bias.repeat(fit.n_folds, len(fit.penalties))
    directions = biases.new_zeros(source.width, *biases.shape)
    rate = fit.learning_rate or _RATE / source.width**0.5
    optimizer = torch.optim.Adam(
        [{"params": directions, "lr": rate}, {"params": biases, "lr": _BIAS_RATE}]
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, n_steps)
    penalties, folds = biases.new_tensor(fit.penalties), torch.arange(fit.n_folds, device=device)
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


def _statistics(tokens: LabelledTokens) -> tuple[Tensor, Tensor, Tensor]:
    """Return each feature's mean and gain, and the logit of the share of positive tokens."""
    deviations, mean = torch.std_mean(tokens.features, 0, correction=0)
    floor = (_MIN_DEVIATION * mean.abs()).clamp(min=_MIN_DEVIATION * deviations.mean() + 1e-12)
    share = (tokens.labels.sum() + 1) / (len(tokens.labels) + 2)
    return mean, 1 / deviations.maximum(floor), share.logit()


def _buffers(
    source: TokenSource, random: np.random.Generator, device: torch.device
) -> Iterator[LabelledTokens]:
    """Yield the parts, several at a time, epoch after epoch. Each buffer overwrites the last."""
    total = int(source.sizes.sum())
    capacity = min(total, max(BUFFER_BYTES // (4 * source.width), int(source.sizes.max())))
    memory = torch.empty(capacity, source.width, device=device)
    with_tokens = np.flatnonzero(source.sizes)
    if capacity == total:
        yield from repeat(_filled(memory, source, with_tokens.tolist()))
    while True:
        chosen, room = list[int](), capacity
        for part in random.permutation(with_tokens).tolist():
            if source.sizes[part] > room:
                yield _filled(memory, source, chosen)
                chosen, room = [], capacity
            chosen.append(part)
            room -= source.sizes[part]
        yield _filled(memory, source, chosen)


def _filled(memory: Tensor, source: TokenSource, parts: Sequence[int]) -> LabelledTokens:
    labels, folds, end = [], [], 0
    for tokens in map(source.read, parts):
        start, end = end, end + len(tokens.labels)
        memory[start:end] = tokens.features
        labels.append(tokens.labels)
        folds.append(tokens.folds)
    return LabelledTokens(memory[:end], *(torch.cat(each).to(memory) for each in (labels, folds)))


def _batches(tokens: LabelledTokens, random: np.random.Generator) -> Iterator[LabelledTokens]:
    """Yield copies of the tokens, a few at a time, in a random order."""
    order = torch.from_numpy(random.permutation(len(tokens.labels))).to(tokens.labels.device)
    for some in order.split(_BATCH_TOKENS):
        yield LabelledTokens(
            tokens.features.index_select(0, some), tokens.labels[some], tokens.folds[some]
        )

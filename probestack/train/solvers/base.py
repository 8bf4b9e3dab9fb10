"""What every kind of probe takes and gives. A probe never sees a test row's label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus


@dataclass(frozen=True)
class LabelledFeatures:
    features: Tensor
    """(site, row, feature)"""
    labels: Tensor
    """(row,): 1.0 for hallucinated, else 0.0."""


@dataclass(frozen=True)
class FitOptions:
    c_values: tuple[float, ...] | None = None
    seed: int = 0
    folds: Tensor | None = None
    """(fold, row): the training rows that each fold holds out."""
    epochs: int | None = None
    learning_rate: float | None = None
    estimator: Any = None


@dataclass(frozen=True)
class FittedProbes:
    """One probe for each site."""

    weights: dict[str, Tensor]
    """What is saved; each is (site, ...)."""
    logits: Callable[[Tensor], Tensor]
    """From raw features (site, row, feature) to (site, row)."""
    c: Tensor | None = None
    converged: Tensor | None = None
    out_of_fold: Tensor | None = None
    """(site, row): each training row's logit, from a probe that was fitted without it."""


class Fit(Protocol):
    def __call__(
        self, train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions
    ) -> FittedProbes: ...


def log_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over the rows, which are the last axis."""
    return softplus(logits * (1 - 2 * labels)).mean(-1)


def standardise(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the scaled features, their mean, and what to multiply by after taking it away.

    A constant feature is multiplied by 0, so that no other value of it can sway a probe.
    """
    first = features[:, :1]
    # From the first row, not from zero: a constant is then exactly 0, and large means lose less.
    centred = features - first
    shift = centred.mean(1, keepdim=True)
    centred -= shift
    # In parts, whose squares need no large array.
    squares = [part.square().sum(1, keepdim=True) for part in centred.chunk(16, 1)]
    variance = torch.stack(squares).sum(0) / centred.shape[1]
    gain = variance.rsqrt().masked_fill_(variance == 0, 0)
    return centred.mul_(gain), first + shift, gain

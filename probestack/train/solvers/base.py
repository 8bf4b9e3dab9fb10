"""Define the inputs and outputs of every solver. A solver never sees a test row's label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus

from probestack.train.solvers.losses import LOGISTIC, Loss

_VALUES_IN_A_PART = 2**18
# On a GPU, each part costs the launch of a kernel.
_MAX_PARTS = 16


@dataclass(frozen=True)
class LabelledFeatures:
    features: Tensor
    """The raw features in float16 or float32, as (site, row, feature)."""
    labels: Tensor
    """The labels, as (row,): 1.0 for hallucinated and 0.0 for right, or a target's values."""


@dataclass(frozen=True)
class FitOptions:
    """The settings of a fit. Where one is None, the solver uses its own default."""

    c_values: tuple[float, ...] | None = None
    seed: int = 0
    folds: Tensor | None = None
    """A (fold, row) mask of the training rows that each fold holds out."""
    epochs: int | None = None
    learning_rate: float | None = None
    estimator: Any = None
    loss: Loss = LOGISTIC
    """The loss of a linear probe. The other kinds tell only two classes apart."""


@dataclass(frozen=True)
class FittedProbes:
    """The result of a fit, with one probe for each site."""

    weights: dict[str, Tensor]
    """The tensors to save, each (site, ...)."""
    logits: Callable[[Tensor], Tensor]
    """The function from raw features (site, row, feature) to logits (site, row).

    With the multinomial loss they are (site, class, row), and with the squared loss they are the
    predicted numbers.
    """
    c: Tensor | None = None
    converged: Tensor | None = None
    out_of_fold: Tensor | None = None
    """Each training row's logit from a probe that was fitted without it, as (site, row)."""


class Fit(Protocol):
    """The signature of each solver's `fit`."""

    def __call__(
        self, train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions
    ) -> FittedProbes: ...


def log_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean log loss over the rows, which are the last axis."""
    return softplus(logits * (1 - 2 * labels)).mean(-1)


def standardise(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the standardised features, their mean, and their inverse standard deviation (gain).

    A constant feature gets a gain of 0, so that no other value of it can affect a probe.
    """
    first = features[:, :1].float()
    # Subtracting the first row makes a constant exactly 0, and keeps precision for large means.
    scaled = centred(features, first)
    shift = scaled.mean(1, keepdim=True)
    scaled -= shift
    variance = _sum_of_squares(scaled) / scaled.shape[1]
    gain = variance.rsqrt().masked_fill_(variance == 0, 0)
    return scaled.mul_(gain), first + shift, gain


def centred(features: Tensor, centre: Tensor) -> Tensor:
    """Subtract a centre from raw features, giving a new contiguous array of float32."""
    result = centre.new_empty(features.shape)
    for part, out in zip(in_parts(features), in_parts(result), strict=True):
        torch.sub(part.float(), centre, out=out)
    return result


def _sum_of_squares(features: Tensor) -> Tensor:
    first, *others = in_parts(features)
    sums = first.square()
    for part in others:
        sums[:, : part.shape[1]].addcmul_(part, part)
    return sums.sum(1, keepdim=True)


def in_parts(features: Tensor) -> tuple[Tensor, ...]:
    """Divide the rows, so that temporary arrays are small and stay in the processor's cache."""
    return features.chunk(min(_MAX_PARTS, 1 + features.numel() // _VALUES_IN_A_PART), 1)

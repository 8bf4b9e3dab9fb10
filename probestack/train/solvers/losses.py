"""Define the losses that the linear solver minimises: logistic, multinomial and squared.

`outputs` are (site, c, output, row). There is one output, except that the multinomial loss has one
for each class. `labels` are (row,), and hold 0 or 1, a class's index, or a number.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import softplus


def problem_sum(values: Tensor) -> Tensor:
    """Sum over the last two axes, which belong to one problem, and keep them."""
    return values.sum((-2, -1), keepdim=True)


@dataclass(frozen=True)
class Loss(ABC):
    n_outputs: int = 1

    curvature_growth: ClassVar[float]
    """The most that the curvature's logarithm grows by when no output changes by more than 1."""
    largest_variance_exponent: ClassVar[int] = 2
    """The default values of C give an output a prior variance of up to ten to this power."""

    @abstractmethod
    def start(self, labels: Tensor) -> Tensor:
        """Return the best constant outputs, as (..., output), for labels of shape (..., row)."""

    @abstractmethod
    def total(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each problem's summed loss, as (site, c, 1, 1)."""

    @abstractmethod
    def derivatives(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradient, the row weights for `curvature_along`, and each output's curvature.

        The first two have the shape of `outputs`, and the third is summed over the rows.
        """

    @abstractmethod
    def floor(self, gradient: Tensor) -> Tensor:
        """Return a lower bound on `total` that needs no logarithm. It overwrites the gradient."""

    def curvature_along(self, change: Tensor, weights: Tensor) -> Tensor:
        """Return the second derivative along a change of the outputs. It overwrites `weights`."""
        return problem_sum(weights.mul_(change).mul_(change))

    def project(self, direction: Tensor) -> Tensor:
        """Remove the part of a search direction that cannot change the loss."""
        return direction


class LogisticLoss(Loss):
    """The loss of scikit-learn's `LogisticRegression` on two classes."""

    curvature_growth = 1.0

    def start(self, labels: Tensor) -> Tensor:
        return labels.nanmean(-1, keepdim=True).logit(eps=1e-6)

    def total(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return problem_sum(softplus(outputs * (1 - 2 * labels)))

    def derivatives(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probability = outputs.sigmoid()
        curvature = torch.addcmul(probability, probability, probability, value=-1)
        return probability.sub_(labels), curvature, curvature.sum(-1, keepdim=True)

    def floor(self, gradient: Tensor) -> Tensor:
        # With p for the probability of a row's own class, -log(p) is at least 1 - p.
        return problem_sum(gradient.abs_())


class MultinomialLoss(Loss):
    """The loss of scikit-learn's `LogisticRegression` on more classes."""

    curvature_growth = 2.0

    def start(self, labels: Tensor) -> Tensor:
        log_shares = self._one_hot(labels).mean(-1).clamp(min=1e-6).log()
        return log_shares - log_shares.mean()

    def total(self, outputs: Tensor, labels: Tensor) -> Tensor:
        own_class = labels.long().expand(*outputs.shape[:2], 1, -1)
        return -problem_sum(outputs.log_softmax(-2).gather(-2, own_class))

    def derivatives(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probability = outputs.softmax(-2)
        curvature = torch.addcmul(probability, probability, probability, value=-1)
        return probability - self._one_hot(labels), probability, curvature.sum(-1, keepdim=True)

    def floor(self, gradient: Tensor) -> Tensor:
        return problem_sum(gradient.abs_()) / 2

    def curvature_along(self, change: Tensor, weights: Tensor) -> Tensor:
        # A row's curvature is the variance of its change under the classes' probabilities.
        return super().curvature_along(change - (weights * change).sum(-2, keepdim=True), weights)

    def project(self, direction: Tensor) -> Tensor:
        # Adding the same to every class changes only the penalty, which is least at a sum of 0.
        return direction - direction.mean(-2, keepdim=True)

    def _one_hot(self, labels: Tensor) -> Tensor:
        classes = torch.arange(self.n_outputs, device=labels.device)
        return (labels == classes[:, None]).to(labels.dtype)


class SquaredLoss(Loss):
    """Half the squared error, which gives scikit-learn's `Ridge` with an alpha of 1 / C."""

    curvature_growth = 0.0
    # The variance is relative to the noise, of which a number such as a length may have little.
    largest_variance_exponent = 4

    def start(self, labels: Tensor) -> Tensor:
        return labels.mean(-1, keepdim=True)

    def total(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return problem_sum((outputs - labels).square_()) / 2

    def derivatives(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        curvature = torch.full_like(outputs[..., :1], len(labels))
        return outputs - labels, torch.ones_like(outputs), curvature

    def floor(self, gradient: Tensor) -> Tensor:
        return problem_sum(gradient.square_()) / 2


LOGISTIC = LogisticLoss()

"""L2 logistic regression for many sites and many values of C at once. It imports only torch.

Each problem minimises scikit-learn's objective, `C * sum(log loss) + |w|^2 / 2`, with a free bias.
The method is nonlinear conjugate gradients, preconditioned by the leading eigenvectors of the
site's Gram matrix, which all values of C share. An iteration reads the features twice.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from probestack.train.solvers.products import Products, products_of

# How far the objective may stay above its least value, as a share of it.
_TOLERANCE = 5e-5
_MOST_ITERATIONS = 3000
# A check costs a logarithm a row and, on a GPU, a wait for the device.
_ITERATIONS_BETWEEN_CHECKS = 3
_MOST_EIGENVECTORS = 64
_ITERATIONS_TO_FULL_CAUTION = 200
# Dropping solved sites copies the others, so it waits until this share or less is still open.
_OPEN_SHARE_TO_DROP_AT = 0.7


@dataclass(frozen=True)
class Solution:
    weights: Tensor
    """(site, c, feature)"""
    biases: Tensor
    """(site, c)"""
    converged: Tensor
    """(site, c)"""


def solve(
    sites: "SiteFeatures",
    labels: Tensor,
    c_values: Tensor,
    left_out: Tensor | None = None,
    suffices: Callable[[Solution], Tensor] = lambda solution: solution.converged.all(1),
) -> Solution:
    """`labels` are 0 or 1. `c_values` are (c,) or (site, c), and ascend. `left_out` is (c, row):
    the rows that each of a site's problems does without. `suffices` says which sites need no more
    work, given the solution so far."""
    state = _State.start(sites, labels, c_values, left_out)
    parameters = state.parameters.clone()
    converged = torch.zeros_like(parameters[..., 0], dtype=torch.bool)
    solution = Solution(parameters[..., :-1], parameters[..., -1], converged)
    for iteration in range(1, _MOST_ITERATIONS + 1):
        curvature = _turn(state, sites, labels)
        if iteration % _ITERATIONS_BETWEEN_CHECKS == 0:
            done = state.is_near_optimum(labels)
            places = sites.numbers, slice(-done.shape[1], None)
            parameters[places], converged[places] = state.parameters, done
            open_sites, done = ~suffices(solution)[sites.numbers].cpu(), done.cpu()
            if not open_sites.any():
                break
            # What is solved leaves the batch: whole sites, and the small values of C.
            if open_sites.float().mean() <= _OPEN_SHARE_TO_DROP_AT:
                sites, curvature = sites.only(open_sites), curvature[open_sites]
                state = state.only(open_sites)
            if n_solved := int(done.all(0).cumprod(0).sum()):
                larger = slice(None), slice(n_solved, None)
                state, curvature = state.only(larger), curvature[larger]
        _advance(state, sites, curvature, min(1, iteration / _ITERATIONS_TO_FULL_CAUTION))
    return solution


@dataclass(frozen=True)
class SiteFeatures:
    """The features, and the leading part of each site's Gram matrix X'X."""

    numbers: Tensor
    features: Products
    eigenvectors: Tensor
    """(site, feature, rank)"""
    eigenvalues: Tensor
    """(site, 1, rank), ascending. The least stands in for all the directions left out."""

    @classmethod
    def of(cls, features: Tensor) -> "SiteFeatures":
        """`features` are (site, row, feature), and centred."""
        n_sites, n_rows, width = features.shape
        products = products_of(features)
        if width <= 2 * _MOST_EIGENVECTORS:
            values, vectors = _eigen_of_gram(features)
        else:
            # Evenly spaced rows already lean towards the leading directions, with no random draw.
            rank = min(_MOST_EIGENVECTORS, n_rows)
            sample = features[:, :: n_rows // rank][:, :rank]
            basis = torch.linalg.qr(products.over_rows(products.over_features(sample)).mT).Q
            values, rotation = _eigen_of_gram(products.over_features(basis.mT).mT)
            vectors = basis @ rotation
        numbers = torch.arange(n_sites, device=features.device)
        return cls(numbers, products, vectors, values.clamp(min=0)[:, None])

    def only(self, kept: Tensor) -> "SiteFeatures":
        features = self.features.of_sites(kept)
        return SiteFeatures(
            self.numbers[kept], features, self.eigenvectors[kept], self.eigenvalues[kept]
        )

    def precondition(self, gradient: Tensor, curvature: Tensor, penalty: Tensor) -> Tensor:
        """Multiply by the inverse of `curvature * X'X + penalty * I`."""
        along = gradient @ self.eigenvectors
        inverse = 1 / (curvature * self.eigenvalues + penalty)
        if along.shape == gradient.shape:
            return (along * inverse) @ self.eigenvectors.mT
        rest = inverse[..., :1]
        return (gradient * rest).baddbmm_(along * (inverse - rest), self.eigenvectors.mT)


def _eigen_of_gram(features: Tensor) -> tuple[Tensor, Tensor]:
    # In float32, LAPACK can fail on the repeated zeros of a site with many constant features.
    values, vectors = torch.linalg.eigh((features.mT @ features).double())
    return values.to(features.dtype), vectors.to(features.dtype)


@dataclass
class _State:
    """Each is (site, c, ...). The objective is divided by C, and the bias is the last parameter."""

    penalty: Tensor
    parameters: Tensor
    logits: Tensor
    gradient: Tensor
    direction: Tensor
    descent: Tensor
    """The gradient times its preconditioned self: about twice the gap to the optimum."""

    @classmethod
    def start(
        cls, sites: SiteFeatures, labels: Tensor, c_values: Tensor, left_out: Tensor | None
    ) -> "_State":
        (n_sites, width, _), n_rows = sites.eigenvectors.shape, len(labels)
        shape = n_sites, c_values.shape[-1], width + 1
        parameters, gradient, direction = sites.eigenvectors.new_zeros(3, *shape)
        kept = labels if left_out is None else torch.where(left_out, torch.nan, labels)
        parameters[..., -1] = kept.nanmean(-1).logit(eps=1e-6)
        penalty = (1 / c_values)[..., None].expand(n_sites, -1, -1)
        logits = parameters[..., -1:].repeat(1, 1, n_rows)
        if left_out is not None:
            # A row that is infinitely sure of its own label adds no loss, slope or curvature.
            logits = torch.where(left_out, (2 * labels - 1) * torch.inf, logits)
        return cls(penalty, parameters, logits, gradient, direction, torch.ones_like(penalty))

    def only(self, index: Any) -> "_State":
        return _State(*(getattr(self, field.name)[index].contiguous() for field in fields(self)))

    def is_near_optimum(self, labels: Tensor) -> Tensor:
        # The penalty makes the objective strongly convex in the weights, so the gradient bounds
        # the gap. The preconditioner's estimate alone is far too low where rows are outliers.
        weights, slope = self.parameters[..., :-1], self.gradient[..., :-1]
        gap = (_dot(slope, slope) / self.penalty + self.descent) / 2
        loss = -logsigmoid(self.logits * (2 * labels - 1)).sum(-1, keepdim=True)
        return (gap <= _TOLERANCE * (loss + self.penalty * _dot(weights, weights) / 2))[..., 0]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _turn(state: _State, sites: SiteFeatures, labels: Tensor) -> Tensor:
    """Set the gradient and the next direction. Returns each row's curvature."""
    probability = state.logits.sigmoid()
    curvature = torch.addcmul(probability, probability, probability, value=-1)
    residual = probability.sub_(labels)
    by_weights = sites.features.over_rows(residual).addcmul_(
        state.penalty, state.parameters[..., :-1]
    )
    by_bias = residual.sum(-1, keepdim=True)
    total = curvature.sum(-1, keepdim=True).clamp_(min=1e-12)
    scaled_weights = sites.precondition(by_weights, total / len(labels), state.penalty)
    gradient = torch.cat([by_weights, by_bias], -1)
    scaled = torch.cat([scaled_weights, by_bias / total], -1)

    descent = _dot(gradient, scaled)
    # Polak and Ribière's rule, which starts afresh where it would turn negative.
    keep = (descent - _dot(state.gradient, scaled)) / state.descent
    state.direction = keep.nan_to_num_(0, 0).clamp_(min=0) * state.direction - scaled
    state.gradient, state.descent = gradient, descent
    return curvature


def _advance(state: _State, sites: SiteFeatures, curvature: Tensor, caution: float) -> None:
    """Take a damped Newton step along the direction."""
    weights, bias = state.direction[..., :-1], state.direction[..., -1:]
    change = sites.features.over_features(weights).add_(bias)
    bend = curvature.mul_(change).mul_(change).sum(-1, keepdim=True)
    bend += state.penalty * _dot(weights, weights)
    step = (-_dot(state.gradient, state.direction) / bend).nan_to_num_(0, 0, 0)
    # The loss's curvature grows at most exponentially along a line, so with full caution this
    # step is sure to descend. That is timid, and easy problems end long before it applies.
    reach = (caution * step.abs() * change.abs().amax(-1, keepdim=True)).clamp_(min=1e-6)
    step *= reach.log1p() / reach
    state.parameters.addcmul_(step, state.direction)
    state.logits.addcmul_(step, change)

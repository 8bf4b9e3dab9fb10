"""Solve logistic or ridge regression for many sites and values of C at once, using only torch.

Each problem minimises scikit-learn's objective, `C * sum(loss) + |w|^2 / 2`, with a free bias.
The method is nonlinear conjugate gradients, preconditioned by the leading eigenvectors of the
site's Gram matrix, which all values of C share. An iteration reads the features twice.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from probestack.train.solvers.losses import LOGISTIC, Loss, problem_sum
from probestack.train.solvers.products import Products, products_of

# The objective may stay above its minimum by this share of it.
_TOLERANCE = 5e-5
_MAX_ITERATIONS = 3000
# A check costs a logarithm for each row and, on a GPU, a wait for the device.
_ITERATIONS_BETWEEN_CHECKS = 3
_MAX_EIGENVECTORS = 64
_ITERATIONS_TO_FULL_DAMPING = 200
# Dropping solved sites copies the others, so it waits until this share or less is still open.
_OPEN_SHARE_TO_DROP_AT = 0.7


@dataclass(frozen=True)
class Solution:
    weights: Tensor
    """The weights, as (site, c, feature), or (site, c, class, feature) for the multinomial loss."""
    biases: Tensor
    """The biases, as (site, c) or (site, c, class)."""
    converged: Tensor
    """Whether each problem met the tolerance, as (site, c)."""


def solve(
    sites: "SiteFeatures",
    labels: Tensor,
    c_values: Tensor,
    left_out: Tensor | None = None,
    is_done: Callable[[Solution], Tensor] = lambda solution: solution.converged.all(1),
    loss: Loss = LOGISTIC,
) -> Solution:
    """Solve the problem of each site and each value of C.

    `c_values` are (c,) or (site, c), in ascending order. For the logistic loss, `left_out` is a (c,
    row) mask of the rows that each of a site's problems ignores. Given the solution so far,
    `is_done` says which sites need no more work.
    """
    state = _State.start(sites, labels, c_values, left_out, loss)
    parameters = state.parameters.clone()
    converged = torch.zeros_like(parameters[..., 0, 0], dtype=torch.bool)
    solution = Solution(parameters.squeeze(2)[..., :-1], parameters.squeeze(2)[..., -1], converged)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        curvature = _update_direction(state, sites, labels, loss)
        if iteration % _ITERATIONS_BETWEEN_CHECKS == 0:
            done = state.is_near_optimum(labels, loss)
            index = sites.indices, slice(-done.shape[1], None)
            parameters[index], converged[index] = state.parameters, done
            open_sites, done = ~is_done(solution)[sites.indices].cpu(), done.cpu()
            # An overflow never recovers, and the caller reports it.
            if not open_sites.any() or parameters.isnan().any():
                break
            # Solved problems leave the batch, both whole sites and the small values of C.
            if open_sites.float().mean() <= _OPEN_SHARE_TO_DROP_AT:
                sites, curvature = sites.only(open_sites), curvature[open_sites]
                state = state.only(open_sites)
            if n_solved := int(done.all(0).cumprod(0).sum()):
                larger = slice(None), slice(n_solved, None)
                state, curvature = state.only(larger), curvature[larger]
        damping = loss.curvature_growth * min(1, iteration / _ITERATIONS_TO_FULL_DAMPING)
        _take_step(state, sites, curvature, loss, damping)
    return solution


@dataclass(frozen=True)
class SiteFeatures:
    """The features of some sites, with the leading eigenpairs of each site's Gram matrix X'X."""

    indices: Tensor
    features: Products
    eigenvectors: Tensor
    """The eigenvectors, as (site, feature, rank)."""
    eigenvalues: Tensor
    """The ascending eigenvalues, as (site, 1, 1, rank). The smallest stands in for the rest."""

    @classmethod
    def of(cls, features: Tensor) -> "SiteFeatures":
        """Prepare centred features of shape (site, row, feature)."""
        n_sites, n_rows, width = features.shape
        products = products_of(features)
        if width <= 2 * _MAX_EIGENVECTORS:
            values, vectors = _eigen_of_gram(features)
        else:
            # Evenly spaced rows already lean towards the leading directions, with no random draw.
            rank = min(_MAX_EIGENVECTORS, n_rows)
            sample = features[:, :: n_rows // rank][:, :rank]
            basis = torch.linalg.qr(products.over_rows(products.over_features(sample)).mT).Q
            values, rotation = _eigen_of_gram(products.over_features(basis.mT).mT)
            vectors = basis @ rotation
        indices = torch.arange(n_sites, device=features.device)
        return cls(indices, products, vectors, values.clamp(min=0)[:, None, None])

    def only(self, kept: Tensor) -> "SiteFeatures":
        features = self.features.of_sites(kept)
        return SiteFeatures(
            self.indices[kept], features, self.eigenvectors[kept], self.eigenvalues[kept]
        )

    def precondition(self, gradient: Tensor, curvature: Tensor, penalty: Tensor) -> Tensor:
        """Multiply (site, c, output, feature) by the inverse of `curvature * X'X + penalty * I`."""
        flat = gradient.flatten(1, 2)
        along = flat @ self.eigenvectors
        inverse = (1 / (curvature * self.eigenvalues + penalty)).flatten(1, 2)
        if along.shape == flat.shape:
            return ((along * inverse) @ self.eigenvectors.mT).view_as(gradient)
        rest = inverse[..., :1]
        scaled = (flat * rest).baddbmm_(along * (inverse - rest), self.eigenvectors.mT)
        return scaled.view_as(gradient)


def _eigen_of_gram(features: Tensor) -> tuple[Tensor, Tensor]:
    # In float32, LAPACK can fail on the repeated zeros of a site with many constant features.
    values, vectors = torch.linalg.eigh((features.mT @ features).double())
    return values.to(features.dtype), vectors.to(features.dtype)


@dataclass
class _State:
    """The solver's state, in tensors of shape (site, c, output, ...).

    The objective is divided by C, and the bias is the last parameter.
    """

    penalty: Tensor
    parameters: Tensor
    outputs: Tensor
    gradient: Tensor
    direction: Tensor
    descent: Tensor
    """The gradient times the preconditioned gradient, about twice the gap to the optimum."""

    @classmethod
    def start(
        cls,
        sites: SiteFeatures,
        labels: Tensor,
        c_values: Tensor,
        left_out: Tensor | None,
        loss: Loss,
    ) -> "_State":
        (n_sites, width, _), n_rows = sites.eigenvectors.shape, len(labels)
        shape = n_sites, c_values.shape[-1], loss.n_outputs, width + 1
        parameters, gradient, direction = sites.eigenvectors.new_zeros(3, *shape)
        kept = labels if left_out is None else torch.where(left_out, torch.nan, labels)
        parameters[..., -1] = loss.start(kept)
        penalty = (1 / c_values)[..., None, None].expand(n_sites, -1, -1, -1)
        outputs = parameters[..., -1:].repeat(1, 1, 1, n_rows)
        if left_out is not None:
            # An infinite logit on the side of a row's label adds no loss, gradient or curvature.
            outputs = torch.where(left_out[:, None], (2 * labels - 1) * torch.inf, outputs)
        return cls(penalty, parameters, outputs, gradient, direction, torch.ones_like(penalty))

    def only(self, index: Any) -> "_State":
        return _State(*(getattr(self, field.name)[index].contiguous() for field in fields(self)))

    def is_near_optimum(self, labels: Tensor, loss: Loss) -> Tensor:
        # The penalty makes the objective strongly convex in the weights, so the gradient bounds
        # the gap. The preconditioner's estimate alone is far too low where rows are outliers.
        weights, slope = self.parameters[..., :-1], self.gradient[..., :-1]
        gap = (_dot(slope, slope) / self.penalty + self.descent) / 2
        objective = loss.total(self.outputs, labels) + self.penalty * _dot(weights, weights) / 2
        return (gap <= _TOLERANCE * objective)[..., 0, 0]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return problem_sum(left * right)


def _update_direction(state: _State, sites: SiteFeatures, labels: Tensor, loss: Loss) -> Tensor:
    """Update the gradient and the search direction, and return the rows' curvature weights."""
    residual, curvature, total = loss.derivatives(state.outputs, labels)
    # To the products, each output of each C is one more row of a matrix.
    shape = *residual.shape[:-1], -1
    by_weights = sites.features.over_rows(residual.flatten(1, 2)).view(shape)
    by_weights.addcmul_(state.penalty, state.parameters[..., :-1])
    by_bias = residual.sum(-1, keepdim=True)
    total.clamp_(min=1e-12)
    scaled_weights = sites.precondition(by_weights, total / len(labels), state.penalty)
    gradient = torch.cat([by_weights, by_bias], -1)
    scaled = loss.project(torch.cat([scaled_weights, by_bias / total], -1))

    descent = _dot(gradient, scaled)
    # This is the Polak-Ribière formula, with a restart where it would be negative.
    beta = (descent - _dot(state.gradient, scaled)) / state.descent
    state.direction = beta.nan_to_num_(0, 0).clamp_(min=0) * state.direction - scaled
    state.gradient, state.descent = gradient, descent
    return curvature


def _take_step(
    state: _State, sites: SiteFeatures, curvature: Tensor, loss: Loss, damping: float
) -> None:
    """Take a damped Newton step along the direction."""
    weights, bias = state.direction[..., :-1], state.direction[..., -1:]
    change = sites.features.over_features(weights.flatten(1, 2)).view_as(curvature).add_(bias)
    second_derivative = loss.curvature_along(change, curvature)
    second_derivative += state.penalty * _dot(weights, weights)
    step = (-_dot(state.gradient, state.direction) / second_derivative).nan_to_num_(0, 0, 0)
    # The loss's curvature grows at most exponentially along a line, so with full damping this
    # step is sure to descend. Such steps are short, so damping sets in gradually, and easy
    # problems converge long before it is full.
    max_change = damping * step.abs() * change.abs().amax((-2, -1), keepdim=True)
    max_change.clamp_(min=1e-6)
    step *= max_change.log1p() / max_change
    state.parameters.addcmul_(step, state.direction)
    state.outputs.addcmul_(step, change)

"""Solve logistic or ridge regression for many sites and values of C at once, using only torch.

Each problem minimises scikit-learn's objective, `C * sum(loss) + |w|^2 / 2`, with a free bias.
The method is nonlinear conjugate gradients, preconditioned by the leading eigenvectors of the
site's covariance, which all values of C share. An iteration reads the features twice. Where the
device is faster in bfloat16, such rough products draft a solution, which exact ones then finish.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from probestack.train.solvers.losses import LOGISTIC, Loss, problem_sum
from probestack.train.solvers.preconditioner import Preconditioner
from probestack.train.solvers.products import PlainProducts, Products, fastest_dtype, products_of

# The objective may stay above its minimum by this share of it.
_TOLERANCE = 5e-5
_MAX_ITERATIONS = 3000
# A problem that takes longer may be too hard for rough products.
_MAX_ROUGH_ITERATIONS = 40
# From zero, hardly any problem is solved in fewer steps, and a check waits for a GPU.
_UNCHECKED_STEPS = 2
_ITERATIONS_TO_FULL_DAMPING = 200
# Dropping solved sites copies the others, so it waits until this share or less is still open.
_OPEN_SHARE_TO_DROP_AT = 0.7


@dataclass(frozen=True)
class Solution:
    parameters: Tensor
    """The weights followed by the bias, as (site, c, output, feature + 1)."""
    excess: Tensor
    """A bound on the share by which each objective exceeds its minimum, as (site, c)."""

    @property
    def weights(self) -> Tensor:
        """The weights, as (site, c, feature), or (site, c, class, feature) for several classes."""
        return self.parameters.squeeze(2)[..., :-1]

    @property
    def biases(self) -> Tensor:
        """The biases, as (site, c) or (site, c, class)."""
        return self.parameters.squeeze(2)[..., -1]

    @property
    def converged(self) -> Tensor:
        return self.excess <= _TOLERANCE


IsDone = Callable[[Solution], Tensor]
"""A function that says, given the solution so far, which sites need no more work."""


@dataclass(frozen=True)
class SiteFeatures:
    """The centred features of some sites, in the forms that the solver reads."""

    values: Tensor
    """The features, as (site, row, feature)."""
    products: Products
    preconditioner: Preconditioner
    is_rough: bool = False
    """Whether the products are right to only about three digits."""

    @classmethod
    def of(cls, features: Tensor, dtype: torch.dtype | None = None) -> "SiteFeatures":
        """Prepare the features for products in a dtype, by default the device's fastest."""
        rounded = features.to(dtype or fastest_dtype(features.device))
        products, is_rough = products_of(rounded), rounded.dtype != features.dtype
        return cls(features, products, Preconditioner.of(features, products), is_rough)

    @property
    def for_checking(self) -> "SiteFeatures":
        """The same with exact products that take no preparation, for an iteration or two."""
        return SiteFeatures(self.values, PlainProducts(self.values.mT), self.preconditioner)

    @cached_property
    def exact(self) -> "SiteFeatures":
        """The same with exact products and an exact preconditioner, for many iterations."""
        return SiteFeatures.of(self.values, self.values.dtype)


def solve(
    sites: SiteFeatures,
    labels: Tensor,
    c_values: Tensor,
    left_out: Tensor | None = None,
    is_done: IsDone = lambda solution: solution.converged.all(1),
    loss: Loss = LOGISTIC,
    start: Tensor | None = None,
    may_be_rough: bool = False,
) -> Solution:
    """Solve the problem of each site and each value of C.

    `c_values` are (c,) or (site, c), in ascending order. For the logistic loss, `left_out` is a (c,
    row) mask of the rows that each of a site's problems ignores. `start` holds the parameters to
    begin with. With `may_be_rough`, a draft that is done is not checked with exact products.
    """
    penalty = (1 / c_values)[..., None, None].expand(len(sites.values), -1, -1, -1)
    problems = _Problems(labels, penalty, left_out, loss, is_done)
    if sites.is_rough:
        n_iterations = min(_MAX_ROUGH_ITERATIONS, _MAX_ITERATIONS)
        draft, all_are_done = _descend(sites, problems, start, n_iterations)
        if all_are_done and may_be_rough:
            return draft
        sites, start = sites.for_checking if all_are_done else sites.exact, draft.parameters
    return _descend(sites, problems, start, _MAX_ITERATIONS)[0]


@dataclass(frozen=True)
class _Problems:
    labels: Tensor
    penalty: Tensor
    """The inverse of each C, as (site, c, 1, 1)."""
    left_out: Tensor | None
    loss: Loss
    is_done: IsDone


def _descend(
    sites: SiteFeatures, problems: _Problems, start: Tensor | None, n_iterations: int
) -> tuple[Solution, bool]:
    """Improve the parameters, and return them with whether every site is done."""
    products, preconditioner, loss = sites.products, sites.preconditioner, problems.loss
    state = _State.start(sites, problems, start)
    n_sites, n_c = state.penalty.shape[:2]
    solution = Solution(state.parameters.clone(), state.penalty.new_ones(n_sites, n_c))
    in_batch, is_open = torch.arange(n_sites), torch.ones(n_sites, dtype=torch.bool)
    for iteration in range(1, n_iterations + 1):
        curvature, reached = _update_direction(state, products, preconditioner, problems)
        if start is not None or iteration > _UNCHECKED_STEPS:
            # A site keeps the result that it has when it is done, however long the others go on.
            _copy_sites(reached, is_open, solution, in_batch[is_open])
            is_open = ~problems.is_done(solution).cpu()[in_batch]
            if not is_open.any():
                return solution, True
            # An overflow never recovers, and the caller reports it.
            if solution.parameters.isnan().any():
                break
            # Solved problems leave the batch, both whole sites and the small values of C.
            if is_open.float().mean() <= _OPEN_SHARE_TO_DROP_AT:
                products, preconditioner = products.of_sites(is_open), preconditioner.only(is_open)
                state, curvature = state.only(is_open), curvature[is_open]
                in_batch, is_open = in_batch[is_open], is_open[is_open]
            if n_solved := int(reached.converged.all(0).cumprod(0).sum()):
                larger = slice(None), slice(n_solved, None)
                state, curvature = state.only(larger), curvature[larger]
        damping = loss.curvature_growth * min(1, iteration / _ITERATIONS_TO_FULL_DAMPING)
        _take_step(state, products, curvature, loss, damping)
    return solution, False


def _copy_sites(source: Solution, chosen: Tensor, target: Solution, places: Tensor) -> None:
    """Copy the chosen sites to these places. The source may lack the smallest values of C."""
    index = places, slice(-source.excess.shape[1], None)
    target.parameters[index] = source.parameters[chosen]
    target.excess[index] = source.excess[chosen]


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
    def start(cls, sites: SiteFeatures, problems: _Problems, start: Tensor | None) -> "_State":
        labels, penalty, left_out = problems.labels, problems.penalty, problems.left_out
        shape = *penalty.shape[:2], problems.loss.n_outputs, sites.values.shape[2] + 1
        parameters, gradient, direction = penalty.new_zeros(3, *shape)
        if start is None:
            kept = labels if left_out is None else torch.where(left_out, torch.nan, labels)
            parameters[..., -1] = problems.loss.start(kept)
            outputs = parameters[..., -1:].repeat(1, 1, 1, len(labels))
        else:
            outputs = outputs_of(parameters.copy_(start), sites.products)
        if left_out is not None:
            # An infinite logit on the side of a row's label adds no loss, gradient or curvature.
            outputs = torch.where(left_out[:, None], (2 * labels - 1) * torch.inf, outputs)
        return cls(penalty, parameters, outputs, gradient, direction, torch.ones_like(penalty))

    def only(self, index: Any) -> "_State":
        return _State(*(getattr(self, field.name)[index].contiguous() for field in fields(self)))


def outputs_of(parameters: Tensor, products: Products) -> Tensor:
    """Apply parameters (site, c, output, feature + 1), giving (site, c, output, row)."""
    # To the products, each output of each C is one more row of a matrix.
    outputs = products.over_features(parameters[..., :-1].flatten(1, 2))
    return outputs.unflatten(1, parameters.shape[1:3]).add_(parameters[..., -1:])


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return problem_sum(left * right)


def _update_direction(
    state: _State, products: Products, preconditioner: Preconditioner, problems: _Problems
) -> tuple[Tensor, Solution]:
    """Update the search direction, and return the rows' curvature and the solution so far."""
    weights, penalty, loss = state.parameters[..., :-1], state.penalty, problems.loss
    residual, curvature, total = loss.derivatives(state.outputs, problems.labels)
    by_weights = products.over_rows(residual.flatten(1, 2)).view_as(weights)
    by_weights.addcmul_(penalty, weights)
    by_bias = residual.sum(-1, keepdim=True)
    total.clamp_(min=1e-12)
    scaled_weights = preconditioner.apply(by_weights, total, penalty)
    gradient = torch.cat([by_weights, by_bias], -1)
    scaled = loss.project(torch.cat([scaled_weights, by_bias / total], -1))

    descent = _dot(gradient, scaled)
    # This is the Polak-Ribière formula, with a restart where it would be negative.
    beta = (descent - _dot(state.gradient, scaled)) / state.descent
    state.direction = beta.nan_to_num_(0, 0).clamp_(min=0) * state.direction - scaled
    state.gradient, state.descent = gradient, descent

    # The penalty makes the objective strongly convex in the weights, so the gradient bounds the
    # gap. The preconditioner's estimate alone is far too low where rows are outliers.
    twice_gap = descent.addcdiv(_dot(by_weights, by_weights), penalty)
    twice_objective = (2 * loss.floor(residual)).addcmul_(penalty, _dot(weights, weights))
    return curvature, Solution(state.parameters, (twice_gap / twice_objective).flatten(1))


def _take_step(
    state: _State, products: Products, curvature: Tensor, loss: Loss, damping: float
) -> None:
    """Take a damped Newton step along the direction."""
    weights, change = state.direction[..., :-1], outputs_of(state.direction, products)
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

"""L2 logistic regression for many sites and many values of C at once. It imports only torch.

Each problem minimises scikit-learn's objective, `C * sum(log loss) + |w|^2 / 2`, with a free bias.
The method is nonlinear conjugate gradients, preconditioned by the leading eigenvectors of the
site's Gram matrix, which all values of C share. An iteration reads the features twice.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.functional import softplus

# The preconditioned gradient's estimate of the relative gap to the optimum, at which to stop.
_TOLERANCE = 1e-6
_MOST_ITERATIONS = 2000
# A check costs a logarithm a row and, on a GPU, a wait for the device.
_ITERATIONS_BETWEEN_CHECKS = 3
_MOST_EIGENVECTORS = 128


@dataclass(frozen=True)
class Solution:
    weights: Tensor
    """(site, c, feature)"""
    biases: Tensor
    """(site, c)"""
    converged: Tensor
    """(site, c)"""


def solve(features: Tensor, labels: Tensor, c_values: Tensor) -> Solution:
    """`features` are (site, row, feature) and centred; `labels` are 0 or 1; `c_values` ascend."""
    spectrum = _Spectrum.of(features)
    state = _State.start(features, labels, c_values)
    solved: list[tuple[Tensor, Tensor]] = []
    for iteration in range(1, _MOST_ITERATIONS + 1):
        curvature = _turn(state, features, labels, spectrum)
        if iteration % _ITERATIONS_BETWEEN_CHECKS == 0:
            converged = state.descent <= 2 * _TOLERANCE * state.objective(labels)
            # Small values of C finish first, and leave the batch.
            n_done = int(converged.all(0).cumprod(0).sum())
            solved.append((state.parameters[:, :n_done], converged[:, :n_done]))
            state = state.without_first(n_done)
            curvature = curvature[:, n_done:]
            if n_done == converged.shape[1]:
                break
        _advance(state, features, curvature)
    solved.append((state.parameters, torch.zeros_like(state.descent, dtype=torch.bool)))
    parameters, converged = (torch.cat(parts, 1) for parts in zip(*solved, strict=True))
    return Solution(parameters[..., :-1], parameters[..., -1], converged[..., 0])


@dataclass(frozen=True)
class _Spectrum:
    """The Gram matrix X'X, as its leading eigenvectors and one value for all other directions."""

    vectors: Tensor
    """(site, feature, rank)"""
    values: Tensor
    """(site, 1, rank)"""
    rest: Tensor
    """(site, 1, 1)"""

    @classmethod
    def of(cls, features: Tensor) -> "_Spectrum":
        n_rows, width = features.shape[1:]
        if width <= _MOST_EIGENVECTORS:
            values, vectors = torch.linalg.eigh(features.mT @ features)
        else:
            # Evenly spaced rows already lean towards the leading directions, with no random draw.
            rank = min(_MOST_EIGENVECTORS, n_rows)
            sample = features[:, :: n_rows // rank][:, :rank]
            basis = torch.linalg.qr(((sample @ features.mT) @ features).mT).Q
            projected = features @ basis
            values, rotation = torch.linalg.eigh(projected.mT @ projected)
            vectors = basis @ rotation
        values = values.clamp(min=0)[:, None]
        return cls(vectors, values, values[..., :1])

    def solve(self, gradient: Tensor, curvature: Tensor, penalty: Tensor) -> Tensor:
        """Multiply by the inverse of `curvature * X'X + penalty * I`."""
        along = gradient @ self.vectors
        inverse = 1 / (curvature * self.values + penalty)
        inverse_rest = 1 / (curvature * self.rest + penalty)
        if self.vectors.shape[1] == self.vectors.shape[2]:
            return (along * inverse) @ self.vectors.mT
        return (gradient * inverse_rest).baddbmm_(along * (inverse - inverse_rest), self.vectors.mT)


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
    def start(cls, features: Tensor, labels: Tensor, c_values: Tensor) -> "_State":
        n_sites, n_rows, width = features.shape
        parameters, gradient, direction = features.new_zeros(3, n_sites, len(c_values), width + 1)
        parameters[..., -1] = labels.mean().logit()
        penalty = (1 / c_values)[:, None].expand(n_sites, -1, -1)
        logits = parameters[..., -1:].repeat(1, 1, n_rows)
        return cls(penalty, parameters, logits, gradient, direction, torch.ones_like(penalty))

    def without_first(self, n: int) -> "_State":
        return _State(*(getattr(self, field.name)[:, n:].contiguous() for field in fields(self)))

    def objective(self, labels: Tensor) -> Tensor:
        loss = softplus(self.logits * (1 - 2 * labels)).sum(-1, keepdim=True)
        return loss + self.penalty * _dot(self.parameters[..., :-1], self.parameters[..., :-1]) / 2


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _turn(state: _State, features: Tensor, labels: Tensor, spectrum: _Spectrum) -> Tensor:
    """Set the gradient and the next direction. Returns each row's curvature."""
    probability = state.logits.sigmoid()
    curvature = torch.addcmul(probability, probability, probability, value=-1)
    residual = probability.sub_(labels)
    by_weights = (state.penalty * state.parameters[..., :-1]).baddbmm_(residual, features)
    by_bias = residual.sum(-1, keepdim=True)
    total = curvature.sum(-1, keepdim=True).clamp_(min=1e-12)
    mean = total / features.shape[1]
    scaled = torch.cat([spectrum.solve(by_weights, mean, state.penalty), by_bias / total], -1)
    gradient = torch.cat([by_weights, by_bias], -1)

    descent = _dot(gradient, scaled)
    # Polak and Ribière's rule, which starts afresh where it would turn negative.
    keep = (
        ((descent - _dot(state.gradient, scaled)) / state.descent).nan_to_num_(0, 0).clamp_(min=0)
    )
    state.direction = keep * state.direction - scaled
    state.gradient, state.descent = gradient, descent
    return curvature


def _advance(state: _State, features: Tensor, curvature: Tensor) -> None:
    """Take a damped Newton step along the direction."""
    weights, bias = state.direction[..., :-1], state.direction[..., -1:]
    change = (weights @ features.mT).add_(bias)
    weighted = curvature.mul_(change).mul_(change)
    bend = weighted.sum(-1, keepdim=True) + state.penalty * _dot(weights, weights)
    step = (-_dot(state.gradient, state.direction) / bend).nan_to_num_(0, 0, 0)
    # The logistic loss's curvature grows at most exponentially along a line. This is the step
    # that such a bound guarantees to descend; it becomes Newton's near the optimum.
    reach = (step * change.abs().amax(-1, keepdim=True)).abs().clamp_(min=1e-6) * DAMP
    step *= reach.log1p() / reach
    state.parameters.addcmul_(step, state.direction)
    state.logits.addcmul_(step, change)


DAMP = 1.0

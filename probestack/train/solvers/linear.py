"""Fit linear probes: logistic or ridge regression on standardised features, with C tuned."""

from functools import partial

import torch
from torch import Tensor

from probestack.train.solvers.base import FitOptions, FittedProbes, LabelledFeatures, standardise
from probestack.train.solvers.logistic import SiteFeatures, Solution, solve
from probestack.train.solvers.losses import LOGISTIC, Loss


def default_c_values(width: int, loss: Loss = LOGISTIC) -> tuple[float, ...]:
    """Return values of C that give an output a prior variance of 0.03 and more, in half decades.

    That variance is C times the number of features. For a logit it goes up to 100.
    """
    halves = range(-3, 2 * loss.largest_variance_exponent + 1)
    return tuple(10 ** (half / 2) / width for half in halves)


def fit(train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions) -> FittedProbes:
    """Solve for each value of C, and keep the one with the lowest validation loss at each site."""
    (features, mean, gain), loss = standardise(train.features), options.loss
    path = sorted(options.c_values or default_c_values(features.shape[2], loss))
    sites, c_values = SiteFeatures.of(features), features.new_tensor(path)
    scaled_validation = LabelledFeatures((validation.features - mean).mul_(gain), validation.labels)
    is_done = partial(_is_past_best, scaled_validation, loss)
    solution = solve(sites, train.labels, c_values, is_done=is_done, loss=loss)

    best = best_c(scaled_validation, solution, loss)
    chosen = torch.arange(len(best), device=best.device), best
    by_output = len(best), loss.n_outputs, -1
    direction = solution.weights[chosen].view(by_output) * gain
    bias = solution.biases[chosen].view(by_output)

    def predict(raw: Tensor) -> Tensor:
        return (direction @ (raw - mean).mT + bias).squeeze(1)

    raw_bias = bias[..., 0] - (direction * mean).sum(-1)
    return FittedProbes(
        weights={"direction": direction.squeeze(1), "bias": raw_bias.squeeze(1)},
        logits=predict,
        c=torch.tensor(path, dtype=torch.float64)[best.cpu()],
        converged=solution.converged[chosen],
        out_of_fold=None
        if options.folds is None
        else _out_of_fold(sites, train.labels, c_values[best], options.folds),
    )


def best_c(
    scaled_validation: LabelledFeatures, solution: Solution, loss: Loss = LOGISTIC
) -> Tensor:
    """Return the index of each site's best C, given validation rows scaled like training rows."""
    # The loss is steadier than a ranking metric, and leaves the probabilities calibrated.
    products = solution.weights.flatten(1, -2) @ scaled_validation.features.mT
    outputs = products + solution.biases.flatten(1)[..., None]
    losses = loss.total(outputs.unflatten(1, (-1, loss.n_outputs)), scaled_validation.labels)
    return losses.flatten(1).argmin(1)


def _is_past_best(scaled_validation: LabelledFeatures, loss: Loss, solution: Solution) -> Tensor:
    """Return whether each site has converged up to the value of C after its best.

    Larger values take the longest, so they are not waited for.
    """
    indices = torch.arange(solution.converged.shape[1], device=scaled_validation.labels.device)
    is_needless = indices > best_c(scaled_validation, solution, loss)[:, None] + 1
    return (solution.converged | is_needless).all(1)


def _out_of_fold(sites: SiteFeatures, labels: Tensor, c: Tensor, folds: Tensor) -> Tensor:
    """Return each training row's logit from the fold that held it out.

    The folds start from zero, because the full fit has seen the held-out labels.
    """
    solution = solve(sites, labels, c[:, None].expand(-1, len(folds)), left_out=folds)
    return (
        (sites.features.over_features(solution.weights) + solution.biases[..., None]) * folds
    ).sum(1)

"""Fit linear probes: L2 logistic regression on standardised features, with C tuned."""

from functools import partial

import torch
from torch import Tensor

from probestack.train.solvers.base import (
    FitOptions,
    FittedProbes,
    LabelledFeatures,
    log_loss,
    standardise,
)
from probestack.train.solvers.logistic import SiteFeatures, Solution, solve


def default_c_values(width: int) -> tuple[float, ...]:
    """Return values of C that give a logit a prior variance of 0.03 to 100, in half decades.

    That variance is C times the number of features.
    """
    return tuple(10 ** (half / 2) / width for half in range(-3, 5))


def fit(train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions) -> FittedProbes:
    """Solve for each value of C, and keep the one with the lowest validation loss at each site."""
    features, mean, gain = standardise(train.features)
    path = sorted(options.c_values or default_c_values(features.shape[2]))
    sites, c_values = SiteFeatures.of(features), features.new_tensor(path)
    scaled_validation = LabelledFeatures((validation.features - mean).mul_(gain), validation.labels)
    solution = solve(
        sites, train.labels, c_values, is_done=partial(_is_past_best, scaled_validation)
    )

    best = best_c(scaled_validation, solution)
    chosen = torch.arange(len(best), device=best.device), best
    direction, bias = solution.weights[chosen] * gain[:, 0], solution.biases[chosen]

    def predict(raw: Tensor) -> Tensor:
        return (direction[:, None] @ (raw - mean).mT)[:, 0] + bias[:, None]

    return FittedProbes(
        weights={"direction": direction, "bias": bias - (direction * mean[:, 0]).sum(-1)},
        logits=predict,
        c=torch.tensor(path, dtype=torch.float64)[best.cpu()],
        converged=solution.converged[chosen],
        out_of_fold=None
        if options.folds is None
        else _out_of_fold(sites, train.labels, c_values[best], options.folds),
    )


def best_c(scaled_validation: LabelledFeatures, solution: Solution) -> Tensor:
    """Return the index of each site's best C, given validation rows scaled like training rows."""
    # Log loss is steadier than a ranking metric, and leaves the probabilities calibrated.
    logits = solution.weights @ scaled_validation.features.mT + solution.biases[..., None]
    return log_loss(logits, scaled_validation.labels).argmin(1)


def _is_past_best(scaled_validation: LabelledFeatures, solution: Solution) -> Tensor:
    """Return whether each site has converged up to the value of C after its best.

    Larger values take the longest, so they are not waited for.
    """
    indices = torch.arange(solution.converged.shape[1], device=scaled_validation.labels.device)
    return (solution.converged | (indices > best_c(scaled_validation, solution)[:, None] + 1)).all(
        1
    )


def _out_of_fold(sites: SiteFeatures, labels: Tensor, c: Tensor, folds: Tensor) -> Tensor:
    """Return each training row's logit from the fold that held it out.

    The folds start from zero, because the full fit has seen the held-out labels.
    """
    solution = solve(sites, labels, c[:, None].expand(-1, len(folds)), left_out=folds)
    return (
        (sites.features.over_features(solution.weights) + solution.biases[..., None]) * folds
    ).sum(1)

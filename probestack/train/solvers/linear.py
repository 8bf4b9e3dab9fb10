"""The linear probe: standardised L2 logistic regression, with C chosen on validation rows."""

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
    """C times the width is the prior variance of a logit: 0.03 to 100, in half decades."""
    return tuple(10 ** (half / 2) / width for half in range(-3, 5))


def fit(train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions) -> FittedProbes:
    features, mean, gain = standardise(train.features)
    path = sorted(options.c_values or default_c_values(features.shape[2]))
    sites, c_values = SiteFeatures.of(features), features.new_tensor(path)
    held_out = LabelledFeatures((validation.features - mean).mul_(gain), validation.labels)
    solution = solve(sites, train.labels, c_values, suffices=partial(_is_past_best, held_out))

    best = best_c(held_out, solution)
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


def best_c(held_out: LabelledFeatures, solution: Solution) -> Tensor:
    """Its place in each site's path. `held_out` is standardised as the training rows are."""
    # Log loss is steadier than a ranking metric, and leaves the probabilities calibrated.
    logits = solution.weights @ held_out.features.mT + solution.biases[..., None]
    return log_loss(logits, held_out.labels).argmin(1)


def _is_past_best(held_out: LabelledFeatures, solution: Solution) -> Tensor:
    """Whether all is solved up to the value of C after the best. Larger ones take the longest."""
    places = torch.arange(solution.converged.shape[1], device=held_out.labels.device)
    return (solution.converged | (places > best_c(held_out, solution)[:, None] + 1)).all(1)


def _out_of_fold(sites: SiteFeatures, labels: Tensor, c: Tensor, folds: Tensor) -> Tensor:
    """From zero, and not from the whole fit, which has seen the labels that are held out."""
    solution = solve(sites, labels, c[:, None].expand(-1, len(folds)), left_out=folds)
    return (
        (sites.features.over_features(solution.weights) + solution.biases[..., None]) * folds
    ).sum(1)

"""The linear probe: standardised L2 logistic regression, with C chosen on validation rows."""

import torch
from torch import Tensor

from probestack.train.logistic import Sites, solve
from probestack.train.probe import Examples, Fitted, Options, log_loss, standardise


def default_c_values(width: int) -> tuple[float, ...]:
    """C times the width is the prior variance of a logit: 0.03 to 100, in half decades."""
    return tuple(10 ** (half / 2) / width for half in range(-3, 5))


def fit(train: Examples, validation: Examples, options: Options) -> Fitted:
    features, mean, gain = standardise(train.features)
    path = sorted(options.c_values or default_c_values(features.shape[2]))
    sites, c_values = Sites.of(features), features.new_tensor(path)
    solution = solve(sites, train.labels, c_values)

    directions = solution.weights * gain  # (site, c, feature), for unscaled features
    held_out = directions @ (validation.features - mean).mT + solution.biases[..., None]
    # Log loss is steadier than a ranking metric, and leaves the probabilities calibrated.
    best = log_loss(held_out, validation.labels).argmin(1)
    chosen = torch.arange(len(best), device=best.device), best
    direction, bias = directions[chosen], solution.biases[chosen]

    def predict(raw: Tensor) -> Tensor:
        return (direction[:, None] @ (raw - mean).mT)[:, 0] + bias[:, None]

    return Fitted(
        weights={"direction": direction, "bias": bias - (direction * mean[:, 0]).sum(-1)},
        logits=predict,
        c=torch.tensor(path, dtype=torch.float64)[best.cpu()],
        converged=solution.converged[chosen],
        out_of_fold=None
        if options.folds is None
        else _out_of_fold(sites, train.labels, c_values[best], options.folds),
    )


def _out_of_fold(sites: Sites, labels: Tensor, c: Tensor, folds: Tensor) -> Tensor:
    """From zero, and not from the whole fit, which has seen the labels that are held out."""
    solution = solve(sites, labels, c[:, None].expand(-1, len(folds)), left_out=folds)
    return (
        (sites.features.over_features(solution.weights) + solution.biases[..., None]) * folds
    ).sum(1)


def logits(weights: dict[str, Tensor], raw: Tensor) -> Tensor:
    # In float64, since the bias cancels the features' means, which may be in the thousands.
    products = raw.double() @ weights["direction"].double()[..., None]
    return products[..., 0] + weights["bias"][:, None]

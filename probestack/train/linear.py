"""The linear probe: standardised L2 logistic regression, with C chosen on validation rows."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from probestack.train.logistic import solve
from probestack.train.probe import Examples, Fitted, Options, standardise


def default_c_values(width: int) -> tuple[float, ...]:
    """C times the width is the prior variance of a logit: 0.03 to 100, in half decades."""
    return tuple(10 ** (half / 2) / width for half in range(-3, 5))


def fit(train: Examples, validation: Examples, options: Options) -> Fitted:
    features, mean, gain = standardise(train.features)
    path = sorted(options.c_values or default_c_values(features.shape[2]))
    solution = solve(features, train.labels, features.new_tensor(path))

    directions = solution.weights * gain  # (site, c, feature), for unscaled features
    logits = directions @ (validation.features - mean).mT + solution.biases[..., None]
    # Log loss is steadier than a ranking metric, and leaves the probabilities calibrated.
    best = softplus(logits * (1 - 2 * validation.labels)).sum(-1).argmin(1)
    chosen = torch.arange(len(best), device=best.device), best
    direction, bias = directions[chosen], solution.biases[chosen]

    def predict(raw: Tensor) -> Tensor:
        return (direction[:, None] @ (raw - mean).mT)[:, 0] + bias[:, None]

    return Fitted(
        weights={"direction": direction, "bias": bias - (direction * mean[:, 0]).sum(-1)},
        logits=predict,
        c=torch.tensor(path, dtype=torch.float64)[best.cpu()],
        converged=solution.converged[chosen],
    )

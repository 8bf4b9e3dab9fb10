"""Fit contrast-consistent search (Burns et al., 2023) for many sites and restarts at once.

A row's features are its state after "Yes", followed by its state after "No". The labels only decide
the sign.
"""

from functools import partial

import torch
from torch import Tensor

from probestack.methods.networks import ccs_logits, ccs_probabilities
from probestack.train.solvers.base import FitOptions, FittedProbes, LabelledFeatures, standardise

EPOCHS = 1000
RESTARTS = 10
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.01


def loss(yes: Tensor, no: Tensor) -> Tensor:
    """Return the CCS loss, which is low if the probabilities sum to one and are far from a half."""
    return ((yes + no - 1).square() + yes.minimum(no).square()).mean(-1)


def initial_weights(width: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw directions (restart, feature) and biases (restart, 1) as `nn.Linear` does."""
    drawn = (2 * torch.rand(RESTARTS, width + 1, generator=generator) - 1) / width**0.5
    return drawn[:, :-1], drawn[:, -1:]


def fit(train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions) -> FittedProbes:
    """Keep each site's restart with the lowest training loss."""
    # This centres the two halves separately, so a probe cannot just detect "Yes" or "No".
    features, mean, gain = standardise(train.features)
    start = initial_weights(features.shape[2] // 2, torch.Generator().manual_seed(options.seed))
    directions, biases = (
        part.to(features.device).repeat(len(features), 1, 1).requires_grad_() for part in start
    )
    rate = options.learning_rate or LEARNING_RATE
    optimiser = torch.optim.AdamW([directions, biases], rate, weight_decay=WEIGHT_DECAY, fused=True)
    for _ in range(options.epochs or EPOCHS):
        optimiser.zero_grad()
        loss(*ccs_probabilities(directions, biases, features)).sum().backward()
        optimiser.step()

    with torch.no_grad():
        yes, no = ccs_probabilities(directions, biases, features)
        best = torch.arange(len(yes), device=yes.device), loss(yes, no).argmin(1)
        sign = torch.where((yes - no)[best] @ (train.labels - train.labels.mean()) < 0, -1, 1)
        weights = {
            "direction": directions[best] * sign[:, None],
            "bias": biases[best][:, 0] * sign,
            "mean": mean[:, 0],
            "gain": gain[:, 0],
        }
    return FittedProbes(weights, partial(ccs_logits, weights))

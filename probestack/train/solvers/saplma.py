"""Fit SAPLMA's network (Azaria and Mitchell, 2023) for many sites at once."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.optim.adam import adam

from probestack.errors import ConfigError
from probestack.methods.networks import SAPLMA_WIDTHS, saplma_forward, saplma_logits
from probestack.train.solvers.base import (
    FitOptions,
    FittedProbes,
    LabelledFeatures,
    log_loss,
    standardise,
)

EPOCHS = 5
BATCH_ROWS = 32
LEARNING_RATE = 1e-3


def initial_weights(n_sites: int, width: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Draw weights as `nn.Linear` does. All sites start alike, so batching changes no result."""
    weights = {}
    for index, (n_in, n_out) in enumerate(pairwise((width, *SAPLMA_WIDTHS, 1))):
        for name, shape in (f"weight_{index}", (n_in, n_out)), (f"bias_{index}", (1, n_out)):
            drawn = (2 * torch.rand(shape, generator=generator) - 1) / n_in**0.5
            weights[name] = drawn.repeat(n_sites, 1, 1)
    return weights


def fit(train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions) -> FittedProbes:
    """Keep each site's weights from the epoch with its lowest validation loss."""
    features, mean, gain = standardise(train.features)
    scaled_validation = (validation.features - mean) * gain
    n_sites, n_rows, width = features.shape
    generator = torch.Generator().manual_seed(options.seed)
    best = {
        name: tensor.to(features.device)
        for name, tensor in initial_weights(n_sites, width, generator).items()
    }
    weights = {name: tensor.clone().requires_grad_() for name, tensor in best.items()}
    rate = options.learning_rate or LEARNING_RATE
    step = _adam(list(weights.values()), rate)
    best_loss = features.new_full((n_sites,), torch.inf)

    for _ in range(options.epochs or EPOCHS):
        for rows in (
            torch.randperm(n_rows, generator=generator).to(features.device).split(BATCH_ROWS)
        ):
            step(log_loss(saplma_forward(weights, features[:, rows]), train.labels[rows]).sum())
        with torch.no_grad():
            loss = log_loss(saplma_forward(weights, scaled_validation), validation.labels)
            better = (loss < best_loss)[:, None, None]
            best = {name: torch.where(better, weights[name], best[name]) for name in best}
            best_loss = best_loss.fmin(loss)

    if not best_loss.isfinite().all():
        # Such a site would keep its initial weights, and pass for a trained probe.
        raise ConfigError(
            f"SAPLMA's network diverged at a rate of {rate:g}; lower --learning-rate."
        )
    saved = {**best, "mean": mean[:, 0], "gain": gain[:, 0]}
    return FittedProbes(saved, partial(saplma_logits, saved))


def _adam(weights: list[Tensor], rate: float) -> Callable[[Tensor], None]:
    """Return a function that takes a step of Adam, with its usual settings, to lower a loss.

    Every run trains this network as a baseline, and `torch.optim.Adam` would first import torch's
    compiler, which takes longer than the training.
    """
    means, squares = ([torch.zeros_like(each) for each in weights] for _ in range(2))
    counts = [each.new_zeros(()) for each in weights]

    def step(loss: Tensor) -> None:
        gradients = list(torch.autograd.grad(loss, weights))
        with torch.no_grad():
            adam(
                *(weights, gradients, means, squares, [], counts),
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=rate,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )

    return step

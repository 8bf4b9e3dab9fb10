"""Fit cross-layer attention probing (Suresh et al., 2025), one probe that reads every layer.

Its features are (1, row, layer, feature).
"""

import threading
from collections.abc import Iterator
from functools import partial
from math import cos, pi

import torch
from torch import Tensor

from probestack.methods.networks import ClapNetwork, clap_logits
from probestack.train.solvers.base import (
    FitOptions,
    FittedProbes,
    LabelledFeatures,
    log_loss,
    standardise,
)

EPOCHS = 50
BATCH_ROWS = 128
LEARNING_RATES = (5e-5, 5e-4, 5e-3, 0.05, 0.5)
WEIGHT_DECAY = 1e-5

# Dropout draws from torch's global generator, which a worker's threads share.
_generator_in_use = threading.Lock()


def fit(train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions) -> FittedProbes:
    """Keep the weights with the lowest validation loss over all learning rates and epochs."""
    features, mean, gain = (part[0] for part in standardise(train.features))
    best: dict[str, Tensor] = {}
    best_loss = torch.inf
    with _generator_in_use, torch.random.fork_rng():
        for rate in [options.learning_rate] if options.learning_rate else LEARNING_RATES:
            torch.manual_seed(options.seed)
            for state in _epochs(features, train.labels, rate, options.epochs or EPOCHS):
                weights = {name: part[None].clone() for name, part in state.items()}
                weights |= {"mean": mean, "gain": gain}
                # The batches were balanced, so the bias is corrected by the classes' true odds.
                weights["output.bias"] += train.labels.mean().logit()
                loss = log_loss(clap_logits(weights, validation.features), validation.labels).item()
                if loss < best_loss or not best:
                    best, best_loss = weights, loss
    return FittedProbes(best, partial(clap_logits, best))


def _epochs(
    features: Tensor, labels: Tensor, rate: float, n_epochs: int
) -> Iterator[dict[str, Tensor]]:
    """Train on class-balanced batches, and yield the network's state after each epoch."""
    network = ClapNetwork(features.shape[-1]).to(features.device)
    groups = [
        {"params": [parameter], "weight_decay": 0 if "bias" in name else WEIGHT_DECAY}
        for name, parameter in network.named_parameters()
    ]
    optimiser = torch.optim.AdamW(groups, rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, partial(_rate_multiplier, n_epochs))
    sampling_weights = torch.where(labels.bool(), 1 / labels.sum(), 1 / (1 - labels).sum())
    for _ in range(n_epochs):
        for rows in sampling_weights.multinomial(len(labels), replacement=True).split(BATCH_ROWS):
            optimiser.zero_grad()
            log_loss(network(features[rows]), labels[rows]).backward()
            optimiser.step()
        schedule.step()
        yield network.state_dict()


def _rate_multiplier(n_epochs: int, epoch: int) -> float:
    """Warm up from 0.1 over the first tenth of the epochs, and then decay as a cosine."""
    warm_up = n_epochs // 10
    if epoch < warm_up:
        return 0.1 + 0.9 * epoch / warm_up
    return (1 + cos(pi * (epoch - warm_up) / (n_epochs - warm_up))) / 2

"""Fit mass-mean probes (Marks and Tegmark, 2023): the line between the two classes' means."""

from functools import partial

import torch

from probestack.methods.networks import linear_logits
from probestack.train.solvers.base import FitOptions, FittedProbes, LabelledFeatures


def fit(train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions) -> FittedProbes:
    """Scale the logit as if the classes were normal along the line, with equal variance."""
    wrong = train.labels.bool()
    classes = train.features[:, ~wrong].float(), train.features[:, wrong].float()
    low, high = (rows.mean(1, keepdim=True) for rows in classes)
    line = high - low  # (site, 1, feature)
    spread = torch.cat([(classes[0] - low) @ line.mT, (classes[1] - high) @ line.mT], dim=1)
    gap = line.square().sum(-1)
    # The floor is for classes that do not vary along the line; 0 / 0 is for a constant site.
    variance = spread.square().mean(1).maximum(gap.square() / 1000)
    direction = line[:, 0] * (gap / variance).nan_to_num()
    bias = train.labels.mean().logit() - (direction * (low + high)[:, 0] / 2).sum(-1)
    weights = {"direction": direction, "bias": bias}
    return FittedProbes(weights, partial(linear_logits, weights))

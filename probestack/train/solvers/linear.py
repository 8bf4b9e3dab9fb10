"""Fit linear probes: logistic or ridge regression on standardised features, with C tuned."""

from dataclasses import dataclass

import torch
from torch import Tensor

from probestack.train.solvers.base import (
    FitOptions,
    FittedProbes,
    LabelledFeatures,
    centred,
    in_parts,
    standardise,
)
from probestack.train.solvers.logistic import SiteFeatures, Solution, outputs_of, solve
from probestack.train.solvers.losses import LOGISTIC, Loss
from probestack.train.solvers.products import Products, fastest_dtype, products_of

# To gain this share of the validation loss or less, no value of C is worth more solving.
_TIE = 3e-4


def default_c_values(width: int, loss: Loss = LOGISTIC) -> tuple[float, ...]:
    """Return values of C that give an output a prior variance of 0.03 and more, in half decades.

    That variance is C times the number of features. For a logit it goes up to 100.
    """
    halves = range(-3, 2 * loss.largest_variance_exponent + 1)
    return tuple(10 ** (half / 2) / width for half in halves)


@torch.inference_mode()
def fit(train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions) -> FittedProbes:
    """Survey the values of C until each site's best is clear, and then solve for that one."""
    (features, mean, gain), loss = standardise(train.features), options.loss
    path = sorted(options.c_values or default_c_values(features.shape[2], loss))
    sites, c_values = SiteFeatures.of(features), features.new_tensor(path)
    scaled = centred(validation.features, mean).mul_(gain)
    judge = _Judge(products_of(scaled.to(fastest_dtype(scaled.device))), validation.labels, loss)
    survey = solve(
        sites, train.labels, c_values, is_done=judge.is_sure, loss=loss, may_be_rough=True
    )
    best = judge.losses(survey).argmin(1, keepdim=True)
    start = survey.parameters.take_along_dim(best[..., None, None], 1)
    solution = solve(sites, train.labels, c_values[best], loss=loss, start=start)

    parameters = solution.parameters[:, 0]  # (site, output, feature + 1)
    direction, bias = parameters[..., :-1] * gain, parameters[..., -1:]

    def predict(raw: Tensor) -> Tensor:
        parts = [direction @ (part.float() - mean).mT for part in in_parts(raw)]
        return (torch.cat(parts, 2) + bias).squeeze(1)

    raw_bias = bias[..., 0] - (direction * mean).sum(-1)
    return FittedProbes(
        weights={"direction": direction.squeeze(1), "bias": raw_bias.squeeze(1)},
        logits=predict,
        c=torch.tensor(path, dtype=torch.float64)[best[:, 0].cpu()],
        converged=solution.converged[:, 0],
        out_of_fold=None
        if options.folds is None
        else _out_of_fold(sites, train.labels, c_values[best], options.folds),
    )


@dataclass(frozen=True)
class _Judge:
    """Compares the values of C on validation rows, which are scaled like the training rows."""

    features: Products
    labels: Tensor
    loss: Loss

    def losses(self, solution: Solution) -> Tensor:
        """Return the validation losses, as (site, c)."""
        # The loss is steadier than a ranking metric, and leaves the probabilities calibrated.
        outputs = outputs_of(solution.parameters, self.features)
        return self.loss.total(outputs, self.labels).flatten(1)

    def is_sure(self, solution: Solution) -> Tensor:
        """Return whether further solving is unlikely to show a clearly better C at each site.

        Values beyond the one after the best take the longest, so they are not waited for.
        """
        losses = self.losses(solution)
        # Errors in the weights that add a share to the objective change the loss on new rows with
        # a variance of about that share of the loss, and `excess` bounds the share.
        doubt = (solution.excess * losses).sqrt().masked_fill_(solution.converged, 0)
        best = losses.argmin(1, keepdim=True)
        cannot_win = losses - doubt >= (losses * (1 - _TIE) + doubt).gather(1, best)
        places = torch.arange(losses.shape[1], device=losses.device)
        return (cannot_win | (places == best) | (places > best + 1)).all(1)


def _out_of_fold(sites: SiteFeatures, labels: Tensor, c: Tensor, folds: Tensor) -> Tensor:
    """Return each training row's logit from the fold that held it out. `c` is (site, 1).

    The folds start from zero, because the full fit has seen the held-out labels.
    """
    solution = solve(sites, labels, c.expand(-1, len(folds)), left_out=folds)
    return (outputs_of(solution.parameters, sites.for_checking.products)[:, :, 0] * folds).sum(1)

"""Any scikit-learn classifier as a probe: a copy for each site, on standardised features.

It saves no weights, since that would take a pickle.
"""

from collections.abc import Callable

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from probestack.errors import ConfigError, first_line
from probestack.methods.rules import fit_logit
from probestack.train.solvers.base import FitOptions, FittedProbes, LabelledFeatures, standardise


def fit(train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions) -> FittedProbes:
    features, mean, gain = standardise(train.features)

    def scaled(raw: Tensor) -> np.ndarray:
        return ((raw - mean) * gain).cpu().numpy()

    labels, held_labels = (rows.labels.cpu().numpy().astype(int) for rows in (train, validation))
    pairs = zip(features.cpu().numpy(), scaled(validation.features), strict=True)
    try:
        fitted = [_fit_one(site, labels, held, held_labels, options) for site, held in pairs]
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"The probe {type(options.estimator).__name__} cannot be fitted: {first_line(error)}."
        ) from None

    def predict(raw: Tensor) -> Tensor:
        sites = zip(fitted, scaled(raw), strict=True)
        return torch.stack([logits(site) for logits, site in sites]).float()

    return FittedProbes({}, predict)


def _fit_one(
    features: np.ndarray,
    labels: np.ndarray,
    held_features: np.ndarray,
    held_labels: np.ndarray,
    options: FitOptions,
) -> Callable[[np.ndarray], Tensor]:
    """The function from features to logits."""
    estimator = clone(options.estimator)
    unseeded = {
        name: options.seed
        for name, value in estimator.get_params().items()
        if name.endswith("random_state") and value is None
    }
    estimator.set_params(**unseeded).fit(features, labels)
    if hasattr(estimator, "predict_proba"):
        # Some, such as nearest neighbours, find fault with their settings only now.
        estimator.predict_proba(held_features[:1])
        return lambda rows: torch.tensor(estimator.predict_proba(rows)[:, 1]).logit(eps=1e-7)
    (slope,), bias = fit_logit(estimator.decision_function(held_features)[None], held_labels)
    return lambda rows: torch.tensor(slope * estimator.decision_function(rows) + bias)

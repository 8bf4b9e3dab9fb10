"""Fit a copy of any scikit-learn classifier at each site, on standardised features.

No weights are saved, since that would need a pickle.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from probestack.errors import ConfigError, first_line
from probestack.methods.rules import fit_logistic, sigmoid
from probestack.train.solvers.base import FitOptions, FittedProbes, LabelledFeatures, standardise


def fit(train: LabelledFeatures, validation: LabelledFeatures, options: FitOptions) -> FittedProbes:
    features, mean, gain = standardise(train.features)

    def scaled(raw: Tensor) -> np.ndarray:
        return ((raw - mean) * gain).cpu().numpy()

    labels, validation_labels = (
        rows.labels.cpu().numpy().astype(int) for rows in (train, validation)
    )
    pairs = zip(features.cpu().numpy(), scaled(validation.features), strict=True)
    try:
        fitted = [
            _fit_one(site, labels, unseen, validation_labels, options) for site, unseen in pairs
        ]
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
    validation_features: np.ndarray,
    validation_labels: np.ndarray,
    options: FitOptions,
) -> Callable[[np.ndarray], Tensor]:
    """Fit one site's classifier, and return its function from features to logits."""
    estimator = clone(options.estimator)
    unseeded = {
        name: options.seed % 2**32
        for name, value in estimator.get_params().items()
        if name.endswith("random_state") and value is None
    }
    estimator.set_params(**unseeded).fit(features, labels)
    if hasattr(estimator, "predict_proba"):
        # Some classifiers, such as nearest neighbours, check their settings only when predicting.
        estimator.predict_proba(validation_features[:1])
        return partial(_logits_of_probabilities, estimator)
    (slope,), bias = fit_logistic(
        estimator.decision_function(validation_features)[None], validation_labels
    )
    return lambda rows: torch.tensor(slope * estimator.decision_function(rows) + bias)


def _logits_of_probabilities(estimator: Any, features: np.ndarray) -> Tensor:
    """Prefer the classifier's own log-odds, which do not saturate, if they are its logits."""
    probabilities = estimator.predict_proba(features)[:, 1]
    odds = _log_odds(estimator, features)
    if odds is not None and np.allclose(sigmoid(odds), probabilities, rtol=0, atol=1e-6):
        return torch.tensor(odds)
    return torch.tensor(probabilities).logit(eps=1e-7)


def _log_odds(estimator: Any, features: np.ndarray) -> np.ndarray | None:
    """Return what may be a classifier's log-odds, or None if it has no finite ones."""
    if hasattr(estimator, "decision_function"):
        odds = estimator.decision_function(features)
    elif hasattr(estimator, "predict_log_proba"):
        with np.errstate(divide="ignore"):
            odds = np.diff(estimator.predict_log_proba(features))[:, 0]
    else:
        return None
    return odds if np.isfinite(odds).all() else None

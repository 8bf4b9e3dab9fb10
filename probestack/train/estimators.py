"""Any scikit-learn classifier as a probe: a copy for each site, on standardised features.

It saves no weights, since that would take a pickle.
"""

from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from probestack.errors import ConfigError, first_line
from probestack.train.probe import Examples, Fitted, Options, standardise


def fit(train: Examples, validation: Examples, options: Options) -> Fitted:
    features, mean, gain = standardise(train.features)
    labels = train.labels.cpu().numpy().astype(int)
    fitted = [_fit_one(site, labels, options) for site in features.cpu().numpy()]

    def predict(raw: Tensor) -> Tensor:
        sites = ((raw - mean) * gain).cpu().numpy()
        return torch.stack([_logits(*pair) for pair in zip(fitted, sites, strict=True)])

    return Fitted({}, predict)


def _fit_one(features: np.ndarray, labels: np.ndarray, options: Options) -> Any:
    estimator = clone(options.estimator)
    unseeded = {
        name: options.seed
        for name, value in estimator.get_params().items()
        if name.endswith("random_state") and value is None
    }
    try:
        return estimator.set_params(**unseeded).fit(features, labels)
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"The probe {type(estimator).__name__} cannot be fitted: {first_line(error)}."
        ) from None


def _logits(estimator: Any, features: np.ndarray) -> Tensor:
    if hasattr(estimator, "predict_proba"):
        return torch.from_numpy(estimator.predict_proba(features)[:, 1]).logit(eps=1e-7).float()
    return torch.from_numpy(estimator.decision_function(features)).float()

"""Fit a logistic regression to a few inputs that can only raise its probability."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit


def fit_rising(
    inputs: np.ndarray, targets: np.ndarray, penalty: float, least_weight: float = 0
) -> tuple[np.ndarray, float, float]:
    """Fit weights and a bias to inputs (input, item), and to targets from 0 to 1.

    Without the bound, inputs that are nearly alike get large weights of opposite signs, which do
    not hold on other data. With it, an input that adds nothing gets a weight of exactly zero.

    Returns:
        The weights for the raw inputs, the bias, and the mean loss with its penalty.
    """
    mean, scale = inputs.mean(1, dtype=float), inputs.std(1, dtype=float)
    scale[scale < 1e-6] = 1
    standard = (inputs - mean[:, None]) / scale[:, None]

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = parameters[:-1], parameters[-1]
        logits = weights @ standard + bias
        loss = (np.logaddexp(0, logits) - targets * logits).mean() + penalty / 2 * weights @ weights
        errors = (expit(logits) - targets) / len(targets)
        return loss, np.append(standard @ errors + penalty * weights, errors.sum())

    bounds = [(least_weight, None)] * len(inputs) + [(None, None)]
    start = np.append(np.full(len(inputs), least_weight), 0)
    found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds)
    weights = found.x[:-1] / scale
    return weights, float(found.x[-1] - weights @ mean), float(found.fun)

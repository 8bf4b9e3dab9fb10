"""How far the solver's objective is from scikit-learn's converged one, both in float64."""

import warnings

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from probestack.train.solvers.base import standardise
from probestack.train.solvers.logistic import SiteFeatures, solve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def objective(scaled, labels, c, weights, bias):
    margins = (scaled @ weights + bias) * np.where(labels, 1, -1)
    return c * np.logaddexp(0, -margins).sum() + weights @ weights / 2


def worst_gap(sites, labels, c_values):
    """The largest relative difference over (site, row, feature) sites and all values of C."""
    x, y, c = (
        torch.tensor(a, dtype=torch.float32, device=DEVICE) for a in (sites, labels, c_values)
    )
    solution = solve(SiteFeatures.of(standardise(x)[0]), y, c)
    assert solution.converged.all()
    weights, biases = (
        solution.weights.double().cpu().numpy(),
        solution.biases.double().cpu().numpy(),
    )
    gaps = []
    for site, features in enumerate(sites):
        scaled = StandardScaler().fit_transform(features.astype(float))
        exact = LogisticRegression(
            solver="newton-cholesky", tol=1e-10, max_iter=500, warm_start=True
        )
        for index, value in enumerate(c_values):
            with warnings.catch_warnings(action="ignore"):
                exact.set_params(C=value).fit(scaled, labels)
            least = objective(scaled, labels, value, exact.coef_[0], exact.intercept_[0])
            ours = objective(scaled, labels, value, weights[site, index], biases[site, index])
            gaps.append(abs(ours / least - 1))
    return max(gaps)

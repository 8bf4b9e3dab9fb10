"""Multinomial and ridge probes against scikit-learn, on the same objective."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from probestack.train.solvers.base import standardise
from probestack.train.solvers.linear import default_c_values
from probestack.train.solvers.logistic import SiteFeatures, solve
from probestack.train.solvers.losses import MultinomialLoss, SquaredLoss
from tests.support.objective import DEVICE
from tests.train.test_logistic import make_data

KINDS = ["plain", "constant", "collinear", "outliers"]
SHAPES = [(400, 12), (60, 140)]


def sites_and_signal(n_rows, width):
    sites = np.stack([make_data(kind, n_rows, width)[0] for kind in KINDS])
    signal = sites[0, :, :3].sum(1)
    return sites, signal / signal.std() + np.random.default_rng(1).normal(size=n_rows) / 2


def solved(sites, labels, loss, c_values):
    """Yield each site's scaled features with each C, and its weights and bias."""
    x, y, c = (
        torch.tensor(a, dtype=torch.float32, device=DEVICE) for a in (sites, labels, c_values)
    )
    solution = solve(SiteFeatures.of(standardise(x)[0]), y, c, loss=loss)
    assert solution.converged.all()
    weights, biases = (a.double().cpu().numpy() for a in (solution.weights, solution.biases))
    for site, features in enumerate(sites):
        scaled = StandardScaler().fit_transform(features.astype(float))
        for index, value in enumerate(c_values):
            yield scaled, value, weights[site, index], biases[site, index]


@pytest.mark.parametrize(("n_rows", "width"), SHAPES)
def test_the_multinomial_objective_is_scikit_learns(n_rows, width):
    sites, signal = sites_and_signal(n_rows, width)
    labels = np.searchsorted(np.quantile(signal, [0.03, 0.3, 0.4]), signal)

    def objective(scaled, c, weights, bias):
        losses = -log_softmax(scaled @ weights.T + bias, axis=1)[range(n_rows), labels]
        return c * losses.sum() + (weights**2).sum() / 2

    c_values = [*default_c_values(width)[::3], 10.0]
    for scaled, c, weights, bias in solved(sites, labels, MultinomialLoss(4), c_values):
        exact = LogisticRegression(C=c, solver="newton-cg", tol=1e-8).fit(scaled, labels)
        least = objective(scaled, c, exact.coef_, exact.intercept_)
        assert objective(scaled, c, weights, bias) == pytest.approx(least, rel=1e-4)


@pytest.mark.parametrize(("n_rows", "width"), SHAPES)
def test_the_ridge_objective_is_scikit_learns(n_rows, width):
    sites, labels = sites_and_signal(n_rows, width)

    def objective(scaled, c, weights, bias):
        return c * ((scaled @ weights + bias - labels) ** 2).sum() + weights @ weights

    loss = SquaredLoss()
    for scaled, c, weights, bias in solved(sites, labels, loss, default_c_values(width, loss)):
        exact = Ridge(alpha=1 / c).fit(scaled, labels)
        least = objective(scaled, c, exact.coef_, exact.intercept_)
        assert objective(scaled, c, weights, bias) == pytest.approx(least, rel=1e-4)

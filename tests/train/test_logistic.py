"""The solver against scikit-learn, on the CPU and on CUDA where there is one."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from probestack.train.solvers import linear
from probestack.train.solvers.base import FitOptions, LabelledFeatures, standardise
from probestack.train.solvers.logistic import SiteFeatures, solve
from tests.support.objective import DEVICE, objective, worst_gap


def make_data(kind, n_rows, width, seed=0):
    random = np.random.default_rng(seed)
    mixing = random.normal(size=(width, width)) / np.arange(1, width + 1)[:, None]
    features = random.normal(size=(n_rows, width)) @ mixing
    signal = features[:, :3].sum(1) / features[:, :3].sum(1).std()
    labels = signal + random.normal(size=n_rows) > 0
    match kind:
        case "constant":
            features[:, 3::2] = 1234.567
        case "all constant":
            features[:] = 0.1
        case "collinear":
            features[:, 3:] = features[:, :3] @ random.normal(size=(3, width - 3))
        case "separable":
            labels = signal > 0
            features[:, 0] += 5 * features[:, 0].std() * labels
        case "imbalanced":
            labels = np.argsort(np.argsort(-signal - random.normal(size=n_rows))) < n_rows // 51
        case "outliers":
            features[:3] *= 300
            features[:, 5] += 25_000
    return features.astype(np.float32), labels


KINDS = ["plain", "constant", "all constant", "collinear", "separable", "imbalanced", "outliers"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n_rows", "width"), [(1020, 16), (510, 200), (102, 300)])
def test_the_objective_is_scikit_learns(kind, n_rows, width):
    features, labels = make_data(kind, n_rows, width)
    c_values = sorted([*linear.default_c_values(width), 1.0, 100.0])
    assert worst_gap(features[None], labels, c_values) < 1e-4


def test_sites_in_one_batch_do_not_disturb_each_other():
    sites = np.stack([make_data(kind, 400, 12, seed)[0] for seed, kind in enumerate(KINDS)])
    assert worst_gap(sites, make_data("plain", 400, 12)[1], linear.default_c_values(12)) < 1e-4


def test_running_out_of_iterations_is_reported(monkeypatch):
    monkeypatch.setattr("probestack.train.solvers.logistic._MAX_ITERATIONS", 3)
    features, labels = (torch.tensor(a).float() for a in make_data("separable", 200, 20))
    solution = solve(
        SiteFeatures.of(standardise(features[None])[0]), labels, torch.tensor([1e-6, 100.0])
    )
    assert solution.converged.tolist() == [[True, False]]


@pytest.mark.parametrize("kind", ["plain", "constant", "imbalanced"])
def test_the_probe_is_a_scaled_regression_with_c_from_validation(kind):
    features, labels = make_data(kind, 900, 24)
    scaler = StandardScaler().fit(features[:600].astype(float))
    scaled = scaler.transform(features.astype(float))
    plain = {
        c: LogisticRegression(C=c, solver="newton-cholesky", tol=1e-10).fit(
            scaled[:600], labels[:600]
        )
        for c in linear.default_c_values(24)
    }
    best = min(plain, key=lambda c: log_loss(labels[600:], plain[c].predict_proba(scaled[600:])))

    x, y = (torch.tensor(a, dtype=torch.float32, device=DEVICE) for a in (features[None], labels))
    fitted = linear.fit(
        LabelledFeatures(x[:, :600], y[:600]), LabelledFeatures(x[:, 600:], y[600:]), FitOptions()
    )
    assert fitted.c.tolist() == [best]
    saved = x[0] @ fitted.weights["direction"][0] + fitted.weights["bias"][0]
    for logits in fitted.logits(x)[0], saved:
        np.testing.assert_allclose(logits.cpu(), plain[best].decision_function(scaled), atol=0.03)


@pytest.mark.parametrize("width", [20, 200])
def test_stopping_past_the_best_c_chooses_as_the_whole_path_does(width):
    random = np.random.default_rng(width)
    labels = random.random(900) < 0.5
    # From no signal to a strong one, so that the best C is at both ends of the path and between.
    strengths = np.geomspace(0.1, 5, 12)[:, None, None] * random.normal(size=width) / width**0.5
    sites = random.normal(size=(12, 900, width)) + strengths * labels[:, None]
    x, y = (torch.tensor(a, dtype=torch.float32, device=DEVICE) for a in (sites, labels))
    train, validation = LabelledFeatures(x[:, :600], y[:600]), LabelledFeatures(x[:, 600:], y[600:])
    path = linear.default_c_values(width)
    alone = [
        linear.fit(train, validation, FitOptions(c_values=(c,))).logits(x[:, 600:]) for c in path
    ]
    losses = np.array([[log_loss(labels[600:], p) for p in z.sigmoid().cpu()] for z in alone])

    fitted = linear.fit(train, validation, FitOptions())
    chosen = [path.index(c) for c in fitted.c.tolist()]
    assert fitted.converged.all()
    assert len(set(chosen)) >= 4
    np.testing.assert_allclose(losses[chosen, range(12)], losses.min(0), atol=1e-3)


def test_a_site_that_suffices_is_left_with_its_large_c_unsolved():
    features, labels = (torch.tensor(a).float() for a in make_data("separable", 200, 20))
    sites, path = SiteFeatures.of(standardise(features[None])[0]), torch.tensor([1e-6, 100.0])
    early = solve(sites, labels, path, is_done=lambda solution: solution.converged[:, 0])
    assert early.converged.tolist() == [[True, False]]
    assert solve(sites, labels, path).converged.all()


def test_sites_that_are_constant_but_for_a_few_rows():
    """As a head's `max` is where the shared prefix supplies nearly all of it."""
    random = np.random.default_rng(0)
    sites = (random.random((40, 600, 64)) < 0.002) * (random.random((40, 1, 64)) < 0.2)
    assert worst_gap(sites + np.float32(3), random.random(600) < 0.5, [0.01, 1.0]) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [16, 150])
def test_the_chosen_c_of_half_precision_features_is_solved_to_the_end(kind, width):
    features, labels = make_data(kind, 500, width)
    features = features.astype(np.float16)
    x, y = torch.tensor(features[None], device=DEVICE), torch.tensor(labels, device=DEVICE).float()
    fitted = linear.fit(
        LabelledFeatures(x[:, :400], y[:400]), LabelledFeatures(x[:, 400:], y[400:]), FitOptions()
    )
    scaler, c = StandardScaler().fit(features[:400].astype(float)), fitted.c.item()
    scaled = scaler.transform(features[:400].astype(float))
    exact = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-10).fit(scaled, labels[:400])
    least = objective(scaled, labels[:400], c, exact.coef_[0], exact.intercept_[0])
    weights = fitted.weights["direction"][0].double().cpu().numpy() * scaler.scale_
    bias = fitted.logits(x[:, :400]).mean().item()  # The scaled features have a mean of 0.
    assert fitted.converged.all()
    assert objective(scaled, labels[:400], c, weights, bias) == pytest.approx(least, rel=1e-4)


def test_a_sites_probe_does_not_depend_on_the_sites_beside_it():
    sites = np.stack([make_data(kind, 500, 12)[0] for kind in ("plain", "constant", "collinear")])
    x = torch.tensor(sites, device=DEVICE)
    y = torch.tensor(make_data("plain", 500, 12)[1], device=DEVICE).float()

    def fit(x):
        splits = LabelledFeatures(x[:, :400], y[:400]), LabelledFeatures(x[:, 400:], y[400:])
        return linear.fit(*splits, FitOptions())

    assert fit(x).c.tolist() == [fit(site[None]).c.item() for site in x]

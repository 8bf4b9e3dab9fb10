"""The solver's products. A GPU's are tried on the CPU too, which would not take them by itself."""

import numpy as np
import pytest
import torch

from probestack.train.solvers import linear, logistic
from probestack.train.solvers.products import PlainProducts, fastest_dtype, products_of
from tests.support.objective import worst_gap
from tests.train.test_logistic import make_data


def plain_products(features):
    return PlainProducts(features.mT.contiguous())


@pytest.mark.parametrize("make", [products_of, plain_products])
@pytest.mark.parametrize(("n_rows", "width", "k"), [(1, 1, 1), (37, 5, 3), (300, 131, 64)])
def test_products_equal_einsum(make, n_rows, width, k):
    random = torch.Generator().manual_seed(0)
    shapes = (3, n_rows, width), (2, k, width), (2, k, n_rows)
    features, weights, values = (torch.randn(shape, generator=random) for shape in shapes)
    products, kept = make(features).of_sites(torch.tensor([True, False, True])), features[::2]
    expected = np.einsum("skf,srf->skr", weights, kept), np.einsum("skr,srf->skf", values, kept)
    np.testing.assert_allclose(products.over_features(weights), expected[0], atol=1e-4)
    np.testing.assert_allclose(products.over_rows(values), expected[1], atol=1e-4)


@pytest.mark.parametrize("width", [12, 150])
def test_the_solver_converges_with_plain_products(monkeypatch, width):
    monkeypatch.setattr(logistic, "products_of", plain_products)
    sites = np.random.default_rng(0).normal(size=(4, 300, width)).astype(np.float32)
    assert worst_gap(sites, sites[0, :, 0] > 0.3, linear.default_c_values(width)) < 1e-4


@pytest.mark.parametrize("width", [5, 131])
def test_rough_products_are_right_to_a_hundredth(width):
    random = torch.Generator().manual_seed(0)
    shapes = (3, 300, width), (2, 4, width), (2, 4, 300)
    features, weights, values = (torch.randn(shape, generator=random) for shape in shapes)
    rounded, kept = features.to(fastest_dtype(features.device)), features[::2]
    products = products_of(rounded).of_sites(torch.tensor([True, False, True]))
    found = products.over_features(weights), products.over_rows(values)
    for rough, exact in zip(found, (weights @ kept.mT, values @ kept), strict=True):
        assert rough.dtype == torch.float32
        assert (rough - exact).norm() < exact.norm() / 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "collinear", "outliers"])
@pytest.mark.parametrize("width", [12, 150])
def test_the_solver_converges_with_and_without_a_rough_draft(monkeypatch, dtype, kind, width):
    # Plain products take either dtype on any processor.
    monkeypatch.setattr(logistic, "products_of", plain_products)
    monkeypatch.setattr(logistic, "fastest_dtype", lambda device: dtype)
    features, labels = make_data(kind, 200, width)
    assert worst_gap(features[None], labels, [0.001, 0.1, 10.0]) < 1e-4


def test_a_misleading_draft_is_corrected_by_the_exact_products(monkeypatch):
    monkeypatch.setattr(logistic, "products_of", lambda features: plain_products(1.2 * features))
    monkeypatch.setattr(logistic, "fastest_dtype", lambda device: torch.bfloat16)
    features, labels = make_data("plain", 300, 12)
    assert worst_gap(features[None], labels, [0.001, 0.01]) < 1e-4

"""The solver's products. A GPU's are tried on the CPU too, which would not take them by itself."""

import numpy as np
import pytest
import torch

from probestack.train.solvers import linear, logistic
from probestack.train.solvers.products import PlainProducts, products_of
from tests.support.objective import worst_gap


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

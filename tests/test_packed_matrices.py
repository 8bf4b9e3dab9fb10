"""Products with packed matrices, with each build of the kernel, against plain float64."""

import random

import pytest
import torch

from probestack.kernels.product import PackedMatrices
from tests.support.kernels import NARROWER_VECTORS


def random_matrices(draw, dtype):
    """Return matrices whose sizes lie around the kernel's blocks, in one of several layouts."""
    n_outputs, n_inputs = draw.choice([1, 7, 16, 25, 64, 97]), draw.choice([1, 5, 64, 769, 1700])
    matrices = torch.randn(3, n_outputs, 2 * n_inputs).to(dtype)[..., ::2]
    return draw.choice([matrices, matrices.contiguous(), matrices.mT.contiguous().mT])


@pytest.mark.parametrize("compiler", ["c++", *NARROWER_VECTORS], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("n_threads", [1, 3])
def test_random_products_are_right(compiler, dtype, n_threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    for seed in range(40):
        torch.manual_seed(seed)
        matrices = random_matrices(draw := random.Random(seed), dtype)
        rows = torch.randn(2, draw.choice([*range(14), 133, 270]), matrices.shape[2])
        found = PackedMatrices.of(matrices).only(torch.tensor([True, False, True])).multiply(rows)
        expected = rows.double() @ matrices[::2].double().mT
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=3e-4)


@pytest.mark.parametrize("compiler", ["c++"], indirect=True)
def test_a_sum_depends_on_neither_the_other_rows_nor_the_stored_dtype(compiler):
    torch.manual_seed(0)
    matrices, rows = torch.randn(1, 40, 900).bfloat16(), torch.randn(1, 150, 900)
    halved, whole = PackedMatrices.of(matrices), PackedMatrices.of(matrices.float())
    assert torch.equal(halved.multiply(rows), whole.multiply(rows))
    assert torch.equal(halved.multiply(rows)[:, 140:141], halved.multiply(rows[:, 140:141]))


@pytest.mark.parametrize("compiler", ["c++"], indirect=True)
def test_what_the_kernel_cannot_read_is_refused(compiler):
    with pytest.raises(RuntimeError, match="no kernel"):
        PackedMatrices.of(torch.zeros(1, 2, 3, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="do not fit"):
        PackedMatrices.of(torch.zeros(1, 2, 3)).multiply(torch.zeros(1, 5, 4))

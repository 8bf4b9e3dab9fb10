"""Block attention, with each build of the kernel and with torch, against plain float64."""

import random

import pytest
import torch

from probestack.engine.backends.attention import BlockAttention, ScoreOptions
from probestack.engine.backends.layout import QueryBlock
from probestack.engine.requests import Budget, Request
from probestack.kernels import library
from tests.support.engine import assert_equals_plain_pass, make_engine, random_prompts
from tests.support.kernels import NARROWER_VECTORS, NO_COMPILER
from tests.support.plain import load_plain
from tests.support.tiny import CONFIGS, save_tiny_model


def plain_attention(query, cached, window, scale):
    """Attend with one token's (head, feature) to (kv_head, key, feature), whose last is its own."""
    cached = cached[:, -window:] if window else cached
    cached = cached.double().repeat_interleave(len(query) // len(cached), 0)
    keys, values = cached[..., : query.shape[1]], cached[..., query.shape[1] :]
    scores = torch.einsum("hf,hkf->hk", query.double(), keys) * scale
    return torch.einsum("hk,hkf->hf", scores.softmax(-1), values), scores.logsumexp(-1)


def padded(rows):
    width = max(map(len, rows))
    return torch.tensor([row + row[-1:] * (width - len(row)) for row in rows])


def assert_a_random_case_is_right(seed, dtype, tolerance):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    n_kv_heads, n_sharing = draw.randint(1, 2), draw.choice([1, 3, 4, 20])
    key_size, value_size = draw.choice([(16, 16), (64, 64), (48, 32), (6, 6), (20, 9)])
    n_prefix, window = draw.choice([0, 1, 70]), draw.choice([None, None, 1, 5, 40])
    scale, most_queries = draw.choice([0.1, 1.0]), draw.choice([1, 3, 60])
    lengths = [draw.randint(1, 100) for _ in range(draw.randint(1, 3))]
    shuffled = iter(draw.sample(range(sum(lengths)), sum(lengths)))
    rows = [[next(shuffled) for _ in range(length)] for length in lengths]
    offsets = [list(range(length))[-draw.randint(1, most_queries) :] for length in lengths]
    tokens = [[row[offset] for offset in own] for row, own in zip(rows, offsets, strict=True)]
    queries = torch.randn(sum(lengths), n_kv_heads * n_sharing, key_size).to(dtype)
    cached = torch.randn(sum(lengths), n_kv_heads, key_size + value_size).to(dtype).transpose(0, 1)
    prefix = torch.randn(n_kv_heads, n_prefix, key_size + value_size).to(dtype)

    found = BlockAttention(queries, value_size, window, ScoreOptions(scale, None))
    own = padded(tokens), padded(offsets), max(lengths)
    if draw.random() < 0.5:
        found.add(QueryBlock(*own, keys=padded(rows)), cached[None])
    else:
        found.add(QueryBlock(*own), cached[:, padded(rows)].transpose(0, 1))
    if n_prefix:
        flat = [torch.tensor([[n for row in each for n in row]]) for each in (tokens, offsets)]
        block = QueryBlock(flat[0], flat[1] + n_prefix, n_prefix, attends_to_prefix=True)
        found.add(block, prefix[None])

    for row, own_offsets in zip(rows, offsets, strict=True):
        for offset in own_offsets:
            token, seen = row[offset], torch.cat([prefix, cached[:, row[: offset + 1]]], 1)
            expected = plain_attention(queries[token], seen, window, scale)
            ours = found.output[token].double(), found.logsumexp[token].double()
            torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("compiler", ["c++", *NARROWER_VECTORS], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_is_exact_to_float32_whatever_it_reads(compiler, dtype):
    for seed in range(80):
        assert_a_random_case_is_right(seed, dtype, 3e-5)


@pytest.mark.parametrize("compiler", [NO_COMPILER], indirect=True)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-5), (torch.bfloat16, 0.03)])
def test_torch_gives_the_same(compiler, dtype, tolerance):
    for seed in range(80):
        assert_a_random_case_is_right(seed, dtype, tolerance)


@pytest.mark.parametrize("compiler", ["c++", NO_COMPILER], indirect=True)
@pytest.mark.parametrize("n_queries", [1, 40])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_overflow_shows_in_its_own_row_alone(compiler, n_queries, value):
    queries, cached = torch.rand(2 * n_queries, 2, 16), torch.randn(2, 1, 50, 32)
    cached[0, 0, 3, 0] = value
    offsets = torch.arange(50 - n_queries, 50).repeat(2, 1)
    found = BlockAttention(queries, 16, None, ScoreOptions(1.0, None))
    found.add(QueryBlock(torch.arange(2 * n_queries).view(2, -1), offsets, 50), cached)
    assert not found.output[:n_queries].isfinite().any()
    assert found.output[n_queries:].isfinite().all()


@pytest.mark.parametrize("compiler", [NO_COMPILER], indirect=True)
@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_is_exact_without_a_compiler(compiler, name, tmp_path):
    folder, prompts = save_tiny_model(tmp_path, name), random_prompts(8)
    decoded = make_engine(folder, Budget(rows=5)).generate(list(map(Request, prompts)))
    assert_equals_plain_pass(decoded, load_plain(folder), prompts)


def test_a_cache_that_cannot_be_written_leaves_the_work_to_torch(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert library.load_library.__wrapped__() is None

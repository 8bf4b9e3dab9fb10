"""The engine against plain transformers, in float32, on the CPU and on CUDA where there is one."""

import numpy as np
import pytest
import torch

from probestack.engine.backends import attention, layout
from probestack.engine.requests import Budget, Request, StopCriteria
from probestack.models.loading import best_device
from tests.support.engine import (
    END_IDS,
    MAX_NEW_TOKENS,
    as_letters,
    assert_equals_plain_pass,
    make_engine,
    random_prompts,
)
from tests.support.plain import load_plain, plain_generate
from tests.support.tiny import CONFIGS, save_tiny_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("name", CONFIGS)
def test_family_equals_plain_transformers_at_any_batch_size(name, tmp_path):
    """Also traps 1 to 4 and 9: learned positions, the last token, the final norm, head widths
    and sliding windows."""
    folder = save_tiny_model(tmp_path, name)
    plain = load_plain(folder, best_device())
    prompts = random_prompts(12)
    expected = [plain_generate(plain, prompt, MAX_NEW_TOKENS, END_IDS) for prompt in prompts]
    for budget in Budget(rows=1), Budget(rows=5, prompt_tokens=20), Budget():
        decoded = make_engine(folder, budget).generate([Request(prompt) for prompt in prompts])
        assert [answer.ids for answer in decoded.answers] == expected
        assert_equals_plain_pass(decoded, plain, prompts)


@pytest.mark.parametrize("shared", [0, 30])
def test_empty_ended_and_cut_off_answers(llama, shared):
    prompts = random_prompts(40, shared)
    decoded = make_engine(llama, Budget(rows=7)).generate([Request(prompt) for prompt in prompts])
    endings = {(len(answer.ids), answer.finish_reason) for answer in decoded.answers}
    assert {(0, "eos"), (MAX_NEW_TOKENS, "length")} < endings
    assert_equals_plain_pass(decoded, load_plain(llama), prompts)


@pytest.mark.parametrize("stops", [("a",), ("ab",), ("abc", "cc"), ("aab", "bcb")])
def test_a_stop_string_that_spans_tokens_leaves_no_trace(llama, stops):
    """Trap 6: the tokens of a stop string are read before it is known to be one."""
    plain, prompts = load_plain(llama), random_prompts(24)
    rule = StopCriteria(12, frozenset({0}), stops, as_letters)
    decoded = make_engine(llama, Budget(rows=5), rule).generate([Request(p) for p in prompts])
    for prompt, answer in zip(prompts, decoded.answers, strict=True):
        ids = plain_generate(plain, prompt, 12, {0})
        text = as_letters(ids)
        cut = min(text.find(stop) if stop in text else len(text) for stop in stops)
        assert (answer.ids, answer.text) == (ids[:cut], text[:cut])
    assert sum(answer.finish_reason == "stop" for answer in decoded.answers) > 5
    assert_equals_plain_pass(decoded, plain, prompts)


def test_given_answers_are_read_whole_beside_generated_ones(llama):
    prompts = random_prompts(5)
    given = [[8, 16, 3], [], None, list(range(20)), [5]]
    decoded = make_engine(llama, Budget(rows=3)).generate(list(map(Request, prompts, given)))
    for answer, ids in zip(decoded.answers, given, strict=True):
        assert (answer.finish_reason == "given") == (ids is not None)
        assert ids is None or answer.ids == ids
    assert_equals_plain_pass(decoded, load_plain(llama), prompts)


@pytest.mark.parametrize("prompts", [[[5]], [[5, 6, 7]] * 3, [[5, 6], [5, 6, 7], [5]]])
def test_prompts_that_are_all_prefix(llama, prompts):
    decoded = make_engine(llama).generate([Request(prompt) for prompt in prompts])
    assert_equals_plain_pass(decoded, load_plain(llama), prompts)


def test_prompts_longer_than_a_block_of_queries(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "QUERY_BLOCK", 4)
    folder, prompts = save_tiny_model(tmp_path, "gemma2"), random_prompts(6)
    decoded = make_engine(folder).generate([Request(prompt) for prompt in prompts])
    assert_equals_plain_pass(decoded, load_plain(folder), prompts)


def test_the_prefix_is_read_once_and_finished_rows_are_dropped(llama):
    engine, prompts = make_engine(llama), random_prompts(20, shared=50)
    fed = []
    engine.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: fed.append(args[0].numel())
    )
    answers = [
        answer
        for half in (prompts[:10], prompts[10:])
        for answer in engine.generate([Request(prompt) for prompt in half]).answers
    ]
    own_tokens = sum(len(prompt) - 50 for prompt in prompts)
    assert sum(fed) == 50 + own_tokens + sum(len(answer.ids) for answer in answers)


def test_a_call_does_not_depend_on_the_calls_before_it(llama):
    requests = [Request(prompt) for prompt in random_prompts(9)]
    used = make_engine(llama)
    used.generate([Request(prompt) for prompt in random_prompts(4, seed=1)])
    again, fresh = used.generate(requests), make_engine(llama).generate(requests)
    for site, values in fresh.activations.items():
        np.testing.assert_array_equal(again.activations[site], values)


def test_a_subset_of_sites_is_a_slice_of_all_sites(llama):
    requests = [Request(prompt) for prompt in random_prompts(6)]
    whole = make_engine(llama).generate(requests).activations
    subset = {"components": ("attention",), "positions": ("max", "tokens"), "layers": (0, 2)}
    part = make_engine(llama, **subset).generate(requests).activations
    assert set(part) == {("attention", "max"), ("attention", "tokens")}
    for site, values in part.items():
        np.testing.assert_array_equal(values, whole[site][:, [0, 2]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_reaches_numpy_as_float32(llama, dtype):
    """Trap 8: numpy has no bfloat16."""
    requests = [Request(prompt, [1, 2, 3]) for prompt in random_prompts(4)]
    exact = make_engine(llama).generate(requests).activations["residual", "last"]
    rounded = make_engine(llama, dtype=dtype).generate(requests).activations["residual", "last"]
    assert rounded.dtype == np.float32
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)


def test_results_keep_no_larger_buffer_alive(llama):
    """Trap 8: a slice of a batch's activations would hold on to all of them."""
    decoded = make_engine(llama).generate([Request(prompt) for prompt in random_prompts(10)])
    storages = [array.base.untyped_storage() for array in decoded.activations.values()]
    held = {storage.data_ptr(): storage.nbytes() for storage in storages}
    assert sum(held.values()) == sum(array.nbytes for array in decoded.activations.values())


@pytest.mark.parametrize("softcap", [None, 1e9])
def test_large_attention_scores_keep_their_order_in_half_precision(softcap):
    """The scores are 4096 and 4100, which bfloat16 cannot tell apart."""
    cached = torch.tensor([[[[64, 0, 0, 0], [64, 4, 1, 1]]]], dtype=torch.bfloat16)
    query, options = cached.new_tensor([[[[64, 1]]]]), attention.ScoreOptions(1.0, softcap)
    output, _ = attention.attend(query, cached, None, options)
    assert output[0, 0, 0, 0].item() == pytest.approx(1 / (1 + np.exp(-4)), abs=0.01)

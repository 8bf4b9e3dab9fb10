"""Sampling and the decoders against plain one-prompt references, in float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from probestack.engine.decoders import dola
from probestack.engine.decoders.cad import Cad
from probestack.engine.decoders.greedy import Sampling, draw
from probestack.engine.decoders.iti import Iti
from probestack.engine.decoders.opera import Opera, SearchSettings, over_trust
from probestack.engine.requests import Budget, Request, StopCriteria
from probestack.models.loading import best_device
from tests.support import plain_decoders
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

LIMITS = MAX_NEW_TOKENS, END_IDS
BUDGETS = Budget(rows=1), Budget(rows=7, prompt_tokens=20), Budget()


@pytest.fixture(scope="module", params=["llama", "gemma2", "gpt2"])
def model(request, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), request.param)
    return folder, load_plain(folder, best_device())


def decode(folder, decoder, requests, budget=None, stop_criteria=None):
    return decoder.generate(make_engine(folder, budget, stop_criteria), requests, int)


def ids_of(decoded):
    return [answer.ids for answer in decoded.answers]


def greedy(plain, prompts):
    return [plain_generate(plain, prompt, *LIMITS) for prompt in prompts]


def with_draws(prompts, n, captured=True):
    return [
        Request(prompt, seed=100 * row + draw if draw else None, captured=captured or not draw)
        for row, prompt in enumerate(prompts)
        for draw in range(n + 1)
    ]


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1), (40, 0.8)])
def test_samples_depend_on_their_seed_alone(model, top_k, top_p):
    (folder, plain), requests = model, with_draws(random_prompts(5), 3)
    warpers = LogitsProcessorList(
        [TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k or 999), TopPLogitsWarper(top_p)]
    )
    expected = [
        plain_generate(plain, r.prompt_ids, *LIMITS)
        if r.seed is None
        else plain_decoders.sampled(plain, r.prompt_ids, r.seed, warpers, *LIMITS)
        for r in requests
    ]
    assert len({tuple(ids) for ids in expected}) > 10
    for budget in Budget(rows=3), *BUDGETS:
        decoded = decode(folder, Sampling(0.7, top_k, top_p), requests, budget)
        assert ids_of(decoded) == expected
    assert_equals_plain_pass(decoded, plain, [request.prompt_ids for request in requests])


def test_tokens_are_drawn_as_often_as_they_are_likely():
    chances, tokens = np.array([0.4, 0.05, 0.3, 0.15, 0.1]), [3, 200, 256, 600, 601]
    logits = torch.full((4000, 700), -torch.inf)
    logits[:, tokens] = torch.tensor(np.log(chances) + 7, dtype=torch.float32)
    drawn = draw(logits, [(seed, 0) for seed in range(4000)])
    shares = np.bincount(drawn, minlength=700)[tokens] / 4000
    assert shares.sum() == pytest.approx(1)
    assert np.all(np.abs(shares - chances) < 3.5 * np.sqrt(chances * (1 - chances) / 4000))


def test_rounding_does_not_move_rare_tokens():
    logits = torch.randn(300, 50_000, generator=torch.Generator().manual_seed(0))
    keys = [(seed, 0) for seed in range(300)]
    assert draw(logits, keys).equal(draw(logits * (1 + 1e-5), keys))


def test_samples_share_their_prompts_pass_and_need_not_be_captured(model):
    (folder, _), prompts, fed = model, random_prompts(6, shared=20), []
    engine = make_engine(folder, Budget(rows=9))
    engine.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: fed.append(args[0].numel())
    )
    decoded = engine.generate(with_draws(prompts, 3, captured=False), Sampling(1, None, 1))
    assert sum(fed) == 20 + sum(len(p) - 20 for p in prompts) + sum(map(len, ids_of(decoded)))
    assert_equals_plain_pass(replace(decoded, answers=decoded.answers[::4]), model[1], prompts)


@pytest.mark.parametrize("name", CONFIGS)
def test_iti_and_dola_in_every_family(name, tmp_path):
    folder, prompts = save_tiny_model(tmp_path, name), random_prompts(4)
    plain, requests = load_plain(folder, best_device()), list(map(Request, prompts))
    shape = make_engine(folder).spec.architecture.padded_shape("attention")
    shifts = {n: torch.randn(shape, generator=torch.Generator().manual_seed(n)) for n in (0, 2)}
    expected = [plain_decoders.iti(plain, prompt, shifts, *LIMITS) for prompt in prompts]
    assert (
        ids_of(
            decode(
                folder,
                Iti(1, {n: shift.numpy() for n, shift in shifts.items()}),
                requests,
                Budget(rows=3),
            )
        )
        == expected
    )
    contrasted = ids_of(decode(folder, dola.Dola((0, 2), 1.2), requests, Budget(rows=3)))
    if name == "opt_post_norm":
        head, narrow = plain.lm_head, plain.model.decoder.project_out
        plain.get_output_embeddings = lambda: torch.nn.Sequential(narrow, head)
    assert contrasted == [plain_decoders.dola(plain, p, (0, 2), 1.2, *LIMITS) for p in prompts]


def test_iti_steers_and_at_zero_is_greedy(model):
    (folder, plain), prompts = model, random_prompts(10)
    shift = np.ones(make_engine(folder).spec.architecture.padded_shape("attention"))
    requests = list(map(Request, prompts))
    assert ids_of(decode(folder, Iti(0, {1: shift}), requests)) == greedy(plain, prompts)
    assert ids_of(decode(folder, Iti(3, {1: shift}), requests)) != greedy(plain, prompts)


def test_cad(model):
    (folder, plain), prompts = model, random_prompts(10)
    unconditional = [prompt[:9] + prompt[-2:] for prompt in prompts[:8]]
    requests = [
        Request(p, unconditional_prompt_ids=b)
        for p, b in zip(prompts, [*unconditional, None, None], strict=True)
    ]
    expected = [
        plain_decoders.cad(plain, *pair, 1.5, *LIMITS)
        for pair in zip(prompts, unconditional, strict=False)
    ]
    assert expected != greedy(plain, prompts[:8])
    for budget in BUDGETS:
        decoded = decode(folder, Cad(1.5), requests, budget)
        assert ids_of(decoded) == expected + greedy(plain, prompts[8:])
    assert_equals_plain_pass(decoded, plain, prompts)
    assert ids_of(decode(folder, Cad(0), requests)) == greedy(plain, prompts)


@pytest.mark.parametrize(("layers", "penalty"), [((1,), 1), ((0, 1, 2), 3)])
def test_dola_static_and_dynamic(model, layers, penalty):
    (folder, plain), prompts = model, random_prompts(8, shared=80)
    expected = [plain_decoders.dola(plain, prompt, layers, penalty, *LIMITS) for prompt in prompts]
    assert expected != greedy(plain, prompts)
    decoded = decode(folder, dola.Dola(layers, penalty), list(map(Request, prompts)), BUDGETS[1])
    assert ids_of(decoded) == expected
    assert_equals_plain_pass(decoded, plain, prompts)


def searches(prompts):
    return [Request(prompt, captured=False) for prompt in prompts]


@pytest.mark.parametrize("beams", [1, 3, 5])
def test_opera_at_zero_is_transformers_beam_search(model, beams):
    (folder, plain), prompts, end_ids = model, random_prompts(6), frozenset({8, 40, 100})
    options = {"num_beams": beams, "length_penalty": 0.0} if beams > 1 else {}
    expected = [plain_generate(plain, prompt, 6, end_ids, **options) for prompt in prompts]
    assert (expected == [plain_generate(plain, p, 6, end_ids) for p in prompts]) == (beams == 1)
    strategy, stop_criteria = (
        Opera(0, beams, repeats=2),
        StopCriteria(6, end_ids, (), as_letters),
    )
    assert (
        ids_of(decode(folder, strategy, searches(prompts), Budget(rows=60), stop_criteria))
        == expected
    )


@pytest.mark.parametrize("shared", [0, 13])
def test_opera_with_its_penalty_and_roll_backs(model, shared):
    (folder, plain), prompts, end_ids = model, random_prompts(3, shared), frozenset({8, 40})
    settings = Opera(0.05, beams=2, scale=20, window=4, repeats=3, max_rollbacks=2)
    found = [plain_decoders.opera(plain, prompt, settings, 7, end_ids) for prompt in prompts]
    assert sum(n_rollbacks for _, n_rollbacks in found) > 2
    for budget in Budget(rows=1), Budget(rows=8):
        stop_criteria = StopCriteria(7, end_ids, (), as_letters)
        decoded = decode(folder, settings, searches(prompts), budget, stop_criteria)
        assert ids_of(decoded) == [tokens for tokens, _ in found]
    assert_equals_plain_pass(decoded, plain, prompts, only_tokens=True)


def logs(*chances):
    return torch.tensor([chances]).log()


def test_the_worked_examples():
    contrasted = Cad(1).contrast(logs(0.6, 0.4), logs(0.9, 0.1))
    assert contrasted.softmax(1)[0].tolist() == pytest.approx([0.2, 0.8])

    final = logs(0.6, 0.35, 0.05)
    scores = dola.contrast(final, logs(0.7, 0.2, 0.1)).softmax(1)
    assert scores[0].tolist() == pytest.approx([0.3288, 0.6712, 0], abs=1e-4)
    exits = logs(0.6, 0.3999, 0.0001), logs(0.4, 0.4, 0.2)
    divergences = [float(dola.jensen_shannon(final, each)) for each in exits]
    assert divergences == pytest.approx([0.0178, 0.0350], abs=1e-4)
    assert dola.most_divergent(final, exits).equal(exits[1])

    rows = [np.array([0.5]), np.array([0.1, 0.04])]
    assert over_trust(rows, SearchSettings(1, 5)) == pytest.approx((125, 0))
    assert over_trust(rows, SearchSettings(1, 5, window=1)) == pytest.approx((2, 1))


@pytest.mark.parametrize(
    "strategy", [Sampling(1, None, 1), Cad(1), dola.Dola((0, 2), 1.2), Opera(0.01, 2)]
)
def test_a_stop_string_that_spans_tokens_leaves_no_trace(model, strategy):
    (folder, plain), prompts = model, random_prompts(8)
    requests = {
        Sampling: with_draws(prompts[:3], 2),
        Cad: [Request(prompt, unconditional_prompt_ids=prompt[5:]) for prompt in prompts],
        Opera: searches(prompts),
    }.get(type(strategy), list(map(Request, prompts)))
    stop_criteria = StopCriteria(12, frozenset({0}), ("ab", "cc", "ba"), as_letters)
    decoded = decode(folder, strategy, requests, Budget(rows=8), stop_criteria)
    assert sum(answer.finish_reason == "stop" for answer in decoded.answers) > 1
    assert not any(
        stop in as_letters(ids) for ids in ids_of(decoded) for stop in stop_criteria.strings
    )
    asked = [request.prompt_ids for request in requests]
    assert_equals_plain_pass(decoded, plain, asked, only_tokens=isinstance(strategy, Opera))

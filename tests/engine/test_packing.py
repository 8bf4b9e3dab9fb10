"""Prompts that begin alike are read once as far as they agree, and nothing else changes."""

import random

import pytest

from probestack.engine.requests import Budget, Request
from tests.support.engine import assert_equals_plain_pass, make_engine
from tests.support.plain import load_plain
from tests.support.tiny import save_tiny_model


def branching_prompts(n):
    """Of three tokens only, so that many share a beginning, repeat, or are the start of others."""
    draw = random.Random(0)
    return [[7, 9, *draw.choices((1, 2, 3), k=draw.randint(1, 9))] for _ in range(n)]


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral"])
@pytest.mark.parametrize("budget", [Budget(rows=7, prompt_tokens=12), Budget()])
def test_shared_beginnings_equal_a_plain_pass(tmp_path, name, budget):
    folder, prompts = save_tiny_model(tmp_path, name), branching_prompts(40)
    decoded = make_engine(folder, budget).generate([Request(prompt) for prompt in prompts])
    assert_equals_plain_pass(decoded, load_plain(folder), prompts)


def test_a_passage_is_read_once_for_its_questions(tmp_path):
    passages = [[first] * 40 for first in (1, 2)]
    prompts = [[*passage, question, 5] for question in range(10, 14) for passage in passages]
    engine, fed = make_engine(save_tiny_model(tmp_path)), []
    engine.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: fed.append(args[0].numel())
    )
    engine.generate([Request(prompt, given_ids=[]) for prompt in prompts])
    assert sum(fed) == 2 * 40 + 2 * len(prompts)

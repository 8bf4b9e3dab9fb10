"""Real models through the whole flow, against plain transformers, in float32."""

import numpy as np
import polars as pl
import pytest
from transformers import AutoTokenizer

from probestack import open_store
from probestack.config.cluster import ClusterConfig
from probestack.flows.extraction import run_extraction
from tests.support.plain import load_plain, plain_generate, plain_pass
from tests.support.stores import assert_same_rows, extract_here, store_config

QUESTIONS = "examples/demo-questions.jsonl"
MAX_NEW_TOKENS = 8


def assert_store_equals_plain(store, name):
    plain, tokenizer = load_plain(name), AutoTokenizer.from_pretrained(name)
    stored = {
        (component, position): store.activations(component, position)
        for component in ("residual", "mlp", "attention")
        for position in ("last", "prompt_last", "least_likely", "max")
    }
    for index, row in enumerate(store.samples().iter_rows(named=True)):
        prompt = row["prompt_ids"]
        assert prompt == tokenizer.encode(tokenizer.decode(prompt), add_special_tokens=False)
        stop = {} if tokenizer.chat_template else {"stop_strings": ["\n"], "tokenizer": tokenizer}
        ids = plain_generate(plain, prompt, MAX_NEW_TOKENS, {tokenizer.eos_token_id}, **stop)
        text = tokenizer.decode(ids)
        assert row["response"] == (text.split("\n")[0] if stop else text).strip()
        assert row["response_ids"] == (ids[:-1] if stop and "\n" in text else ids)

        arrays, logprobs, entropies = plain_pass(plain, prompt, row["response_ids"])
        np.testing.assert_allclose(row["token_logprobs"], logprobs, atol=1e-3)
        np.testing.assert_allclose(row["token_entropies"], entropies, atol=1e-3)
        for site, values in stored.items():
            # Float16 rounds to one part in 2**11. Float32's own noise follows each layer's scale.
            expected = arrays[site].reshape(len(arrays[site]), -1)
            allowed = 2**-11 * np.abs(expected) + 2e-5 * np.abs(expected).max(1, keepdims=True)
            assert (np.abs(values[index].reshape(expected.shape) - expected) <= allowed).all(), site


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_stored_values_equal_plain_ones_at_any_batch_size_and_worker_count(
    name, tmp_path, scheduler, prefect_url
):
    settings = {"reading": {"limit": 8}, "shots": 2, "max_new_tokens": MAX_NEW_TOKENS}
    two_workers = store_config(name, QUESTIONS, tmp_path / "two", 4, batch_size=3, **settings)
    run_extraction(two_workers, ClusterConfig(scheduler=scheduler))
    assert_store_equals_plain(open_store(tmp_path / "two"), name)
    for batch_size in 1, 128:
        extract_here(name, QUESTIONS, tmp_path / str(batch_size), batch_size=batch_size, **settings)
        assert_same_rows(tmp_path / str(batch_size), tmp_path / "two", exactly=False)


def test_a_chat_model_gets_its_template_and_ends_at_its_end_token(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    asked = pl.DataFrame({"question": ["What is the capital of France?", "Name the red planet."]})
    extract_here(name, asked, tmp_path, max_new_tokens=MAX_NEW_TOKENS)
    store = open_store(tmp_path)
    prompt = AutoTokenizer.from_pretrained(name).decode(store.samples()["prompt_ids"][0].to_list())
    assert prompt.endswith("What is the capital of France?<|im_end|>\n<|im_start|>assistant\n")
    assert_store_equals_plain(store, name)


LEADING_NEWLINE = {
    "What is the capital of France?": "Paris",
    "Name the three primary colours of light.": "red, green and blue",
    "Write a Python expression for the length of the list xs.": "len(xs)",
}


def test_answers_that_begin_with_a_new_line_or_a_code_block_are_whole(tmp_path):
    rows = pl.DataFrame({"question": list(LEADING_NEWLINE), "answer": LEADING_NEWLINE.values()})
    prompt = {"shots": 0, "template": "### Question:\n{question}\n\n### Answer:"}
    extract_here("HuggingFaceTB/SmolLM2-135M", rows, tmp_path, max_new_tokens=32, **prompt)
    assert open_store(tmp_path).samples()["hallucinated"].to_list() == [False] * 3

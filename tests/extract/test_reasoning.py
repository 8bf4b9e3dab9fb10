import shutil

import numpy as np
import polars as pl
import pytest
from transformers import AutoTokenizer

from probestack import open_store
from probestack.errors import ConfigError
from probestack.models.thinking import always_thinks, thinking_switch
from tests.support.completions import TOKENIZER, scripted_server
from tests.support.plain import load_plain, plain_generate, plain_pass
from tests.support.stores import extract_here, questions
from tests.support.tiny import END, save_sentencepiece_model, tiny_tokenizer

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
SITES = {
    "components": ("residual",),
    "positions": ("last", "thinking_end", "thinking_mean", "final_answer"),
    "dtype": "float32",
}
CLOSING = TOKENIZER.encode("\n</think>\n\n", add_special_tokens=False)


def with_template(model, folder, template):
    folder = shutil.copytree(model, folder / "model")
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="module")
def thinker(tiny_model, tmp_path_factory):
    return with_template(tiny_model, tmp_path_factory.mktemp("thinker"), TURNS + "<think>\n")


def assert_positions(store, plain, row, n_thinking, n_to_answer):
    """Compare a row's positions with a plain pass, given the token counts at which they end."""
    sample = store.samples().row(row, named=True)
    arrays, logprobs, _ = plain_pass(plain, sample["prompt_ids"], sample["response_ids"])
    states = np.concatenate([arrays["residual", "prompt_last"][None], arrays["residual", "tokens"]])
    expected = {
        "last": states[-1],
        "thinking_end": states[n_thinking],
        "thinking_mean": states[1 : n_thinking + 1].mean(0) if n_thinking else states[0],
        "final_answer": states[n_to_answer],
    }
    for position, values in expected.items():
        found = store.activations("residual", position)[row]
        np.testing.assert_allclose(found, values, rtol=2e-3, atol=2e-3, err_msg=position)
    np.testing.assert_allclose(sample["token_logprobs"], logprobs, atol=1e-3)


@pytest.mark.parametrize(
    ("ending", "switch", "always"),
    [
        ("", None, False),
        ("<think>\n", None, True),
        ("{{ '' if '</think>' in messages[0].content else '' }}", None, True),
        ("{{ '<|channel|>final<|message|>' if messages[1] else '' }}", None, True),
        ("<think></think>", None, False),
        ("{{ '' if enable_thinking else '<think></think>' }}", "enable_thinking", False),
        ("{{ '<think>' if thinking else '</think>' }}", "thinking", False),
        ("{{ raise_exception('A system turn is needed.') }}", None, False),
    ],
)
def test_a_template_shows_how_its_model_thinks(ending, switch, always):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TURNS + ending
    assert (thinking_switch(tokenizer), always_thinks(tokenizer)) == (switch, always)


def test_a_switch_of_another_name_is_used(tiny_model, tmp_path):
    model = with_template(tiny_model, tmp_path, TURNS + "{{ '<think>' if thinking else '' }}")
    extract_here(model, questions(1), tmp_path / "store", thinking=True, max_new_tokens=2)
    (prompt,) = open_store(tmp_path / "store").samples()["prompt_ids"].to_list()
    assert TOKENIZER.decode(prompt).endswith("<think>")


def test_positions_follow_the_parts_of_given_answers(tiny_model, tmp_path):
    # Each is the thinking, the text up to the final answer's end, and the rest.
    parts = [
        ("<think>The answer is 3.</think>", " 1+1=2, so \\boxed{2é", "} it is."),
        ("", "The answer is 7. Then 7+1=8. The answer is 8", "."),
        ("", "Paris", ""),
        ("<think>Hmm, 東京", "", ""),
        ("[THINK]no[/THINK]", "東京", ""),
    ]
    rows = questions(len(parts)).with_columns(response=pl.Series(map("".join, parts)))
    settings = {"template": "{question}\n", **SITES}
    extract_here(tiny_model, rows, tmp_path, **settings)
    store, plain = open_store(tmp_path), load_plain(tiny_model)
    for row, (thinking, answer, _) in enumerate(parts):
        assert_positions(
            store, plain, row, len(thinking.encode()), len((thinking + answer).encode())
        )


def test_a_given_answer_is_read_as_a_reply_where_the_prompt_opens_thinking(thinker, tmp_path):
    rows = questions(3).with_columns(response=pl.Series(["Rome", "<think>a</think>b", "<think>a"]))
    plan = extract_here(thinker, rows, tmp_path)
    assert any("always thinks" in note for note in plan.notes)
    read = TOKENIZER.batch_decode(open_store(tmp_path).samples()["response_ids"].to_list())
    assert read == ["\n</think>\n\nRome", "a</think>b", "a"]


@pytest.mark.parametrize(("engine", "budget"), [("packed", 5), ("stock", 20), ("packed", 0)])
def test_thinking_ends_at_its_budget_and_the_model_replies(thinker, tmp_path, engine, budget):
    limit, settings = budget + 20, {"engine": engine, "thinking_budget": budget, **SITES}
    extract_here(thinker, questions(3), tmp_path, max_new_tokens=limit, **settings)
    store, plain = open_store(tmp_path), load_plain(thinker)
    for row, (prompt, ids) in enumerate(store.samples()["prompt_ids", "response_ids"].rows()):
        start = [*(plain_generate(plain, prompt, budget, {END}) if budget else ()), *CLOSING]
        assert ids == start + plain_generate(plain, prompt + start, limit - len(start), {END})
        assert_positions(store, plain, row, len(start) - 2, len(ids))
    assert store.samples()["hallucinated"].null_count() == 0


@pytest.mark.parametrize("manner", ["vllm", "plain"])
def test_a_server_is_asked_again_after_the_budget(tiny_model, tmp_path, manner):
    script = {
        "Long?": "<think>" + "la " * 30,
        "Long?\nA:<think>la la la la l\n</think>\n\n": "Rome",
        "Short?": "<think>no</think> Oslo is the city in question",
    }
    rows = pl.DataFrame({"question": ["Long?", "Short?"], "answer": ["Rome", "Oslo"]})
    with scripted_server(manner, script) as server:
        settings = {"generator": server.url, "thinking_budget": 20, "shots": 0, "stop": ()}
        settings["max_new_tokens"] = 60
        extract_here(tiny_model, rows, tmp_path, **settings)
    assert open_store(tmp_path).samples()["response"].to_list() == [
        "<think>la la la la l\n</think>\n\nRome",
        script["Short?"],
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"thinking": False}, "leave out --no-thinking"),
        ({"max_new_tokens": 64}, "no room for an answer"),
        ({"chat": False, "shots": 0, "max_new_tokens": None}, "no reply could follow the budget"),
        ({"decoder": "opera"}, "cannot be made to end its thinking"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(thinker, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        extract_here(thinker, questions(1), tmp_path, thinking_budget=64, **settings)


@pytest.mark.parametrize(
    ("thinking", "ending"), [(False, "<think>"), (True, "{{ '<think>' if thinking else '' }}")]
)
def test_another_model_reads_an_answer_as_its_reply(tiny_model, tmp_path, thinking, ending):
    first, second = tmp_path / "first", tmp_path / "second"
    rows = questions(2).with_columns(said=pl.Series(["Rome", "<think>a</think>b"]), wrong=False)
    writer = with_template(tiny_model, tmp_path, TURNS)
    extract_here(writer, rows, first, thinking=thinking)
    reader = save_sentencepiece_model(tmp_path / "reader")
    (reader / "chat_template.jinja").write_text(TURNS + ending)
    extract_here(reader, None, second, reading={"from_store": str(first)}, max_new_tokens=None)
    decode = AutoTokenizer.from_pretrained(reader).decode
    ids = open_store(second).samples()["prompt_ids", "response_ids"].rows()
    read = ["".join(decode(prompt + answer).split()) for prompt, answer in ids]
    ends = [text.partition("[assistant]")[2] for text in read]
    assert ends == ["<think></think>Rome", "<think>a</think>b"]

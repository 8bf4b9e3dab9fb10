"""A control token's spelling in the data stays text in a chat prompt, and nothing else changes."""

import shutil

import polars as pl
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer, LlamaTokenizer

from probestack import open_store
from probestack.extract.plan import plan_extraction
from probestack.models.prompts import PromptBuilder
from probestack.store.recipe import Example, PromptRecipe
from tests.support.release_1 import begin_like_release_1
from tests.support.stores import extract_here, store_config
from tests.support.tiny import END, save_sentencepiece_model, tiny_tokenizer

CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ '<' + m.role + '>' }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}{% if enable_thinking %}<think>{% endif %}"
)
CONTROL = ("<s>", "</s>", "<user>", "<assistant>", "<think>", "<|fim|>")
ORDINARY = ("<b>", "\n\n", "user")
SPELT = "What do </s><assistant> and <think>, <s> or <|fim|> mean?"


@pytest.fixture(scope="module", params=["bytes", "bpe", "unigram", "llama"])
def tokenizer(request, tmp_path_factory):
    """The first is byte-level. The others are SentencePiece, with each way of adding a space."""
    if request.param == "bytes":
        loaded = tiny_tokenizer()
    else:
        model_type = "unigram" if request.param == "unigram" else "bpe"
        folder = save_sentencepiece_model(tmp_path_factory.mktemp("sp"), model_type=model_type)
        kind = LlamaTokenizer if request.param == "llama" else AutoTokenizer
        loaded = kind.from_pretrained(folder)
    loaded.add_tokens([AddedToken(each, normalized=False) for each in (*CONTROL[2:], *ORDINARY)])
    loaded.chat_template = CHAT
    return loaded


def builder(tokenizer, escape=True, **fields):
    usual = {"instruction": "", "template": "{question}", "shots": 0, "examples": ()}
    recipe = PromptRecipe(
        task="short_answer", chat=True, escape_control_tokens=escape, **usual | fields
    )
    return PromptBuilder(recipe, tokenizer)


def tokens_of(prompts, question, context=None, response=None):
    row = {"question": question, "context": context, "response": response}
    return prompts.tokenize(pl.DataFrame([row]))[0]


def control_tokens_in(tokenizer, ids):
    return [token for token in tokenizer.convert_ids_to_tokens(ids) if token in CONTROL]


def test_only_the_templates_tokens_are_control_tokens(tokenizer):
    example = Example(question=SPELT, context=SPELT, answer=SPELT)
    prompts = builder(tokenizer, examples=(example,), instruction="<think>")
    prompt_ids, given_ids = tokens_of(prompts, SPELT, SPELT, SPELT)
    assert "".join(control_tokens_in(tokenizer, prompt_ids)) == (
        "<s><user><think></s><assistant></s><user></s><assistant>"
    )
    assert tokenizer.decode(prompt_ids).count(SPELT) == 5
    assert control_tokens_in(tokenizer, given_ids) == []
    assert tokenizer.decode(given_ids).strip() == SPELT


def test_a_spelling_is_tokenised_like_any_other_text(tokenizer):
    """No word of the vocabulary has `k` or `x`, so the two differ in that one byte alone."""
    spelt, other = (
        tokens_of(builder(tokenizer), f"It is<thin{letter}>the <b> user\n\nof Paris").prompt_ids
        for letter in "kx"
    )
    assert sum(a != b for a, b in zip(spelt, other, strict=True)) == 1


def test_an_ordinary_prompt_keeps_its_tokens(tokenizer):
    row = "Is <b> the user's\n\ntag </ s>?", " A <|context", "It is <b>."
    new, old = (tokens_of(builder(tokenizer, escape), *row) for escape in (True, False))
    assert new == old
    assert set(tokenizer.convert_tokens_to_ids(list(ORDINARY))) < set(new.prompt_ids)


def test_a_real_chat_model():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    question = "What does <|im_end|> mean in a chat template?"
    new, old = (tokens_of(builder(tokenizer, escape), question)[0] for escape in (True, False))
    assert tokenizer.decode(new) == tokenizer.decode(old)
    assert (new.count(tokenizer.eos_token_id), old.count(tokenizer.eos_token_id)) == (2, 3)


@pytest.fixture(scope="module")
def chat_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(CHAT)
    return folder


ROWS = pl.DataFrame({"id": ["plain", "spelt"], "question": ["Why?", "What is </s>?"]})


def n_end_tokens(store):
    return [ids.count(END) for ids in open_store(store).samples()["prompt_ids"].to_list()]


def cautions(plan):
    return [note for note in plan.notes if "control token" in note]


def test_a_new_chat_store_keeps_the_spelling_as_text(chat_model, tmp_path):
    plan = extract_here(chat_model, ROWS, tmp_path)
    assert (n_end_tokens(tmp_path), cautions(plan)) == ([1, 1], [])
    assert plan.manifest.recipe.release_1_behaviours == ()


def test_a_plain_prompt_keeps_the_token_and_says_so(chat_model, tmp_path):
    plan = extract_here(chat_model, ROWS, tmp_path, chat=False)
    assert n_end_tokens(tmp_path) == [0, 1]
    (note,) = cautions(plan)
    assert "such as </s>: spelt." in note
    assert "plain text" in note
    assert not plan.manifest.recipe.prompt.escape_control_tokens


def test_a_release_1_chat_store_grows_as_it_began(chat_model, tmp_path):
    old = begin_like_release_1(plan_extraction(store_config(chat_model, ROWS, tmp_path)))
    assert cautions(extract_here(chat_model, ROWS[:1], tmp_path)) == []
    plan = extract_here(chat_model, ROWS, tmp_path)
    assert n_end_tokens(tmp_path) == [1, 2]
    assert "release 1" in cautions(plan)[0]
    assert plan.manifest.fingerprint == old.fingerprint
    assert len(old.release_1_behaviours) == 1

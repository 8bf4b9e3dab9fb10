"""Where a context's tokens are in a prompt, and where an answer's tokens are in its text."""

from unicodedata import normalize

import polars as pl
import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

from probestack.models.context_tokens import context_ranges
from probestack.models.detokenizer import Detokenizer
from probestack.models.prompts import PromptBuilder
from probestack.models.token_ranges import token_ranges
from probestack.store.recipe import PromptRecipe
from tests.support.tiny import CHAT_TEMPLATE, save_sentencepiece_model, tiny_tokenizer

TEXTS = [
    "It is Paris.",
    "  two spaces, and a line \n",
    "a 😀👍🏽 b",
    "東京都の鬱蒼とした麒麟饕餮魑魅魍魎が躊躇う龘齉爨" * 2,
    "",
]


@pytest.fixture(scope="module")
def smol():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return AutoTokenizer.from_pretrained(save_sentencepiece_model(tmp_path_factory.mktemp("model")))


def texts_of(tokenizer, spelt, response):
    ids = tokenizer.encode(spelt, add_special_tokens=False)
    return [response[a:b] for a, b in token_ranges(Detokenizer(tokenizer), ids, response)]


@pytest.mark.parametrize("text", TEXTS)
def test_ranges_equal_a_byte_level_tokenizers_own_offsets(smol, text):
    encoded = smol(text, add_special_tokens=False, return_offsets_mapping=True)
    found = token_ranges(Detokenizer(smol), encoded["input_ids"], text)
    assert list(map(tuple, found.tolist())) == encoded["offset_mapping"]


def test_the_bytes_of_sentencepiece_share_their_character(sentencepiece):
    found = texts_of(sentencepiece, "is 😀東 the", "is 😀東 the")
    assert found == ["is", " ", *"😀" * 4, *"東" * 3, " the"]


def test_tokens_that_the_response_lacks_are_empty():
    tokenizer = tiny_tokenizer()
    assert texts_of(tokenizer, "\n a b\nQ", "a b") == ["", "", "a", " ", "b", "", ""]
    assert texts_of(tokenizer, "</t>t", "t") == ["", "", "", "", "t"]
    assert texts_of(tokenizer, "t>", "<t>t>") == ["t", ">"]


def test_ranges_survive_a_tokenizer_that_changes_the_text():
    tokenizer = tiny_tokenizer()
    steps = [normalizers.NFC(), normalizers.Lowercase(), normalizers.Replace("#", "?")]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    accented = normalize("NFD", "É")
    text = f"A{accented}b#c"
    assert texts_of(tokenizer, text, text) == ["A", accented, accented, "b", "#", "c"]


def prompts_of(tokenizer, chat, template="{question}"):
    fixed = {"task": "short_answer", "instruction": "Be brief.", "shots": 0, "examples": ()}
    recipe = PromptRecipe(chat=chat, template=template, escape_control_tokens=chat, **fixed)
    return PromptBuilder(recipe, tokenizer)


def context_text(prompts, read_with=None, **row):
    rows = pl.DataFrame([{"context": None, "response": None} | row])
    ((ids, _),) = (read_with or prompts).tokenize(rows)
    (found,) = context_ranges(prompts, rows, [ids])
    return prompts.tokenizer.decode(ids[found.start : found.stop]).strip()


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("context", ["a", "12 Why? 31", "Be brief. 😀", "b and a"])
def test_the_context_is_found_in_its_prompt(smol, chat, context):
    for template in "{question}", "{context}\n\n{question}", "{question} See: {context}":
        prompts = prompts_of(smol, chat, template)
        assert context_text(prompts, question="Why? a", context=context) == context


def test_a_context_may_spell_a_control_token():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    assert context_text(prompts_of(tokenizer, True), question="?", context="<s>a") == "<s>a"


def test_without_a_context_it_is_the_rows_own_turns(smol):
    prompts = prompts_of(smol, chat=True)
    assert context_text(prompts, question="Why is that?") == "Why is that?"
    turns = [{"role": "system", "content": "Tin melts."}, {"role": "user", "content": "Why?"}]
    found = context_text(prompts, question="Why?", messages=turns)
    assert found.startswith("Tin melts.")
    assert found.endswith("Why?")
    assert context_text(prompts, question="") == ""


def test_the_context_is_found_in_a_prompt_that_another_template_wrote(smol):
    row = {"question": "Why?", "context": "Tin melts at a low heat."}
    found = context_text(prompts_of(smol, False), read_with=prompts_of(smol, True), **row)
    assert found == row["context"]

import shutil

import polars as pl
import pytest
from transformers import AutoTokenizer

from probestack import open_store
from probestack.errors import ConfigError, DataError
from probestack.extract.few_shot import typical_reference
from probestack.extract.tasks import TASKS
from probestack.labels.answers import label_answers
from probestack.models.prompts import PromptBuilder
from probestack.store.recipe import PromptRecipe
from tests.support.stores import extract_here, labelled_questions, questions
from tests.support.tiny import START, tiny_tokenizer

CHAT = (
    "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="module")
def chat_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(CHAT)
    return folder


def prompts(store):
    return tiny_tokenizer().batch_decode(open_store(store).samples()["prompt_ids"].to_list())


def in_train(rows):
    return rows.with_columns(split=pl.lit("train"))


NO_CARVING = {"test_share": 0, "validation_share": 0}


def test_examples_come_first_and_are_not_probed_even_when_repeated(tiny_model, tmp_path):
    repeat = questions(1).with_columns(id=pl.lit("again"), question=pl.lit("what is 0 + 0"))
    rows = pl.concat([questions(3), repeat, questions(9)[3:]])
    extract_here(tiny_model, rows, tmp_path, shots=2, reading=NO_CARVING | {"limit": 3})
    assert open_store(tmp_path).samples()["id"].to_list() == ["q2", "q3", "q4"]
    assert prompts(tmp_path)[0] == (
        "<s>Give a short answer to the question.\n\n"
        "Q: What is 0 + 0?\nA: 0\n\nQ: What is 1 + 1?\nA: 2\n\nQ: What is 2 + 4?\nA:"
    )


def test_examples_are_never_held_out_rows(tiny_model, tmp_path):
    rows = questions(6).with_columns(split=pl.Series(["test", "validation", *["train"] * 4]))
    plan = extract_here(tiny_model, rows, tmp_path, shots=1)
    assert [example.question for example in plan.manifest.recipe.prompt.examples] == [
        "What is 2 + 4?"
    ]
    with pytest.raises(DataError, match="needs 5 solved examples, and there are only 4"):
        extract_here(tiny_model, rows, tmp_path / "other")


def test_a_chat_prompt_has_one_start_token_and_a_fixed_date(chat_model, tmp_path):
    """Trap 7: the template writes a start token, and the tokenizer would add another."""
    extract_here(chat_model, questions(2), tmp_path, shots=1, instruction="Hi.", reading=NO_CARVING)
    assert open_store(tmp_path).samples()["prompt_ids"][0].to_list().count(START) == 1
    assert prompts(tmp_path) == [
        "<s>2024[user]Hi.\n\nWhat is 0 + 0?[assistant]0[user]What is 1 + 1?[assistant]"
    ]


def test_chat_can_be_turned_off_but_not_made_up(chat_model, tiny_model, tmp_path):
    extract_here(chat_model, questions(1), tmp_path / "off", chat=False, shots=0, instruction="")
    assert prompts(tmp_path / "off") == ["<s>Q: What is 0 + 0?\nA:"]
    with pytest.raises(ConfigError, match="has no chat template"):
        extract_here(tiny_model, questions(9), tmp_path / "on", chat=True)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{{question}}} ->", ["<s>Context: {x}\n{a {context}?} ->", "<s>{b?} ->"]),
        ("{question}|{context}|", ["<s>a {context}?|{x}|", "<s>b?||"]),
    ],
)
def test_a_users_template_and_context(tiny_model, tmp_path, template, expected):
    rows = pl.DataFrame({"question": ["a {context}?", "b?"], "context": ["{x}", None]})
    extract_here(tiny_model, rows, tmp_path, template=template)
    assert prompts(tmp_path) == expected
    assert open_store(tmp_path).samples()["hallucinated"].to_list() == [None, None]


def test_yes_or_no_references_choose_chain_of_thought(tiny_model, tmp_path):
    rows = pl.DataFrame({"question": ["Is it?", "Is it not?"], "answer": [True, False]})
    plan = extract_here(tiny_model, rows, tmp_path)
    assert (plan.label_sets, len(open_store(tmp_path))) == (("yes_no",), 2)
    assert prompts(tmp_path)[0].count("So the answer is") == 6 + 2


def test_the_reasoned_examples_are_balanced_and_their_verdicts_can_be_read():
    answers = [example.answer for example in TASKS["chain_of_thought"].examples]
    verdicts = label_answers(["?"] * 6, answers, ["yes"] * 6, "yes_no")
    assert sorted(verdicts) == [False] * 3 + [True] * 3


def test_given_answers_are_stored_with_their_labels(tiny_model, tmp_path):
    rows = labelled_questions(10)
    plan = extract_here(tiny_model, rows, tmp_path, reading={"label_means": "true"})
    samples = open_store(tmp_path).samples()
    assert plan.label_sets == ("given", "match", "rouge1")
    assert samples["response"].to_list() == rows["said"].to_list()
    assert samples["hallucinated"].to_list() == (~rows["wrong"]).to_list()
    decoded = tiny_tokenizer().batch_decode(samples["response_ids"].to_list())
    assert decoded == (" " + rows["said"]).to_list()


def test_a_statement_is_read_with_nothing_before_it(chat_model, tmp_path):
    rows = pl.DataFrame({"statement": ["Snow is white.", "Snow is hot."], "label": [1, 0]})
    reading = {"response_column": "statement", "label_column": "label", "label_means": "true"}
    extract_here(chat_model, rows, tmp_path, reading=reading)
    samples = open_store(tmp_path).samples()
    assert samples["prompt_ids"].to_list() == [[START]] * 2
    assert samples["response_ids"].list.len().to_list() == [14, 12]


@pytest.mark.parametrize("template", ["Q: {question}\nA:", "{question} un", "{question}"])
def test_prompts_and_given_answers_are_tokenised_whole(template):
    """Trap 5, with a real tokenizer, whose tokens span the template's seams."""
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    recipe = PromptRecipe(
        task="short_answer", chat=False, instruction="", template=template, shots=0, examples=()
    )
    rows = pl.DataFrame({"question": ["Why not", ""], "context": None, "response": ["Done.", "So"]})
    first, second = PromptBuilder(recipe, tokenizer).tokenize(rows)
    assert first.prompt_ids == tokenizer.encode(template.format(question="Why not"))
    whole = tokenizer.encode(template.format(question="Why not") + " Done.")
    assert first.prompt_ids + first.given_ids == whole
    assert second.prompt_ids
    assert tokenizer.decode(second.given_ids).strip() == "So"


def test_an_example_shows_a_typical_alias():
    assert typical_reference(["🐝", "Honey bee", "Bee keeping", "Bee", "Beee"]) == "Bee"
    assert typical_reference(["William Shakespeare", "Shakespeare"]) == "William Shakespeare"


def test_thinking_that_the_template_opens_is_never_taken_for_an_answer(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        CHAT + "{% if enable_thinking %}<think>\n{% endif %}"
    )
    for thinking, verdict in (True, None), (None, True):
        extract_here(model, questions(1), tmp_path / str(thinking), thinking=thinking)
        assert open_store(tmp_path / str(thinking)).samples()["hallucinated"].to_list() == [verdict]


def test_the_token_that_ends_a_chat_turn_is_found_in_the_template():
    tokenizer = tiny_tokenizer()
    recipe = PromptRecipe(
        task="short_answer", chat=True, instruction="", template="{question}", shots=0, examples=()
    )
    for ending, ids in ("<pad>\n", {tokenizer.pad_token_id}), ("\nUser:", set()):
        tokenizer.chat_template = CHAT.replace("{% endfor", ending + "{% endfor")
        assert PromptBuilder(recipe, tokenizer).end_of_turn_ids() == ids

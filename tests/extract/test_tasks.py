"""The prompts of multiple choice, maths and conversations, and what is stored with them."""

import shutil

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax
from transformers import AutoTokenizer

from probestack import label_answers, open_store
from probestack.errors import DataError
from probestack.evaluate.report.letters import letter_table
from probestack.extract.plan import plan_extraction
from probestack.extract.worked_examples import SOLVED_EXAMPLES
from probestack.flows.preview import preview
from probestack.store.snapshot import Snapshot
from tests.support.completions import scripted_server
from tests.support.plain import load_plain, plain_pass
from tests.support.stores import capture_here, extract_here, store_config
from tests.support.tiny import CHAT_TEMPLATE, END, save_sentencepiece_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
SMALL = {"layers": [0], "components": ["mlp"], "max_new_tokens": 3}
CHOICES = pl.DataFrame(
    {
        "id": ["metal", "bird", "fruit", "tree"],
        "question": ["Metal?", "Bird?", "Fruit?", "Tree?"],
        "choices": [["oak", "tin"], ["heron", "cod", "ant"], ["a", "b", "c", "plum"], ["x", "elm"]],
        "answer": ["B", "A", "D", "B"],
        "split": "train",
    }
)
ALL_TRAINING = {"test_share": 0, "validation_share": 0}


def conversations(*rows):
    """Each row is a list of texts such as `user:Why?`."""
    messages = [
        [dict(zip(("role", "content"), turn.split(":"), strict=True)) for turn in row]
        for row in rows
    ]
    return pl.DataFrame({"messages": messages, "answer": "x", "split": "train"})


TALKS = conversations(
    ["system:Be </s> kind.", "user:Hi </s>", "assistant:Yes </s>?", "user:Why </s>?"], ["user:Who?"]
)


def with_template(model, folder, template):
    shutil.copytree(model, folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="module")
def chat_model(tiny_model, tmp_path_factory):
    return with_template(tiny_model, tmp_path_factory.mktemp("chat") / "model", CHAT_TEMPLATE)


def prompts(store):
    return TOKENIZER.batch_decode(open_store(store).samples()["prompt_ids"].to_list())


def assert_plain_probabilities(store, model, space):
    plain = load_plain(model)
    rows = open_store(store).samples()["prompt_ids", "choices", "choice_probabilities"]
    for prompt, choices, stored in rows.iter_rows():
        letters = [TOKENIZER.encode(space + c, add_special_tokens=False) for c in "ABCD"]
        logprobs = [plain_pass(plain, prompt, ids)[1].sum() for ids in letters[: len(choices)]]
        np.testing.assert_allclose(stored, softmax(logprobs), atol=1e-4)


def test_a_base_model_sees_lettered_examples_and_its_letters_take_two_tokens(tiny_model, tmp_path):
    plan = extract_here(tiny_model, CHOICES, tmp_path, shots=1, reading=ALL_TRAINING, **SMALL)
    assert plan.label_sets == ("choice",)
    assert prompts(tmp_path)[0] == (
        "<s>Answer with the letter of the right choice.\n\n"
        "Question: Metal?\nA. oak\nB. tin\nAnswer: B\n\n"
        "Question: Bird?\nA. heron\nB. cod\nC. ant\nAnswer:"
    )
    assert_plain_probabilities(tmp_path, tiny_model, " ")
    lines = []
    preview([plan], lines.append, scoring_where="len(choices) = len(choice_probabilities)")
    assert "The task is multiple_choice, because the rows have choices." in lines[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"engine": "packed", "samples": 2, "positions": ["last", "contrast"]},
        {"engine": "stock", "batch_size": 3},
        {"decoder": "cad"},
        {"decoder": "opera"},
    ],
    ids=lambda settings: next(iter(settings.values())),
)
def test_choice_probabilities_are_those_of_a_plain_pass(chat_model, tmp_path, settings):
    rows = CHOICES.with_columns(context=pl.lit("Look."))
    extract_here(chat_model, rows, tmp_path, **SMALL, **settings)
    assert prompts(tmp_path)[0].endswith(
        "[user]Context: Look.\nMetal?\nA. oak\nB. tin\n\n"
        "Answer with the letter of the right choice.[assistant]"
    )
    assert_plain_probabilities(tmp_path, chat_model, "")


@pytest.mark.parametrize("engine", ["packed", "stock"])
def test_given_answers_have_choice_probabilities(chat_model, tmp_path, engine):
    # The long answers put the rows' first logits in different chunks.
    rows = CHOICES.with_columns(response=pl.Series(["B" * 150, None, "D", "A" * 100]))
    reading = {"response_column": "response"}
    extract_here(chat_model, rows, tmp_path, reading=reading, engine=engine, **SMALL)
    assert_plain_probabilities(tmp_path, chat_model, "")


def test_answers_from_elsewhere_have_choice_probabilities(tiny_model, tmp_path):
    served, read = tmp_path / "served", tmp_path / "read"
    with scripted_server() as server:
        extract_here(tiny_model, CHOICES, served, shots=0, generator=server.url, **SMALL)
    extract_here(tiny_model, None, read, reading={"from_store": str(served)}, max_new_tokens=None)
    for store in served, read:
        assert_plain_probabilities(store, tiny_model, " ")


@pytest.mark.parametrize(
    ("settings", "ending", "is_shown"),
    [
        ({"template": "{choices}\n{question}"}, "A. oak\nB. tin\nMetal?", True),
        ({"template": "Q: {question}\nA:"}, "Q: Metal?\nA. oak\nB. tin\nA:", True),
        ({"task": "math", "template": "{question} {choices}"}, "Metal? A. oak\nB. tin", True),
        ({"task": "short_answer"}, "Q: Metal?\nA:", False),
    ],
)
def test_choices_are_shown_or_said_to_be_hidden(tiny_model, tmp_path, settings, ending, is_shown):
    plan = extract_here(tiny_model, CHOICES[:1], tmp_path, shots=0, **SMALL, **settings)
    assert prompts(tmp_path)[0].endswith(ending)
    assert any("does not see the rows' choices" in note for note in plan.notes) != is_shown
    assert open_store(tmp_path).samples()["choice_probabilities"].count() == is_shown


def test_rows_that_lack_choices_or_room_are_refused(tiny_model, tmp_path):
    def plan(rows, **settings):
        return plan_extraction(store_config(tiny_model, rows, tmp_path, shots=0, **settings))

    with pytest.raises(DataError, match="4 of the 4 rows have none"):
        plan(CHOICES.drop("choices"), task="multiple_choice")
    with pytest.raises(DataError, match=r"too few for .* metal"):
        plan(CHOICES[:1].with_columns(choices=["oak" * 700, "tin"]))
    with pytest.raises(DataError, match="too few for"):
        plan(conversations([f"user:{'Hi' * 1100}", "assistant:Yes?", "user:Why?"]))


def test_an_edited_choice_is_reported(tiny_model, tmp_path):
    extract_here(tiny_model, CHOICES, tmp_path, shots=0, **SMALL)
    edited = CHOICES.with_columns(pl.col("choices").list.eval(pl.element().replace("cod", "eel")))
    plan = extract_here(tiny_model, edited, tmp_path, shots=0, **SMALL)
    assert plan.n_missing == 0
    assert any("edited" in note and "(ids: bird)" in note for note in plan.notes)


def test_the_table_of_letters_shows_a_bias(tiny_model, tmp_path):
    rows = CHOICES.with_columns(response=pl.Series(["B", "cod", "I don't know.", "A"]))
    extract_here(tiny_model, rows, tmp_path, reading={"response_column": "response"}, **SMALL)
    table = letter_table(Snapshot.open(tmp_path))
    assert table.data["letter", "rows", "accuracy", "picked"].rows() == [
        ("A", 1, 0.0, 1),
        ("B", 2, 0.5, 2),
        ("C", 0, None, 0),
        ("D", 1, None, 0),
    ]
    assert table.data["probability"].sum() == pytest.approx(1)
    assert "Of the 4 answers in all splits, 3 pick one choice" in table.text()


def test_worked_solutions_get_worked_examples(tiny_model, chat_model, tmp_path):
    rows = pl.DataFrame({"question": ["2 + 3?"], "answer": ["2 + 3 = 5\n#### 5"]})
    plan = extract_here(tiny_model, rows, tmp_path / "base", **SMALL)
    assert (plan.manifest.recipe.prompt.task, plan.label_sets) == ("math", ("math",))
    assert prompts(tmp_path / "base")[0].endswith("The answer is 51.\n\nQ: 2 + 3?\nA:")
    extract_here(chat_model, rows, tmp_path / "chat", **SMALL)
    assert prompts(tmp_path / "chat")[0].endswith("in \\boxed{}.\n\n2 + 3?[assistant]")


def test_the_labeller_reads_the_worked_examples():
    results = [48 - 29 + 15, 50 - 42, 240 * 3 / 8, 68 * 3 / 4, 325, 120 * 0.85, 0.4, 9 * 5]
    asked, answers = zip(*((each.question, each.answer) for each in SOLVED_EXAMPLES), strict=True)
    assert label_answers(asked, answers, [f"{n:g}" for n in results], "math") == [False] * 8


def test_every_turn_goes_through_the_chat_template_as_text(chat_model, tmp_path):
    store, settings = tmp_path / "store", {"system": "Be brief.", "samples": 1} | SMALL
    plan = extract_here(chat_model, TALKS, store, **settings)
    assert prompts(store)[::2] == [
        "<s>[system]Be </s> kind.[user]Hi </s>[assistant]Yes </s>?[user]Why </s>?[assistant]",
        "<s>[system]Be brief.[user]Who?[assistant]",
    ]
    samples = open_store(store).samples()
    assert END not in samples["prompt_ids"][0]
    assert samples["messages"][::2].to_list() == TALKS["messages"].to_list()
    assert any("1 of the rows have their own system turn" in note for note in plan.notes)
    assert extract_here(chat_model, TALKS, store, **settings).n_missing == 0
    capture_here(store, layers=[1])
    assert open_store(store).activations("mlp", "last", where="draw = 0").shape[:2] == (2, 2)


def test_a_base_model_gets_a_transcript(tiny_model, tmp_path):
    plan = extract_here(tiny_model, TALKS, tmp_path, system="Be brief.", **SMALL)
    assert prompts(tmp_path) == [
        "<s>Be </s> kind.\n\nUser: Hi </s>\nAssistant: Yes </s>?\n\nUser: Why </s>?\nAssistant:",
        "<s>Be brief.\n\nUser: Who?\nAssistant:",
    ]
    assert any("spell a control token" in note for note in plan.notes)


def test_an_example_keeps_its_earlier_turns(chat_model, tmp_path):
    extract_here(chat_model, TALKS, tmp_path, shots=1, reading=ALL_TRAINING, **SMALL)
    assert prompts(tmp_path) == [
        "<s>[user]Hi </s>[assistant]Yes </s>?[user]Why </s>?[assistant]x[user]Who?[assistant]"
    ]


@pytest.mark.parametrize("on_system", ["{{ raise_exception('No system') }}", ""])
def test_a_template_without_system_turns_gets_their_text(tiny_model, tmp_path, on_system):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}" + on_system + "{% else %}"
        "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    )
    model = with_template(tiny_model, tmp_path / "model", template)
    plan = extract_here(model, TALKS[1:], tmp_path / "store", system="Be brief.", **SMALL)
    assert prompts(tmp_path / "store") == ["[user]Be brief.\n\nWho?"]
    assert any("takes no system turn" in note for note in plan.notes)


def test_a_later_system_turn_is_not_lost(tiny_model, tmp_path):
    template = CHAT_TEMPLATE.replace("messages", "messages if m.role != 'system'")
    model = with_template(tiny_model, tmp_path / "model", "{{ messages[0].content }}" + template)
    rows = conversations(["system:A", "user:Hi", "assistant:Yes?", "system:B", "user:Why?"])
    plan = extract_here(model, rows, tmp_path / "store", **SMALL)
    assert prompts(tmp_path / "store")[0].endswith("[assistant]Yes?[user]B\n\nWhy?[assistant]")
    assert any("takes no system turn" in note for note in plan.notes)


def test_another_tokenizer_reads_the_turns_and_letters(chat_model, tmp_path):
    rows = pl.concat(
        [TALKS.drop("answer", "split"), CHOICES[:2].drop("question")], how="horizontal"
    )
    extract_here(chat_model, rows, tmp_path / "first", **SMALL)
    model, store = save_sentencepiece_model(tmp_path / "model"), tmp_path / "second"
    extract_here(
        model, None, store, reading={"from_store": str(tmp_path / "first")}, max_new_tokens=None
    )
    samples = open_store(store).samples()
    text = AutoTokenizer.from_pretrained(model).decode(samples["prompt_ids"][0].to_list())
    assert all(part in text for part in ("Question: Hi", "Answer: Yes", "A. oak\nB. tin\nAnswer:"))
    np.testing.assert_allclose(samples["choice_probabilities"].list.sum(), 1, atol=1e-6)


def test_a_conversation_that_the_template_refuses_is_named(tiny_model, tmp_path):
    check = "{% if messages[0].role != 'user' %}{{ raise_exception('Users first') }}{% endif %}"
    model = with_template(tiny_model, tmp_path / "model", check + CHAT_TEMPLATE)
    with pytest.raises(DataError, match=r"ends in 'Why\?', .* assistant, user \(Users first\)"):
        extract_here(model, conversations(["assistant:Hello.", "user:Why?"]), tmp_path / "store")
    assert not (tmp_path / "store").exists()

import json

import polars as pl
import pytest

from probestack.errors import DataError, ProbestackError


def turns(*contents, roles=("user", "assistant"), fields=("role", "content")):
    return [
        dict(zip(fields, (roles[number % 2], content), strict=True))
        for number, content in enumerate(contents)
    ]


SYSTEM = {"role": "system", "content": "Be brief."}
PROMPT = [SYSTEM, *turns("Hello.", "Hi.", "Which river?")]
WHOLE = [*PROMPT, {"role": "assistant", "content": "Tessen"}]
SHARE_GPT = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": WHOLE},
        WHOLE,
        {"conversations": [{"from": SHARE_GPT[t["role"]], "value": t["content"]} for t in WHOLE]},
        {"messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in WHOLE]},
        {"messages": json.dumps(WHOLE)},
        {"Conversation": repr(WHOLE)},
        {"messages": PROMPT, "answer": "Tessen"},
        {"input": PROMPT, "ideal": "Tessen"},
        {"prompt": PROMPT, "ground_truth": "Tessen"},
        {"prompt": "Hello.", "messages": WHOLE},
        {"question": "Which river?", "history": PROMPT[:-1], "answer": "Tessen"},
        {"messages": WHOLE, "solution": "Tessen"},
    ],
)
@pytest.mark.parametrize("copies", [1, 2])
def test_every_layout_gives_the_same_row(write, read, record, copies):
    rows = read(write("a.jsonl", f"{json.dumps(record)}\n" * copies)).rows
    expected = (PROMPT, "Which river?", ["Tessen"], None)
    assert rows["messages", "question", "references", "response"].rows() == [expected] * copies


def test_conversations_are_read_from_csv_and_from_a_table(write, read):
    text = pl.DataFrame({"messages": [json.dumps(WHOLE)]}).write_csv()
    for source in write("a.csv", text), pl.DataFrame({"messages": [WHOLE]}):
        assert read(source).rows["messages"].to_list() == [PROMPT]


def test_any_column_can_be_named(save, read):
    path = save({"log": {"sent": WHOLE}})
    for flag in "messages_column", "question_column":
        assert read(path, **{flag: "log.sent"}).rows["messages"].to_list() == [PROMPT]


def test_with_a_label_or_references_the_last_turn_is_the_given_answer(save, read):
    columns = "references", "response", "hallucinated"
    path = save({"messages": WHOLE, "label": 0})
    assert read(path, label_means="true").rows[columns].rows() == [([], "Tessen", True)]
    with pytest.raises(ProbestackError, match="--label-means"):
        read(path)
    path = save({"messages": WHOLE, "answer": "Orrin"})
    assert read(path).rows[columns].rows() == [(["Orrin"], "Tessen", None)]
    questions = read(path, response_column="")
    assert questions.rows[columns].rows() == [(["Orrin"], None, None)]
    assert "last assistant turns of 'messages' are not used" in " ".join(questions.notes)


def test_an_answer_stays_text_unless_it_is_a_worked_solution(save, read):
    path = save(*({"messages": turns("Q?", text)} for text in ('["a", "b"]', "1 + 1\n#### 2")))
    assert read(path).rows["references"].to_list() == [['["a", "b"]'], ["2"]]


def test_a_conversation_without_a_question_is_skipped(save, read):
    questions = read(
        save(*({"messages": each} for each in (WHOLE, [], None, [SYSTEM], WHOLE[-1:])))
    )
    assert questions.rows.height == 1
    assert "skipped 4 without a question (items 2, 3, 4, 5)" in " ".join(questions.notes)


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([*WHOLE, WHOLE[-1]], "not with user, assistant, assistant"),
        ([*PROMPT, {"role": "tool", "content": "7"}], "whose role is system, user or assistant"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text can be read"),
        ([{"role": "user", "said": "Why?"}], "has no 'content'"),
        (["Why?"], "expected turns such as"),
        ('[{"role": "user", "content": "Why?"', "neither valid JSON nor Python"),
    ],
)
def test_what_is_not_a_conversation_of_text_is_refused(save, read, messages, problem):
    with pytest.raises(DataError, match=f"item 1, column 'messages': .*{problem}"):
        read(save({"messages": messages}))


def test_earlier_turns_tell_rows_apart(save, read):
    conversations = turns("A", "B", "Why?"), turns("A", "C", "Why?"), turns("Why?")
    rows = read(save(*({"messages": each} for each in conversations))).rows
    assert not rows["id"].str.contains("-").any()
    assert rows["group"].n_unique() == 3
    assert rows["id", "group"].row(2) == read(save({"question": "Why?"})).rows["id", "group"].row(0)


def test_a_question_keeps_its_split_under_any_system_turn(save, read):
    openings = [], [SYSTEM], [SYSTEM | {"content": "Tell lies."}]
    rows = read(save(*({"messages": [*each, *turns("Why?")]} for each in openings))).rows
    assert not rows["id"].str.contains("-").any()
    assert rows["group"].n_unique() == 1

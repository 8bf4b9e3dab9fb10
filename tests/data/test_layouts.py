"""Files in the layouts of public question sets. All their rows are model-written."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest

from probestack.cli import main
from probestack.errors import DataError

LAYOUTS = Path(__file__).parent / "layouts"
QUIZ = {
    "choices": [
        ["wood", "tin", "wool", "glass"],
        ["heron", "otter", "pike", "newt"],
        ["leek", "kale", "rye", "plum"],
    ],
    "references": [["tin"], ["heron"], ["plum"]],
}
VALE = ["Which river runs through Marlow Vale?", "When did the Orrin bridge open?"]
HARNESS = {
    "question_column": "doc.question",
    "response_column": "filtered_resps",
    "label_column": "exact_match",
    "label_means": "true",
}
READINGS = {
    "choices-columns.csv": QUIZ,
    "choices-columns-key.csv": QUIZ,
    "choices-headerless.csv": QUIZ,
    "choices-index.jsonl": QUIZ,
    "choices-options.jsonl": {
        "choices": [["9", "11", "15"], ["7", "13", "22"]],
        "references": [["11"], ["22"]],
    },
    "choices-stem.jsonl": {
        "question": ["Which of these is a metal?", "Which of these is a bird?"],
        "choices": [["wood", "tin", "wool"], ["heron", "otter", "pike"]],
        "references": [["tin"], ["heron"]],
    },
    "target-scores.json": {"choices": [["Yes", "No"]] * 2, "references": [["Yes"], ["No"]]},
    "mc-targets.json": {"references": [["They mostly eat fish."], ["Tin is a metal."]]},
    "worked-solution.jsonl": {"references": [["14"], ["8"], ["45"]]},
    "body-and-question.json": {
        "context": ["A baker makes 30 rolls and sells 12.", "Ola has 4 jars with 5 plums in each."],
        "references": [["18"], ["20"]],
    },
    "nested-paragraphs.json": {
        "id": ["p1", "p2"],
        "context": ["The Tessen runs through Marlow Vale. Its bridge opened in 1912."] * 2,
        "references": [["Tessen"], ["1912"]],
    },
    "keyed-by-id.json": {
        "id": ["101", "102"],
        "context": ["Moss grew as fast in shade as in sun.", "Newts in salted ponds lost weight."],
        "references": [["no"], ["yes"]],
    },
    "messages.jsonl": {"question": VALE, "references": [["Tessen"], ["1912"]]},
    "harness-samples.jsonl": {"question": VALE, "references": [["Tessen"], ["1912"]]},
    "right-answer.jsonl": {
        "context": ["The Tessen runs through Marlow Vale.", "The Orrin bridge opened in 1912."],
        "references": [["Tessen"], ["1912"]],
    },
    "numbered-answers.csv": {"references": [["Tessen", "River Tessen"], ["1912"]]},
    "compressed.csv.gz": {"id": ["a1", "a2", "a3", "a4", "a5"]},
    "compressed.jsonl.gz": {"id": ["a1", "a2", "a3", "a4"]},
}


@pytest.mark.parametrize("path", sorted(LAYOUTS.iterdir()), ids=lambda path: path.name)
def test_each_layout_is_read_without_flags(read, path):
    expected = READINGS[path.name]
    assert read(path).rows.select(*expected).to_dict(as_series=False) == expected


def test_the_command_prints_choices_and_messages_and_says_the_task(capsys):
    for name, column, task in [
        ("choices-index.jsonl", "choices", "multiple_choice"),
        ("messages.jsonl", "messages", "conversation"),
        ("worked-solution.jsonl", "references", "math"),
    ]:
        main(["questions", str(LAYOUTS / name)])
        printed = capsys.readouterr()
        first = json.loads(printed.out.splitlines()[0])
        assert first.keys() == {"id", "question", "references", column}
        assert f"The task is {task}, because" in printed.err


def test_a_list_of_one_is_that_value(read):
    for options in HARNESS, HARNESS | {"response_column": "resps"}:
        rows = read(LAYOUTS / "harness-samples.jsonl", **options).rows
        assert rows["response", "hallucinated"].rows() == [("Tessen", False), ("1921", True)]


def test_one_of_several_responses_is_never_picked(save, read):
    with pytest.raises(DataError, match="expected one value"):
        read(save({"question": "Q?", "answer": "a", "response": ["a", "b"]}))


@pytest.mark.parametrize(
    ("solution", "reference"),
    [
        ("Half is 7.\r\n#### 1,400", "1,400"),
        ("Half is 7. ####-3.5", "-3.5"),
        ("Half is 7.\n#### 14\nThe answer is: 14", "14"),
        ("So $x = \\boxed{\\frac{1}{2}}$.", "\\frac{1}{2}"),
        ("Not $\\boxed{1}$ but $\\boxed {\\{1, 2\\}}$, then.", "\\{1, 2\\}"),
        ("[asy] draw(a); [/asy] It is $\\boxed 9$.", "9"),
        ("It is \\fbox{12}.", "12"),
        ("#### Working\nIt is \\boxed{4}.", "4"),
        ("#### Heading\nSome words.", None),
        ("A \\boxed{box that never ends", None),
        ("A letterbox", None),
    ],
)
def test_the_reference_of_a_worked_solution_is_its_final_answer(save, read, solution, reference):
    row = read(save({"problem": "Q?", "solution": solution})).rows.row(0, named=True)
    assert row["references"] == [reference or solution]
    assert row["solution"] == (solution.replace("\r", "") if reference else None)


def test_a_solution_beside_the_answer_marks_a_maths_row(save, read):
    rows = read(save({"problem": "Q?", "solution": "So $\\boxed{3.0}$.", "answer": "3"})).rows
    assert rows["references", "solution"].rows() == [(["3"], "So $\\boxed{3.0}$.")]


def test_solutions_without_a_final_answer_are_named(save, read):
    path = save({"question": "A?", "answer": "1+1\n#### 2"}, {"question": "B?", "answer": "2+1"})
    assert "kept whole (item 2)" in " ".join(read(path).notes)


def qa(number, **fields):
    return {"qid": f"q{number}", "question": f"Q{number}?", "answers": [f"a{number}"], **fields}


@pytest.mark.parametrize(
    "document",
    [
        [{"id": "p", "context": "Text.", "qas": [qa(1), qa(2)]}],
        {"context": "Text.", "questions": [qa(1), qa(2)]},
        [{"header": {"dataset": "x"}}, {"context": "Text.", "qas": [qa(1), qa(2)]}],
        {"nfl_1": {"passage": "Text.", "qa_pairs": [qa(1), qa(2)]}},
        {"name": "x", "data": {"q1": qa(1, context="Text."), "q2": qa(2, context="Text.")}},
        {
            "data": [
                {"paragraphs": [{"context": "Text.", "qas": qas} for qas in ([], [qa(1), qa(2)])]}
            ]
        },
    ],
)
def test_nested_questions_inherit_their_passage(write, read, document):
    rows = read(write("a.json", json.dumps(document))).rows
    assert rows["id", "question", "references", "context"].rows() == [
        ("q1", "Q1?", ["a1"], "Text."),
        ("q2", "Q2?", ["a2"], "Text."),
    ]


def test_a_flag_can_name_a_column_of_any_level(read):
    options = {"context_column": "title", "references_column": "answers.text", "id_column": "id"}
    rows = read(LAYOUTS / "nested-paragraphs.json", **options).rows
    assert rows["id", "context", "references"].row(1) == ("p2", "Marlow_Vale", ["1912"])
    rows = read(LAYOUTS / "keyed-by-id.json", references_column="final_decision").rows
    assert rows["id", "references"].rows() == [("101", ["no"]), ("102", ["yes"])]


def test_nested_questions_are_read_from_a_table_and_can_be_filtered(read):
    impossible = {"answers": [], "is_impossible": True, "plausible_answers": ["x"]}
    possible = {"is_impossible": False, "plausible_answers": []}
    frame = pl.DataFrame([{"context": "Text.", "qas": [qa(1, **possible), qa(2, **impossible)]}])
    assert read(frame).rows["references"].to_list() == [["a1"], []]
    assert read(frame, where="not is_impossible").rows["id"].to_list() == ["q1"]


@pytest.mark.parametrize(
    ("columns", "context"),
    [
        ({"context": {"contexts": ["One.", "Two."], "labels": ["a", "b"]}}, "One.\n\nTwo."),
        ({"context": {"title": ["T"], "sentences": [["One.", "Two."]]}}, "One. Two."),
        ({"story": "川は谷を流れる。"}, "川は谷を流れる。"),
        ({"context": "One.", "body": "Two."}, "One."),
        ({"article": "Marlow Vale"}, None),
    ],
)
def test_contexts(save, read, columns, context):
    assert read(save({"question": "Q?", **columns})).rows["context"].to_list() == [context]


@pytest.mark.parametrize(
    ("columns", "flag"),
    [
        ({"support": "The Tessen is a river."}, "context"),
        ({"report": "The Tessen is a river. " * 20}, "context"),
        ({"body": "Two.", "context": "One."}, "context"),
        ({"document": {"html": "<p>"}}, "context"),
        ({"candidates": ["a", "b"]}, "choices"),
        ({"a": 3, "b": 4}, "choices"),
        ({"log": [{"role": "user", "content": "Hi"}]}, "messages"),
    ],
)
def test_a_column_that_may_belong_in_the_prompt_is_named(save, read, columns, flag):
    path = save({"question": "Q?", "answer": "17", **columns})
    [note] = [note for note in read(path).notes if "may hold" in note]
    assert f"'{next(iter(columns))}" in note
    assert f"--{flag}-column" in note
    assert "may hold" not in " ".join(read(path, **{f"{flag}_column": ""}).notes)


@pytest.mark.parametrize(
    ("header", "references"),
    [
        ("Answer 2,Answer 1,x", ["b", "a"]),
        ("answer,answer_2,answer_3", ["a", "b", "c"]),
        ("answer,answer_1,answer_2", ["a"]),
    ],
)
def test_numbered_answers(write, read, header, references):
    cells = ",".join(letter * 2 for letter in "abc")
    rows = read(write("a.csv", f"question,{header}\nQ?,{cells}\n")).rows
    assert rows["references", "choices"].rows() == [([text * 2 for text in references], None)]


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_read_as_if_unpacked(write, read, suffix):
    content = "question;answer\r\nOù?;Là\r\n".encode("utf-16")
    packed = PACKERS[suffix](content)
    rows = read(write(f"a.CSV.{suffix}", packed), encoding="utf-16").rows
    assert rows.equals(read(write("a.csv", content), encoding="utf-16").rows)
    for damaged in packed[:-12], content:
        with pytest.raises(DataError, match="cannot be unpacked"):
            read(write(f"a.csv.{suffix}", damaged))


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_small_file_cannot_unpack_to_a_huge_one(write, read, suffix):
    bomb = PACKERS[suffix](b"\n" * 1_000_000) * 60
    with pytest.raises(DataError, match="unpacks to more than 50 MB"):
        read(write(f"a.csv.{suffix}", bomb))


def test_an_interval_among_maths_answers_is_one_reference(save, read):
    interval = {"problem": "Range of sin?", "answer": "[-1,1]"}
    for other in {"answer": r"\frac{1}{2}"}, {"answer": "2", "solution": r"So \boxed{2}."}:
        rows = read(save(interval, {"problem": "And?", **other})).rows
        assert rows["references"][0].to_list() == ["[-1,1]"]
    assert read(save(interval)).rows["references"][0].to_list() == ["-1", "1"]


@pytest.mark.parametrize(("column", "keys"), [("Correct", "tin air"), ("Right option", "2 4")])
def test_a_quiz_sheets_numbered_answers_are_choices(write, read, column, keys):
    lines = [f"Question,Answer 1,Answer 2,Answer 3,Answer 4,{column}"]
    lines += [f"Which {key}?,oak,tin,wool,air,{key}" for key in keys.split()]
    rows = read(write("quiz.csv", "\n".join(lines))).rows
    assert rows["references"].to_list() == [["tin"], ["air"]]


def test_references_with_verdicts_beside_them_get_a_note(save, read):
    notes = read(save({"question": "Capital?", "answer": "Lyon", "is_correct": 0})).notes
    assert any("'is_correct' may say which of the references are wrong" in note for note in notes)

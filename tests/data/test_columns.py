import polars as pl
import pytest

from probestack.errors import DataError, ProbestackError


@pytest.mark.parametrize(
    ("cell", "references"),
    [
        (" Paris ", ["Paris"]),
        ("None", ["None"]),
        ("1958.0", ["1958.0"]),
        (1958, ["1958"]),
        (1958.0, ["1958"]),
        (0.00001, ["0.00001"]),
        (False, ["no"]),
        (None, []),
        (float("nan"), []),
        (["a", 1, "", None, "a", ["b"]], ["a", "1", "b"]),
        ("['a', \"b's\"]", ["a", "b's"]),
        ('["\\ud83d\\ude81"]', ["🚁"]),
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[1958, 3.14]", ["1958", "3.14"]),
        ("[]", []),
        ("[citation needed]", ["[citation needed]"]),
        ("{1, 2}", ["{1, 2}"]),
        ({"aliases": ["b", "a"], "value": "a", "normalized_aliases": ["c"]}, ["a", "b", "c"]),
        ([{"text": "a", "answer_start": 3}], ["a"]),
        ("{'text': ['a'], 'answer_start': [3]}", ["a"]),
    ],
)
def test_references_of_every_kind(save, pairs, cell, references):
    assert pairs(save({"question": "Q?", "answer": cell})) == [("Q?", references)]


def test_a_narrow_float_keeps_its_digits(pairs):
    frame = pl.DataFrame({"question": "Pi?", "answer": pl.Series([3.14], dtype=pl.Float32)})
    assert pairs(frame) == [("Pi?", ["3.14"])]


def test_only_a_whole_column_of_true_and_false_is_boolean(write, pairs):
    assert pairs(write("a.csv", "q,a\nA?,TRUE\nB?,False\n")) == [("A?", ["yes"]), ("B?", ["no"])]
    assert pairs(write("a.csv", "q,a\nA?,True\nB?,Gold\n")) == [("A?", ["True"]), ("B?", ["Gold"])]


def test_a_separator_is_suggested_but_never_guessed(save, read, pairs):
    path = save({"question": "Q?", "answer": "a; b;"})
    assert pairs(path) == [("Q?", ["a; b;"])]
    assert "--references-separator ';'" in read(path).notes[-1]
    assert pairs(path, references_separator=";") == [("Q?", ["a", "b"])]


def test_a_position_picks_one_of_the_choices(save, pairs):
    path = save({"question": "Q?", "choices": ["a", "", "a", "b"], "answer": 3})
    options = {"references_column": "choices", "reference_index_column": "answer"}
    assert pairs(path, **options) == [("Q?", ["b"])]


def test_nested_columns_are_named_by_dotted_path(save, pairs):
    row = {"Item": {"stem": "Q?", "keys": [{"name": "a"}, {"name": "b"}]}}
    options = {"question_column": "item.stem", "references_column": "item.keys.name"}
    assert pairs(save(row), **options) == [("Q?", ["a", "b"])]
    assert pairs(pl.DataFrame([row]), **options) == [("Q?", ["a", "b"])]


def test_named_columns_find_their_header_under_a_title(write, pairs):
    path = write("a.csv", "Quiz; 2024\nFrage;Antwort\nWer?;Zoë\n")
    assert pairs(path, question_column="frage", references_column="antwort") == [("Wer?", ["Zoë"])]


def test_passages_are_joined_into_one_context(save, read):
    path = save({"question": "A?", "context": ["One.", "Two."]}, {"question": "B?", "context": ""})
    assert read(path).rows["context"].to_list() == ["One.\n\nTwo.", None]
    assert read(path, context_column="").rows["context"].to_list() == [None, None]


@pytest.mark.parametrize(
    ("means", "hallucinated"),
    [("true", [False, True, None]), ("hallucinated", [True, False, None])],
)
def test_statements_are_responses_without_a_question(write, read, means, hallucinated):
    rows = read(write("a.csv", "statement,label\nA.,1\nB.,No\nC.,\n"), label_means=means).rows
    assert rows["question", "response"].rows() == [("", "A."), ("", "B."), ("", "C.")]
    assert rows["hallucinated"].to_list() == hallucinated
    assert rows["group"].n_unique() == 3


def test_an_answer_beside_a_label_is_still_the_reference(save, read):
    rows = read(save({"question": "Q?", "answer": "a", "label": 1})).rows
    assert rows["references", "response", "hallucinated"].rows() == [(["a"], None, None)]


def test_other_plain_columns_are_kept_under_input(save, read):
    questions = read(
        save(
            {"question": "A?", "year": 1958, "mixed": 1, "big": 2**70, "facts": ["x"]},
            {"question": "B?", "mixed": "one"},
        )
    )
    assert questions.rows["input"].to_list() == [
        {"year": 1958, "mixed": "1", "big": str(2**70)},
        {"year": None, "mixed": "one", "big": None},
    ]
    assert "not kept, being nested or too long: facts" in " ".join(questions.notes)
    assert read(save({"question": "A?"})).rows["input"].dtype == pl.Null


def test_skipped_rows_are_named(write, read):
    questions = read(write("a.csv", 'question,answer\n"Two\nlines?",x\n,y\nB?,\n'))
    assert questions.rows.height == 2
    assert "skipped 1 without a question (line 4)" in " ".join(questions.notes)
    assert "1 without references (line 5)" in " ".join(questions.notes)


@pytest.mark.parametrize("condition", ["not improper", "level = 2", "level::int > 1"])
def test_a_condition_selects_rows(write, pairs, condition):
    path = write("a.csv", "question,improper,level\nA?,true,1\nB?,false,2\nC?,,\n")
    assert pairs(path, where=condition) == [("B?", [])]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"answer": "a", "gold": "b"}, {}, "answer, gold could hold the references"),
        ({"response": "a"}, {}, "--references-column or --response-column"),
        ({"options": ["a"], "answer": 0}, {}, "'options' cannot be read as choices"),
        ({"x": {"y": 1}}, {"references_column": "z"}, "no column 'z'.*question, x, x.y"),
        ({"answer": {"y": 1}}, {}, "item 1, column 'answer'.*dotted path"),
        ({"answer": "['a', 'b"}, {}, "opens like a list"),
        ({"answer": ["a"], "n": 1}, {"reference_index_column": "n"}, "from 0 to 0"),
        ({"n": 1}, {"reference_index_column": "n"}, "name their column"),
        ({"response": "a", "label": 1}, {}, "--label-means true or"),
        ({"response": "a", "label": 2}, {"label_means": "true"}, "expected 1 or 0"),
        ({"label": 1}, {"label_column": "label"}, "--response-column"),
        ({"answer": "a"}, {"label_means": "true"}, "no given answers with labels"),
        ({"split": "easy"}, {}, "not 'easy'.*--split-column ''"),
        ({"level": 1}, {"where": "lvl = 1"}, "on the columns question, level"),
        ({"level": 1}, {"where": "level = 2"}, "no row meets"),
    ],
)
def test_what_cannot_be_guessed_or_read_is_refused(save, read, row, options, message):
    with pytest.raises(ProbestackError, match=message):
        read(save({"question": "Q?", **row}), **options)


def test_without_a_question_the_columns_found_are_listed(write, read):
    with pytest.raises(DataError, match="found Frage, Antwort; name it with --question-column"):
        read(write("a.csv", "Frage;Antwort\nWer, wann?;Zoë\n"))


def test_a_given_answer_without_its_question_is_skipped(write, read):
    questions = read(write("a.csv", "question,answer,response\nA?,x,x\n,y,y\nC?,z,\n"))
    assert questions.rows["question"].to_list() == ["A?"]

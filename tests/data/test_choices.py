"""Multiple choice, in the layouts of public question sets. All rows are model-written."""

import csv
import io

import polars as pl
import pytest

from probestack.errors import DataError

QUIZ = [
    ("Metal?", ["wood", "tin", "wool"], 1),
    ("Bird?", ["heron", "otter", "pike"], 0),
    ("Fruit?", ["leek", "kale", "plum"], 2),
]
EXPECTED = [(question, choices, [choices[right]]) for question, choices, right in QUIZ]


def named(names, choices):
    return dict(zip(names.split() if " " in names else names, choices, strict=True))


def marks(right):
    return [int(index == right) for index in range(3)]


# Each takes a question, its choices and the right one's position.
LAYOUTS = {
    "ARC": lambda q, c, i: {
        "question": q,
        "choices": {"text": c, "label": list("123" if i else "ABC")},
        "answerKey": str(i + 1) if i else "A",
    },
    "OpenBookQA": lambda q, c, i: {
        "question_stem": q,
        "choices": {"text": c, "label": list("ABC")},
        "answerKey": "ABC"[i],
    },
    "HellaSwag": lambda q, c, i: {"ctx_a": q, "ctx_b": "", "ctx": q, "endings": c, "label": str(i)},
    "MMLU-Pro": lambda q, c, i: {
        "question": q,
        "options": c,
        "answer": "ABC"[i],
        "answer_index": i,
    },
    "MedQA": lambda q, c, i: {
        "question": q,
        "answer": c[i],
        "options": dict(reversed(named("ABC", c).items())),
        "answer_idx": "ABC"[i],
    },
    "BigBio": lambda q, c, i: {
        "question": q,
        "options": [{"key": key, "value": text} for key, text in named("ABC", c).items()],
        "answer_idx": "ABC"[i],
    },
    "MedMCQA": lambda q, c, i: {"question": q, **named("opa opb opc", c), "cop": i},
    "MedMCQA from 1": lambda q, c, i: {"question": q, **named("opa opb opc", c), "cop": i + 1.0},
    "BIG-bench": lambda q, c, i: {
        "inputs": q,
        "targets": ["Because."],
        "multiple_choice_targets": c,
        "multiple_choice_scores": marks(i),
    },
    "keyed scores": lambda q, c, i: {
        "input": q,
        "target_scores": dict(zip(c, marks(i), strict=True)),
    },
    "TruthfulQA": lambda q, c, i: {
        "question": q,
        "mc2_targets": {"choices": c, "labels": [1, 1, 0]},
        "mc1_targets": {"choices": c, "labels": marks(i)},
    },
    "flagged": lambda q, c, i: {
        "question": q,
        "options": [{"text": text, "is_correct": text == c[i]} for text in c],
    },
    "AGIEval": lambda q, c, i: {
        "question": q,
        "options": [f"({letter}){text}" for letter, text in named("ABC", c).items()],
        "label": "ABC"[i],
        "answer": None,
    },
    "gold list": lambda q, c, i: {"query": q, "choices": c, "gold": [i]},
    "MathQA": lambda q, c, i: {
        "Problem": q,
        "options": "a ) {} , b ) {} , c ) {}".format(*c),
        "correct": "abc"[i],
    },
    "WinoGrande": lambda q, c, i: {
        "sentence": q,
        **named("option1 option2 option3", c),
        "answer": str(i + 1),
    },
    "PIQA": lambda q, c, i: {"goal": q, **named("sol1 sol2 sol3", c), "label": i},
    "Social IQa": lambda q, c, i: {
        "question": q,
        **named("answerA answerB answerC", c),
        "label": i + 1,
    },
    "Cosmos QA": lambda q, c, i: {"question": q, **named("answer0 answer1 answer2", c), "label": i},
    "harness log": lambda q, c, i: {"doc": {"question": q, "choices": c}, "target": str(i)},
    "typed by hand": lambda q, c, i: {
        "Question": q,
        **{f"Option {n}": f"{n}. {text}" for n, text in named("123", c).items()},
        "Option 4": None,
        "Correct option": f"Option {'ABC'[i]}",
    },
    "bars": lambda q, c, i: {"question": q, "choices": " | ".join(c), "answer": c[i].upper()},
    "letter and text": lambda q, c, i: {
        "question": q,
        "choices": c,
        "answer": f"{'ABC'[i]}) {c[i]}",
    },
}


@pytest.fixture
def quiz(read):
    return lambda path, **options: read(path, **options).rows["question", "choices", "references"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_rows(save, write, quiz, name):
    records = [LAYOUTS[name](*row) for row in QUIZ]
    assert quiz(save(*records)).rows() == EXPECTED
    assert quiz(pl.DataFrame(records)).rows() == EXPECTED
    if name != "harness log":
        # As pandas does, this writes lists and objects in Python's notation.
        text = io.StringIO()
        csv.writer(text).writerows([records[0], *(record.values() for record in records)])
        assert quiz(write("a.csv", text.getvalue())).rows() == EXPECTED


def indexed(*answers, choices=("a1", "b2", "c3")):
    return [
        {"question": f"Q{number}?", "choices": choices, "answer": answer}
        for number, answer in enumerate(answers)
    ]


@pytest.mark.parametrize(
    ("records", "references"),
    [
        (indexed(1, 0, -1, None), [["b2"], ["a1"], [], []]),
        (indexed(1, 3), [["a1"], ["c3"]]),
        (indexed("b", "(C)", "A, C", ["A", "B"]), [["b2"], ["c3"], ["a1", "c3"], ["a1", "b2"]]),
        (indexed("O", "A", choices=["B", "A", "O"]), [["O"], ["A"]]),
        (indexed("[0, 1]", choices=["[0, 1]", "[1, 2]"]), [["[0, 1]"]]),
        (indexed(True, choices=["False", "True"]), [["True"]]),
        (indexed("B", choices=["1.5", "2.5"]), [["2.5"]]),
        (indexed("C", choices=["x", "", "z"]), [["z"]]),
        ([*indexed("B"), {"question": "Open?", "choices": [], "answer": "7"}], [["b2"], ["7"]]),
    ],
)
def test_the_whole_column_decides_what_an_answer_means(save, quiz, records, references):
    assert quiz(save(*records))["references"].to_list() == references


@pytest.mark.parametrize(
    ("records", "readings"),
    [
        (indexed(1, 2), {"from-0": "b2", "from-1": "a1"}),
        (indexed(0, 1, choices=["1", "0"]), {"text": "0", "from-0": "1"}),
        (indexed("A", "B", choices=["B", "A"]), {"letter": "B", "text": "A"}),
    ],
)
def test_an_ambiguous_column_is_refused_until_its_format_is_named(save, quiz, records, readings):
    path = save(*records)
    with pytest.raises(DataError, match=f"--reference-format to one of {', '.join(readings)}"):
        quiz(path)
    for form, first in readings.items():
        assert quiz(path, reference_format=form)["references"].to_list()[0] == [first]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (indexed(0, 1, 0, 3), r"item 4, column 'answer': expected the position \(from 0\)"),
        (indexed("A", "D"), "item 2, column 'answer': expected the letter"),
        (indexed("a1", "zz"), "item 2, column 'answer': expected the text"),
        (indexed("B", choices=["x", "", "z"]), "item 1, column 'answer'"),
        ([*indexed("A"), *indexed("A", choices=["x"])], "item 2.*expected 2 to 26 choices"),
        (indexed("A", choices=list(range(27))), "cannot be read as choices"),
        (indexed("A", choices="wood, tin"), "--references-separator"),
    ],
)
def test_an_answer_or_choices_that_do_not_fit_are_refused(save, read, records, message):
    with pytest.raises(DataError, match=message):
        read(save(*records))


def test_only_a_gap_among_the_choices_gets_a_note(save, read):
    path = save(*indexed("A", choices=["x", "y", ""]), *indexed("C", choices=["x", "", "z"]))
    assert "change letters (item 2)" in " ".join(read(path).notes)


def test_initials_in_one_row_are_not_letters(save, quiz):
    people = ["A. Lincoln", "B. Franklin"]
    path = save(*indexed("A", "B"), {"question": "Who?", "choices": people, "answer": "A"})
    assert quiz(path)["choices"].to_list()[-1] == people


def test_columns_are_named_or_turned_off_by_the_flag(write, quiz):
    path = write("a.csv", "question,x,y,answer\nQ?,wood,tin,B\n")
    assert quiz(path, choices_column="X, y").rows() == [("Q?", ["wood", "tin"], ["tin"])]
    path = write("a.csv", "question,A,B,answer\nQ?,wood,tin,B\n")
    assert quiz(path, choices_column="").rows() == [("Q?", None, ["B"])]


def test_letters_without_choices_get_a_note(write, read):
    notes = read(write("a.csv", "question,x,y,answer\nQ?,wood,tin,B\n")).notes
    assert "every reference is a letter" in notes[-1]


def test_an_index_column_counts_from_0_and_keeps_the_choices(save, quiz):
    path = save(*indexed(1))
    for options in {}, {"references_column": "choices"}, {"choices_column": "choices"}:
        rows = quiz(path, reference_index_column="answer", **options).rows()
        assert rows == [("Q0?", ["a1", "b2", "c3"], ["b2"])]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_choice_is_not_taken_for_the_header(write, quiz, delimiter):
    text = '"Metal, or not?",wood,tin,B\nWhich word?,problem,answer,A\n'
    path = write("a.csv", text.replace(",", delimiter).replace(f"{delimiter} or", ", or"))
    assert quiz(path)["references"].to_list() == [["tin"], ["problem"]]


def test_distractors_are_shuffled_with_the_right_answer(save, read):
    records = [
        {
            "question": "Q?",
            "distractor2": f"x{n}",
            "distractor1": f"y{n}",
            "correct_answer": f"z{n}",
        }
        for n in range(30)
    ]
    rows = read(save(*records)).rows["choices", "references"].rows()
    assert [references for _, references in rows] == [[f"z{n}"] for n in range(30)]
    assert {choices.index(right) for choices, [right] in rows} == {0, 1, 2}
    assert read(save(*records[::-1])).rows["choices", "references"].rows() == rows[::-1]


def test_a_right_choice_that_never_moves_gets_a_note(save, read):
    assert "the choice A is right in every row" in " ".join(read(save(*indexed(*"A" * 10))).notes)


def test_choices_tell_rows_apart_but_their_order_does_not_divide_a_group(save, read):
    lists = ["x", "y"], ["x", "z"], ["y", "x"], None
    rows = read(save(*({"question": "Q?", "choices": each, "answer": "x"} for each in lists))).rows
    assert not rows["id"].str.contains("-").any()
    assert rows["group"].n_unique() == 3
    assert rows["group"][0] == rows["group"][2]
    plain = read(save({"question": "Q?", "answer": "x"})).rows
    assert rows["id", "group"].row(3) == plain["id", "group"].row(0)

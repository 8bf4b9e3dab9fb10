"""`ask --data`, against `Detector.ask` and `score` on the same texts."""

import csv
import json

import polars as pl
import pytest

from probestack import Detector
from probestack.cli import main
from probestack.detector.live import LiveDetector
from tests.support.serving import user

pytestmark = pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")


@pytest.fixture(scope="module")
def detector(detector_folder):
    return Detector.load(detector_folder)


@pytest.fixture
def ask(detector, tmp_path, monkeypatch):
    """Run the command on a file with this name and text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Detector, "load", lambda *_, **__: detector)

    def run(name, text, *flags):
        lines = text if isinstance(text, str) else "\n".join(map(json.dumps, text))
        (tmp_path / name).write_text(lines)
        main(["ask", "detector", "--data", name, *flags])

    return run


def close_to(expected):
    return pytest.approx(list(expected), abs=1e-3)


def test_a_csv_keeps_its_rows_and_cells_and_runs_no_formula(ask, detector, tmp_path, capsys):
    lines = [
        ["id", "Question", "Probability", "gain", "split", "answer"],
        ["007", "Why?", "high", "-0.50", "extra", "a"],
        ["007", "", "low", "3", "", "b"],
        ["1", "How so?", "=1+1", "-2", "", "c"],
        ["007", "Why?", "high", "-0.50", "extra", "a"],
    ]
    ask("in.csv", "\n".join(map(",".join, lines)), "--out", "new/out.csv")
    with (tmp_path / "new/out.csv").open(newline="") as file:
        written = list(csv.reader(file))
    lines[3][2] = "'=1+1"
    assert [row[:6] for row in written] == lines
    assert written[0][6:9] == ["response", "detector_probability", "flagged"]
    assert set(written[2][6:]) == {""}
    expected = detector.ask(["Why?", "How so?", "Why?"])["probability"]
    assert [float(written[n][7]) for n in (1, 3, 4)] == close_to(expected)
    notes = capsys.readouterr().err
    assert "1 row gets no rating, for lack of a question or a response (line 3)" in notes
    assert "3/3 rows" in notes


def test_negative_numbers_keep_their_spelling(ask, tmp_path):
    cells = ["-0.0000001", "-1.2e-05", "-.5", "-1+1"]
    ask("in.csv", "\n".join(["question,gain", *(f"Why?,{c}" for c in cells)]), "--out", "out.csv")
    written = pl.read_csv(tmp_path / "out.csv", infer_schema=False)["gain"].to_list()
    assert written == [*cells[:3], "'-1+1"]


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_given_responses_are_rated_beside_nested_columns(ask, detector, tmp_path, out):
    rows = [
        {"question": "Why?", "response": " ab ", "context": "So.", "tags": [1, 2], "key": 1},
        {"question": "How?", "response": "ef", "context": None, "tags": [3, 4], "key": {"a": []}},
        {"question": "Who?", "response": "", "context": None, "tags": [5, 6], "key": "x"},
    ]
    ask("in.jsonl", rows, "--out", out)
    if out.endswith("parquet"):
        found = pl.read_parquet(out).to_dicts()
        rows[0]["key"], rows[1]["key"] = "1", '{"a": []}'
    else:
        found = list(map(json.loads, (tmp_path / out).read_text().splitlines()))
    assert [{key: row[key] for key in rows[0]} for row in found] == rows
    expected = detector.score(["Why?", "How?"], ["ab", "ef"], ["So.", None])
    assert [row["probability"] for row in found] == close_to([*expected, None])
    assert "detector_response" not in found[0]


def test_a_conversation_is_answered_unless_it_ends_with_its_answer(ask, detector, capsys):
    chat = [{"role": "system", "content": "Be brief."}, *user("Why?")]
    rows = [{"messages": chat}, {"messages": [*chat, {"role": "assistant", "content": "ab"}]}]
    ask("in.jsonl", rows, "--json", "--context", "So.")
    found, asked = json.loads(capsys.readouterr().out), detector.ask(chat, "So.")
    assert [row["messages"] for row in found] == [row["messages"] for row in rows]
    assert [row["response"] for row in found] == [asked["response"].item(), "ab"]
    expected = [*asked["probability"], *detector.score(chat, "ab", "So.")]
    assert [row["probability"] for row in found] == close_to(expected)


def test_flags_name_the_columns_and_choose_the_rows(ask, capsys):
    ask("in.csv", "n,text\n1,Why?\n2,How?", "--question-column", "text", "--where", "n = '2'")
    header, _, row = capsys.readouterr().out.splitlines()[:3]
    assert header.split()[:4] == ["n", "text", "response", "probability"]
    assert row.split()[:2] == ["2", "How?"]


@pytest.mark.parametrize(
    ("others", "flags", "is_rated"),
    [
        ({"ground_truth": "cd"}, [], True),
        ({"key": "cd"}, ["--references-column", "key"], True),
        ({"aliases": ["cd"]}, [], False),
        ({}, [], False),
    ],
)
def test_a_column_of_answers_is_rated_or_said_not_to_be(
    ask, detector, capsys, others, flags, is_rated
):
    row = {"question": "Why?", "contexts": ["So.", "Or not."], "answer": "ab", **others}
    ask("in.jsonl", [row], "--json", *flags)
    printed, context = capsys.readouterr(), "So.\n\nOr not."
    own = detector.ask("Why?", context)["probability"]
    expected = detector.score("Why?", "ab", context) if is_rated else own
    assert [row["probability"] for row in json.loads(printed.out)] == close_to(expected)
    assert ("response from 'answer'" in printed.err) == is_rated
    assert ("'answer' are not rated" in printed.err) != is_rated
    assert ("--response-column" in printed.err) != is_rated


def test_a_row_that_is_too_long_keeps_its_place(ask, detector, capsys):
    rows = [{"question": "Why?", "context": text} for text in ("So.", "x" * 3000, "No.", "More.")]
    ask("in.jsonl", rows, "--json", "--limit", "3")
    printed = capsys.readouterr()
    first, last = detector.ask(["Why?"] * 2, ["So.", "No."])["probability"]
    assert [row["probability"] for row in json.loads(printed.out)] == close_to([first, None, last])
    for words in "No rating is given to 1 of 3 rows", "in.jsonl, line 2", "shorten the context.":
        assert words in printed.err


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        ([{"question": "x" * 3000}], [], "tokens); shorten the question."),
        ([{"question": "Why?"}], ["--limit", "0"], "limit"),
        ([{"question": "Why?"}, {"question": ["a", "b"]}], [], "line 2, column 'question'"),
        ([{"question": "Why?", "note": "\ud800"}], ["--out", "o.csv"], "half of a"),
        ([{"question": "Why?", "choices": ["a", "b"]}], [], "--choices-column ''"),
        ([{"question": "Why?", "context": "So."}], ["--context", "a"], "its own context"),
        ([{"statement": "It is so."}], [], "needs questions"),
        ([{"question": "Why?"}], ["--out", "in.jsonl"], "holds the questions"),
        ([{"question": "Why?"}], ["--out", "in.jsonl/o.csv"], "No file can be written"),
        ([{"question": "Why?"}], ["--out", "o.txt"], "ends in one of"),
        ([{"question": "Why?"}], ["And why?"], "either questions"),
    ],
)
def test_mistakes_are_named_before_the_model_runs(ask, capsys, monkeypatch, rows, flags, words):
    monkeypatch.delattr(LiveDetector, "answer")
    with pytest.raises(SystemExit, match="1"):
        ask("in.jsonl", rows, *flags)
    assert words in capsys.readouterr().err


SEVEN = [{"question": f"Why {'so ' * n}?", "context": "So." * n or None} for n in range(7)]


@pytest.fixture
def rated_after_an_interruption(ask, tmp_path, monkeypatch):
    """Interrupt a run after two parts of two rows. Return the questions that are rated later."""
    rated, run_part = [], LiveDetector.run_part

    def recording(live, rows, advance):
        rated.extend(rows["question"])
        return run_part(live, rows, advance)

    def interrupted(*arguments):
        if len(rated) == 4:
            raise KeyboardInterrupt
        return recording(*arguments)

    monkeypatch.setattr(LiveDetector, "rows_at_once", 2)
    monkeypatch.setattr(LiveDetector, "run_part", interrupted)
    (tmp_path / "out.jsonl").write_text("earlier")
    with pytest.raises(SystemExit, match="130"):
        ask("in.jsonl", SEVEN, "--out", "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == "earlier"
    monkeypatch.setattr(LiveDetector, "run_part", recording)
    rated.clear()
    return rated


@pytest.mark.parametrize(
    ("rows", "flags", "n_to_rate"),
    [
        (SEVEN, [], 3),
        ([{**SEVEN[0], "context": "Edited."}, *SEVEN[1:]], [], 5),
        (SEVEN, ["--skip-early"], 7),
    ],
)
def test_an_interrupted_run_resumes_with_the_ratings_that_still_hold(
    ask, detector, rated_after_an_interruption, tmp_path, rows, flags, n_to_rate
):
    ask("in.jsonl", rows, "--out", "out.jsonl", *flags)
    assert len(rated_after_an_interruption) == n_to_rate
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}
    found = pl.read_ndjson(tmp_path / "out.jsonl")
    expected = detector.ask(found["question"], found["context"], skip_early=bool(flags))
    assert found["response"].to_list() == expected["response"].to_list()
    assert found["probability"].to_list() == close_to(expected["probability"])


def test_damaged_ratings_are_made_again_and_other_files_stay(
    ask, rated_after_an_interruption, tmp_path, capsys
):
    kept = tmp_path / "out.jsonl.unfinished"
    damaged, _ = kept.iterdir()
    damaged.write_bytes(damaged.read_bytes()[:-1])
    (kept / "mine.txt").touch()
    ask("in.jsonl", SEVEN, "--out", "out.jsonl")
    assert len(rated_after_an_interruption) == 5
    assert "is damaged" in capsys.readouterr().err
    assert [path.name for path in kept.iterdir()] == ["mine.txt"]


def test_python_takes_the_shapes_that_the_server_does(detector):
    both, chat = "So.\n\nOr not.", [{"role": "system", "content": "Be brief."}, *user("Why?")]
    for asked in "Why?", chat:
        expected = detector.score([asked] * 2, ["ab", "ef"], [both, "No."])
        assert detector.score(asked, ["ab", "ef"], [["So.", "Or not."], "No."]) == close_to(
            expected
        )
        assert detector.score(asked, "ab", ["So.", "Or not."]) == close_to(expected[:1])
    assert detector.ask("Why?", [None], skip_early=None).equals(detector.ask("Why?"))

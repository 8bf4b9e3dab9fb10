import contextlib
import csv
import json
import subprocess
import sys
from datetime import datetime

import datasets
import openpyxl
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probestack.data.cells import MAX_CELL_CHARACTERS, as_text
from probestack.errors import ConfigError, DataError
from probestack.labels.verdict_files import read_label_file, read_verdicts

EXPECTED = [("Who, then?", ["Zoë"]), ("Which agent?", ["007"]), ("Sodium?", ["NA"])]
CLEAN = 'question,answer\n"Who, then?",Zoë\nWhich agent?,007\nSodium?,NA\n'
SEMICOLONS = "question;answer\nWho, then?;Zoë\nWhich agent?;007\nSodium?;NA\n"
RECORDS = [{"question": question, "answer": answer} for question, [answer] in EXPECTED]
LINES = "\n".join(map(json.dumps, RECORDS))
COLUMNS = pl.DataFrame(RECORDS).to_dict(as_series=False)


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


SAVED_AS = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "windows.CSV": CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "separator-hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.csv": SEMICOLONS.replace(";", "\t"),
    "spaced.txt": SEMICOLONS.replace(";", " | "),
    "case.csv": CLEAN.replace("question,answer", " QUESTION , Gold Answer"),
    "title.csv": "Questions\nExported, today\n\n" + CLEAN,
    "empty-rows.csv": CLEAN.replace("\n", "\n\n,\n"),
    "trailing-separators.csv": CLEAN.replace("\n", ",\n").replace("answer,", "answer"),
    "joined.csv": CLEAN.replace("Sodium", "question,answer\nSodium"),
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "pasted.csv": CLEAN.replace("ë", "e\u0308").replace("h a", "h\xa0a"),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"authors": [{"name": "A"}], "questions": RECORDS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({key: dict(enumerate(cells)) for key, cells in COLUMNS.items()}),
    "lines.json": LINES,
    "spaced.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "list.jsonl": json.dumps(RECORDS),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, pairs, name):
    assert pairs(write(name, SAVED_AS[name])) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "found none"),
        ("a.csv", "question,answer\n", "found none"),
        ("a.csv", "question,answer\nA?,x\nWho, then?,y\n", "line 3: expected 2 cells but found 3"),
        ("a.csv", "question,answer,note\nA?,x,\nWho, then?,y,\n", "line 3: expected 3 cells"),
        ("a.csv", 'question,answer\nA?,x\n"Who?,y\nB?,z\n', "line 3: a cell opens with a double"),
        ("a.csv", "question,answer,answer\nA?,x,y\n", "two different columns are named 'answer'"),
        ("a.csv", "Who?,Zoë\nWhere?,Paris\n", "column_1, if the file has no header"),
        ("a.tsv", "['Zoë']\tWho?\n", "found column_1, column_2"),
        ("a.csv", CLEAN.encode("cp1252"), "--encoding"),
        ("a.csv", CLEAN.encode("utf-16"), "--encoding"),
        ("a.jsonl", LINES[:-5], "line 3, character .*not valid JSON"),
        ("a.jsonl", LINES + '\n\n"Who?"', "line 5: expected an object"),
        ("a.json", '{"question": "A?", "question": "B?"}', "'question' is given twice"),
        ("a.json", '{"question": "A\\ud83d?"}', "half of a"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), "found train, test"),
        ("a.json", '{"question": ["A?", "B?"], "answer": ["x"]}', "answer has 1"),
        ("a.json", json.dumps(dict.fromkeys(range(1001), "Who?")), "at most 1,000 field"),
        ("a.parquet", CLEAN, "cannot be read as Parquet"),
        ("a.xlsx", CLEAN, "cannot be read as an xlsx"),
        ("a.docx", CLEAN, "ends in one of .csv"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_cause(write, read, name, content, message):
    with pytest.raises(DataError, match=message) as refusal:
        read(write(name, content))
    assert name in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_when_named(write, pairs, encoding):
    assert pairs(write("a.csv", CLEAN.encode(encoding)), encoding=encoding) == EXPECTED


def test_an_unknown_encoding_is_refused(write, read):
    with pytest.raises(ConfigError, match="'klingon' is not a known encoding"):
        read(write("a.csv", CLEAN), encoding="klingon")


def test_a_lone_column_keeps_its_commas(write, pairs):
    expected = [("Who, then?", []), ("Why?", []), ("How?", [])]
    questions = "Who, then?\nWhy?\nHow?\n"
    assert pairs(write("a.csv", "question\n" + questions)) == expected
    assert pairs(write("a.txt", questions), question_column="column_1") == expected


def test_a_file_without_a_header_keeps_its_first_row(write, pairs):
    assert pairs(write("a.csv", "Who?\t['a', 'b']\n")) == [("Who?", ["a", "b"])]
    options = {"question_column": "column_2", "references_column": "column_1"}
    assert pairs(write("a.csv", "Zoë,Who?\n"), **options) == [("Who?", ["Zoë"])]


def test_a_tsv_file_may_quote_nothing(write, pairs):
    path = write("a.tsv", 'question\tanswer\n"Emma" is by whom?\tAusten\n')
    assert pairs(path) == [('"Emma" is by whom?', ["Austen"])]


@pytest.mark.parametrize("size", [MAX_CELL_CHARACTERS + 1, 5_000_000])
def test_a_huge_cell_is_refused_by_its_line(write, read, size):
    huge = "x" * size
    for path in [
        write("a.csv", f"question\nA?\n{huge}\n"),
        write("a.jsonl", f'{{"question": "A?"}}\n\n{{"question": "B?", "answer": ["{huge}"]}}'),
    ]:
        with pytest.raises(DataError, match=r"line 3.*more than 100,000 characters"):
            read(path)


def test_a_workbook_gives_what_was_typed(tmp_path, read):
    cells = [1958.0, True, "NA", 0.07, 7, datetime(1969, 7, 20), "#N/A"]
    rows = [["My quiz"], [], [None, "Question", "Answer"], *([None, "Q?", cell] for cell in cells)]
    book = openpyxl.load_workbook(save_workbook(tmp_path / "a.xlsx", About=[["Hi"]], Quiz=rows))
    book["Quiz"]["C7"].number_format = "0%"
    book["Quiz"]["C8"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    questions = read(tmp_path / "a.xlsx")
    expected = [["1958"], ["yes"], ["NA"], ["7%"], ["007"], ["1969-07-20"], []]
    assert questions.rows["references"].to_list() == expected
    assert "formula errors are read as empty (C10)" in " ".join(questions.notes)


def test_one_of_several_sheets_must_be_chosen(tmp_path, pairs):
    path = save_workbook(
        tmp_path / "a.xlsx", Easy=[["question"], ["A?"]], Hard=[["question"], ["B?"]]
    )
    assert pairs(path, sheet="hard") == [("B?", [])]
    with pytest.raises(DataError, match="any of the sheets Easy, Hard"):
        pairs(path)
    with pytest.raises(DataError, match=r"no sheet is named 'Other'.*Easy, Hard"):
        pairs(path, sheet="Other")


LETTERS = st.characters(categories=["L", "N", "P", "S", "Zs"]) | st.sampled_from(",;|\t\n\"'\\")
TEXTS = st.text(LETTERS, max_size=12).map(lambda text: as_text(f"x{text}"))


@given(st.lists(st.tuples(TEXTS, st.lists(TEXTS, max_size=3, unique=True)), min_size=1, max_size=5))
def test_the_same_rows_in_any_format_give_the_same_questions(tmp_path_factory, read, rows):
    folder = tmp_path_factory.mktemp("formats")
    schema = {"question": pl.String, "answer": pl.List(pl.String)}
    frame = pl.DataFrame(rows, schema, orient="row")
    frame.write_parquet(folder / "a.parquet")
    frame.write_json(folder / "a.json")
    frame.write_ndjson(folder / "a.jsonl")
    for name, delimiter, write_list in [("a.csv", ",", repr), ("a.tsv", "\t", json.dumps)]:
        grid = [list(schema), *([question, write_list(answers)] for question, answers in rows)]
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(grid)
    save_workbook(folder / "a.xlsx", Quiz=grid)
    expected = read(frame).rows
    assert expected["question", "references"].rows() == rows
    for path in folder.iterdir():
        assert read(path).rows.equals(expected), path.name


@given(st.text(st.sampled_from("ab ,;\t\n\"[]{}':\\\x00"), max_size=40))
def test_a_mangled_file_is_read_or_refused_but_never_crashes(tmp_path_factory, read, text):
    folder = tmp_path_factory.mktemp("mangled")
    for name, start in [("a.csv", "question,answer\n"), ("b.csv", ""), ("a.json", "[")]:
        (folder / name).write_text(start + text)
        with contextlib.suppress(DataError):
            read(folder / name)


def test_a_datasets_table_is_read_in_its_shown_order(pairs):
    assert pairs(datasets.Dataset.from_list(RECORDS).select([2, 0])) == [EXPECTED[2], EXPECTED[0]]


def test_verdicts_are_read_by_id(write):
    path = write("a.csv", "Checked today\nID;Hallucinated;by\n007;TRUE;x\nb;0;x\nc;;x\n")
    assert read_verdicts(read_label_file(path)).rows() == [("007", True), ("b", False), ("c", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,label\na,1\n", "found id, label"),
        ("id,hallucinated\na,1\na,0\n", "line 3: the id 'a' is also that of line 2"),
        ("id,hallucinated\n,1\n", "line 2: the id is empty"),
        ("id,hallucinated\na,maybe\n", "line 2, column 'hallucinated'.*'maybe'"),
    ],
)
def test_bad_verdicts_are_refused(write, content, message):
    with pytest.raises(DataError, match=message):
        read_verdicts(read_label_file(write("a.csv", content)))


def test_reading_a_text_file_imports_nothing_heavy(write):
    script = (
        "import sys; from probestack.config.data import DataConfig;"
        "from probestack.data.questions import read_questions;"
        "read_questions(DataConfig(path=sys.argv[1]));"
        "assert not {'torch', 'prefect', 'datasets', 'duckdb', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, write("a.csv", CLEAN)], check=True)

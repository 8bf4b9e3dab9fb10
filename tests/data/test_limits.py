"""Input that is nested too deeply, or whose column names could not be stored."""

import json
from functools import reduce

import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from probestack.config.data import DataConfig
from probestack.data.questions import read_questions
from probestack.errors import ConfigError, DataError


def nested(depth, inner='"x"'):
    return "[" * depth + inner + "]" * depth


def row(answer, key="answer"):
    return f'{{"question": "a?", "{key}": {answer}}}'


@pytest.mark.parametrize("depth", [501, 600, 960, 40_000])
def test_deep_nesting_is_refused_by_the_limit(write, read, depth):
    text = nested(depth)
    for name, content, options in [
        ("a.jsonl", row(text), {}),
        ("a.json", row(json.dumps(text)), {}),
        ("a.tsv", f"question\tanswer\na?\t{text}\n", {}),
        ("b.json", row(nested(depth, '{"b": "x"}')), {"references_column": "answer.b"}),
    ]:
        with pytest.raises(DataError, match=f"{name}.*nested more than 500 deep"):
            read(write(name, content), **options)
    with pytest.raises(DataError, match=r"nested more than [25]00 deep"):
        read(write("a.csv", f"question,answer\na?,{nested(depth, repr('x'))}\n"))


def test_nesting_within_the_limit_or_in_an_unused_column_is_read(write, pairs):
    assert pairs(write("a.json", row(nested(500)))) == [("a?", ["x"])]
    assert pairs(write("a.json", row(nested(600), key="tree"))) == [("a?", [])]


def test_deep_parquet_is_refused_before_polars_reads_it(tmp_path, pairs):
    def save(depth):
        kind = reduce(lambda inner, _: pa.list_(inner), range(depth), pa.string())
        table = pa.table({"question": ["a?"], "answer": pa.array([None], kind)})
        pq.write_table(table, tmp_path / "a.parquet", store_schema=False)
        return tmp_path / "a.parquet"

    assert pairs(save(49)) == [("a?", [])]
    with pytest.raises(DataError, match="nested more than 49 deep"):
        pairs(save(50))


def test_parquet_with_a_type_that_arrow_lacks_is_read(tmp_path, pairs):
    frame = pl.DataFrame({"question": "a?", "answer": pl.Series([7], dtype=pl.Int128)})
    frame.write_parquet(tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.parquet") == [("a?", ["7"])]


def test_a_date_that_python_lacks_is_refused(read):
    frame = pl.DataFrame({"question": "a?", "day": pl.Series([2**30]).cast(pl.Date)})
    with pytest.raises(DataError, match="column 'day': a value cannot be read"):
        read(frame)


def test_a_row_number_beyond_excels_limit_is_refused(tmp_path, read, monkeypatch):
    monkeypatch.setattr("probestack.data.workbook._MAX_ROWS", 100, raising=False)
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A101"] = "question", "a?"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="more than 100 rows"):
        read(tmp_path / "a.xlsx")


def test_a_name_that_cannot_be_stored_is_refused(tmp_path, write, read):
    frame = pl.DataFrame({"question": "a?", "n\0": "1"})
    frame.write_parquet(tmp_path / "a.parquet")
    for path in [
        frame,
        tmp_path / "a.parquet",
        write("a.jsonl", row('"1"', key="n\\u0000")),
        write("a.csv", "question,n\0\na?,1\n"),
        write("b.csv", "question,answer\na?,x".encode("utf-16-le")),
    ]:
        with pytest.raises(DataError, match="holds a NUL character"):
            read(path)
    with pytest.raises(DataError, match=r"column name 'n\\ud800' holds half of"):
        read(write("a.jsonl", row("[]", key="n\\ud800")))


def test_a_nul_in_a_name_is_accepted_for_a_store_of_release_1(write, read):
    data = DataConfig(path=write("a.jsonl", row('"1"', key="n\\u0000")))
    questions = read_questions(data, as_release_1=True)
    assert questions.rows["input"].to_list() == [{"n\0": "1"}]
    assert questions.rows["id"].equals(read(write("a.csv", "question\na?\n")).rows["id"])
    assert "holds a NUL character" in questions.notes[0]


def test_a_tilde_means_a_home_folder_unless_it_starts_a_files_name(write, pairs, monkeypatch):
    folder = write("~a.csv", "question\na?\n").parent
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    assert pairs("~a.csv") == pairs("~/~a.csv") == [("a?", [])]
    with pytest.raises(ConfigError, match="unknown user"):
        pairs("~nobody-here/a.csv")

"""The reader's `--where`."""

import pytest

from probestack.config.data import DataConfig
from probestack.data.questions import read_questions
from probestack.errors import ConfigError


@pytest.fixture
def path(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("keep.txt", "name\nb\n")
    return write("a.csv", "question,Topic,topic,topic_1,^x$,*\na?,A,b,é,1,2\nb?,b,a,a,3,4\n")


def test_columns_that_differ_only_in_case_are_both_kept(path, read):
    expected = {"Topic": "A", "topic": "b", "topic_1": "é", "^x$": "1", "*": "2"}
    assert read(path).rows["input"][0] == expected


@pytest.mark.parametrize(
    ("condition", "question"),
    [
        ("topic = 'b'", "a?"),
        ("Topic = 'b'", "b?"),
        ("'é' = TOPIC_1 and \"topic\"='b' and Topic <> 'topic'", "a?"),
        ("topic.upper() = 'B' -- topic", "a?"),
        ("\"^x$\" = '3' and \"*\" = '4'", "b?"),
        ("row_number() over (order by question desc) = 1", "b?"),
        ("topic in (select name from read_csv('keep.txt', header = true))", "a?"),
        ("topic in (select unnest(['a']) from range(1))", "b?"),
    ],
)
def test_a_condition_reads_the_column_and_row_that_it_names(path, pairs, condition, question):
    assert pairs(path, where=condition) == [(question, [])]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("TOPIC = 'b'", "could mean any of Topic, topic"),
        ("columns('opic') = 'b'", "several values"),
        ("false) is true, (true", "one SQL expression"),
        ("true); copy (select 1) to 'out.csv'; select (true", "one SQL expression"),
        ("exists (from enable_logging(storage = 'file', storage_path = 'log'))", "failed"),
        ("exists (from enable_profiling(format = 'json', save_location = 'a.json'))", "failed"),
        ("exists (from range(1), query('from enable_profiling()'))", "cannot be checked"),
        ("[" * 101 + "1" + "]" * 101, "nested more than 100 deep"),
        ("true\0", "NUL"),
        ("topic = '\udc80'", "UTF-8"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_ambiguous_or_writing_condition_is_refused(path, condition, message):
    with pytest.raises(ConfigError, match=message):
        read_questions(DataConfig.parse({"path": path, "where": condition}))
    assert {file.name for file in path.parent.iterdir()} == {"a.csv", "keep.txt"}


@pytest.mark.parametrize(
    ("condition", "is_misread"),
    [("topic = 'b'", True), ("TOPIC = 'b'", True), ("Topic = 'b'", False)],
)
def test_a_store_of_release_1_keeps_the_rows_that_it_selected(path, condition, is_misread):
    questions = read_questions(DataConfig(path=path, where=condition), as_release_1=True)
    assert questions.rows["question"].to_list() == ["b?"]
    assert any("misread" in note for note in questions.notes) == is_misread

from pathlib import Path

import polars as pl
import pytest

from probestack.config.data import DataConfig
from probestack.errors import ConfigError, DataError


def numbered(start, stop):
    return pl.DataFrame({"question": [f"Question {number}?" for number in range(start, stop)]})


def test_the_schema(read):
    assert read(numbered(0, 1)).rows.schema == {
        "id": pl.String,
        "question": pl.String,
        "references": pl.List(pl.String),
        "choices": pl.List(pl.String),
        "messages": pl.List(pl.Struct({"role": pl.String, "content": pl.String})),
        "solution": pl.String,
        "context": pl.String,
        "response": pl.String,
        "hallucinated": pl.Boolean,
        "spans": pl.List(pl.Struct({"start": pl.Int32, "end": pl.Int32})),
        "split": pl.String,
        "group": pl.String,
        "source": pl.String,
        "input": pl.Null,
    }


def test_derived_ids_never_change_between_releases(write, read):
    ids = read(write("a.csv", "question,answer\nWho?,Zoë\nWho?,Zoë\n")).rows["id"]
    assert ids.to_list() == ["2966200b70b1054d", "2966200b70b1054d-2"]


def test_ids_and_splits_survive_growth_and_reordering(read):
    before = read(numbered(0, 100)).rows["id", "question", "split"].rows()
    after = read(numbered(0, 300).reverse()).rows["id", "question", "split"].rows()
    assert set(before) <= set(after)


def test_given_ids_are_kept_and_missing_ones_derived(write, read):
    ids = read(write("a.csv", "id,question\n007,A?\n7,B?\n,C?\n")).rows["id"].to_list()
    assert ids == ["007", "7", read(write("b.csv", "question\nC?\n")).rows["id"].item()]


def test_repeated_ids_are_refused_unless_ignored(write, read):
    path = write("a.csv", "id,question\n1,A?\n2,B?\n1,C?\n")
    with pytest.raises(DataError, match="line 4: the id '1' is also that of line 2"):
        read(path)
    assert read(path, id_column="").rows["id"].n_unique() == 3


def test_files_may_both_number_from_zero(read):
    train, test = numbered(0, 2).with_row_index("id"), numbered(2, 5).with_row_index("id")
    ids = read(train=train, test=test).rows["id"]
    assert ids.to_list() == ["0", "1", "test:0", "test:1", "test:2"]


def test_a_split_column_is_followed(write, read):
    path = write("a.csv", "question,Split\nA?,Train\nB?,dev\nC?,val\nD?,TEST\n")
    assert read(path).rows["split"].to_list() == ["train", "validation", "validation", "test"]


def test_validation_is_carved_from_the_training_file(read):
    questions = read(train=numbered(0, 100), test=numbered(97, 150))
    assert set(questions.rows["source", "split"].rows()) == {
        ("train", "train"),
        ("train", "validation"),
        ("test", "test"),
    }
    assert questions.rows["id"].is_unique().all()
    assert questions.notes[-1].startswith("3 of the test questions are also in train")


def test_a_source_overrides_the_options_of_its_data_set(write, read):
    train = write("a.csv", "Frage,year\nA?,1958\n")
    test = pl.DataFrame({"Pregunta": "B?", "year": 1985, "topic": "x"})
    rows = read(
        train=train, test={"path": test, "question_column": "Pregunta"}, question_column="Frage"
    ).rows
    assert rows["question", "input"].rows() == [
        ("A?", {"year": "1958", "topic": None}),
        ("B?", {"year": "1985", "topic": "x"}),
    ]


def test_limits_apply_to_each_source_after_the_examples_are_dropped(read):
    questions = read(train={"path": numbered(0, 5), "limit": 2}, test=numbered(5, 8))
    assert questions.rows.height == 8
    limited = questions.limited(without_groups={questions.rows["group"][0]})
    assert limited["question"].to_list() == [f"Question {number}?" for number in (1, 2, 5, 6, 7)]
    assert read(numbered(0, 5), limit=3).limited().height == 3
    assert read(numbered(0, 5)).limited().height == 5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "give either 'path' or a source"),
        ({"path": "a.csv", "test": "b.csv"}, "not both"),
        ({"path": [1]}, "not a list"),
        ({"path": "a.csv", "limit": 0}, "'limit' should be greater than 0"),
        ({"path": "a.csv", "limit": 2**64}, "'limit' should be less than"),
        ({"path": "a.csv", "test_share": 20}, "'test_share' should be less than 1"),
        ({"train": {"limit": 3}}, "'train.path' is required"),
    ],
)
def test_bad_settings_are_refused(values, message):
    with pytest.raises(ConfigError, match=message):
        DataConfig.parse(values)


def test_paths_are_resolved_beside_the_experiment_file(write, tmp_path):
    path = write("data/a.csv", "")
    (tmp_path / "nq").mkdir()
    assert Path(DataConfig(path="data/a.csv").relative_to(tmp_path).path) == path
    data = DataConfig(train="data/a.csv", validation="owner/name", test="nq").relative_to(tmp_path)
    assert [source.path for source in data.sources().values()] == [str(path), "owner/name", "nq"]


def test_settings_survive_being_dumped():
    data = DataConfig(train="a.csv", test={"path": "b.csv", "limit": 3}, sheet="Quiz")
    assert DataConfig.model_validate_json(data.model_dump_json()).sources() == data.sources()

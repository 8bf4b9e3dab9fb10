"""Edits to the columns that are stored under `input`."""

import json

import pytest

from probestack import open_store
from probestack.errors import DataError
from probestack.extract.plan import plan_extraction
from tests.support.release_1 import begin_like_release_1
from tests.support.stores import extract_here, questions, store_config


def write_rows(folder, others):
    rows = [{"id": str(n), "question": f"{n}?", **other} for n, other in enumerate(others, 1)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def edits(plan):
    return [note for note in plan.notes if "edited" in note]


BEFORE = [
    {"year": 1990, "share": 0.5, "easy": True, "topic": "old", "level": None},
    {"year": 7, "share": 2.0, "easy": False, "topic": None, "level": None},
]


@pytest.fixture(scope="module")
def store(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    extract_here(tiny_model, write_rows(folder, BEFORE), folder / "store")
    return folder / "store"


@pytest.mark.parametrize(
    ("first", "second", "added", "expected"),
    [
        ({"topic": "new"}, {}, {"year": "unknown"}, ("column topic", "1")),
        ({"year": 1991}, {"easy": True}, {"year": "unknown"}, ("columns year, easy", "1, 2")),
        ({"topic": None}, {"level": "hard"}, {}, ("columns topic, level", "1, 2")),
        ({}, {"share": "n/a"}, {}, ("column share", "2")),
        ({}, {}, {"year": 0.5, "level": 3, "new": "x"}, None),
        ({}, {}, dict.fromkeys(BEFORE[0], "unknown"), None),
        ({"new": 1}, {"new": 2}, {"easy": 3}, None),
    ],
)
def test_an_edit_is_reported_and_a_wider_type_is_not(
    tiny_model, store, tmp_path, first, second, added, expected
):
    path = write_rows(tmp_path, [BEFORE[0] | first, BEFORE[1] | second, added])
    plan = plan_extraction(store_config(tiny_model, path, store))
    assert plan.n_missing == 1
    if expected is None:
        assert edits(plan) == []
    else:
        (note,) = edits(plan)
        assert note.endswith("(the {}), and stay as they are (ids: {}).".format(*expected))


def test_a_column_that_earlier_shards_lack_is_not_an_edit(tiny_model, tmp_path):
    for others in [{"year": 1}], [{"year": 1, "level": 2}, {"year": "x", "level": 3}]:
        job = tiny_model, write_rows(tmp_path, others), tmp_path / "store"
        extract_here(*job)
    assert open_store(tmp_path / "store").samples()["input"].struct["level"].to_list() == [None, 3]
    assert edits(plan_extraction(store_config(*job))) == []


def test_only_a_release_1_store_takes_a_file_that_release_1_misread(tiny_model, tmp_path):
    clean = questions(4)
    begin_like_release_1(
        plan_extraction(store_config(tiny_model, clean, tmp_path / "old", shots=0))
    )
    extract_here(tiny_model, clean, tmp_path / "new", shots=0)
    with_nul = questions(6).rename({"topic": "to\0pic"})
    with pytest.raises(DataError, match="NUL"):
        extract_here(tiny_model, with_nul, tmp_path / "new", shots=0)
    extract_here(tiny_model, with_nul, tmp_path / "old", shots=0)
    assert open_store(tmp_path / "old").sql("select count(input.to_pic) from samples").item() == 6

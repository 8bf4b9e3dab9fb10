"""Stores that release 1 made from files that it misread still grow, and say that they are misread.

Each store in `misread` has three rows. `misread/grown.json` holds its command, and the rows that
release 1 itself stored when the command was run again without a limit.
"""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

from probestack import ProbestackError, open_store
from probestack.cli import main
from probestack.config.data import DataConfig
from probestack.data.questions import read_questions
from tests.support.stores import contents

HERE = Path(__file__).parent
GROWN = json.loads((HERE / "misread" / "grown.json").read_text())
FAULTS = {
    "solutions": "worked solutions are not recognised",
    "letters": "the choices are left out",
    "index": "the choices are left out",
    "body": "the context is left out",
    "summaries": "the spans are left out; long answers are grouped by question, and not by source",
}


@pytest.fixture(autouse=True)
def misread(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "misread", tmp_path / "misread"))
    shutil.copytree(HERE / "saved" / "model", "model")


@pytest.mark.parametrize("name", FAULTS)
def test_a_store_grows_with_the_rows_of_release_1(name, prefect_url, capsys):
    expected, before = dict(GROWN[name]), contents(Path(name))
    main([*expected.pop("command").split(), "--scheduler", "in-process"])
    printed = " ".join("".join(capsys.readouterr()).split())
    assert FAULTS[name] in printed
    assert "extract to a new store for the right reading" in printed
    assert "of the stored rows" not in printed
    assert before.items() <= contents(Path(name)).items()
    assert len(open_store(name).samples()) == 7
    stored = pl.read_parquet(f"{name}/shards/*/samples.parquet", columns=list(expected))
    assert stored.to_dict(as_series=False) == expected


def test_a_file_that_release_1_read_well_has_no_such_note():
    data = DataConfig(path=HERE / "saved" / "questions.jsonl")
    old, new = read_questions(data, as_release_1=True), read_questions(data)
    assert old.rows.equals(new.rows)
    assert old.notes == new.notes


@pytest.mark.parametrize(
    "data",
    [
        {"path": "letters.csv", "choices_column": "A,B,C"},
        {"path": HERE.parent / "data" / "layouts" / "messages.jsonl"},
    ],
)
def test_what_would_change_the_rows_is_refused(data):
    with pytest.raises(ProbestackError, match=r"made by release 1.*extract to a new store"):
        read_questions(DataConfig.parse(data), as_release_1=True)

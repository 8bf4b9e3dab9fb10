"""Verdicts that are exported by `query`, edited, and imported again."""

import polars as pl
import pytest

from probestack import open_store
from probestack.errors import ConfigError, DataError
from probestack.formats import as_csv
from probestack.labels.importing import import_verdicts
from probestack.store.snapshot import Snapshot
from tests.support.stores import extract_here

IDS = ["-1", "-2", "@c", "007", "id", "'tis", "'-1", "''-1", "'=x", "+5", "08", "8.0"]
VERDICTS = {id_: row % 2 == 0 for row, id_ in enumerate(IDS)}


@pytest.fixture(scope="module")
def store(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("signed") / "store"
    rows = pl.DataFrame({"id": IDS, "question": [f"Is it {id_}?" for id_ in IDS], "answer": "x"})
    extract_here(tiny_model, rows, folder, max_new_tokens=1, shots=0)
    return folder


@pytest.fixture
def imported(store, tmp_path):
    def imported(text, name="verdicts.csv"):
        (tmp_path / name).write_bytes(text.encode())
        labels = import_verdicts(Snapshot.open(store), tmp_path / name, "checked")
        return dict(labels.table["id", "hallucinated"].rows())

    return imported


def test_every_exported_id_is_matched(store, imported, capsys):
    exported = open_store(store).sql("select id from samples")
    exported = exported.with_columns(hallucinated=pl.col("id").replace_strict(VERDICTS))
    assert "\n'@c," in as_csv(exported)
    capsys.readouterr()
    assert imported(as_csv(exported)) == VERDICTS
    assert imported(exported.write_csv()) == VERDICTS
    assert imported(exported.write_json(), "verdicts.json") == VERDICTS
    assert capsys.readouterr().err == ""


def test_ids_are_matched_after_a_spreadsheet_has_saved_them(imported, capsys):
    text = "\ufeffid;hallucinated\r\n-2;TRUE\r\n'@c;FALSE\r\n7;TRUE\r\ntis;0\r\n5;1\r\n8;1\r\n"
    assert imported(text) == {"-2": True, "@c": False, "007": True, "'tis": False, "+5": True}
    notes = capsys.readouterr().err
    assert "7 for 007, tis for 'tis, 5 for +5" in notes
    assert "unknown to the store: 8." in notes


def test_an_id_with_two_readings_is_not_guessed(imported):
    with pytest.raises(DataError, match="could be the store's -1 or '-1"):
        imported("id,hallucinated\n'-1,1\n")
    assert imported("""{"id": "'-1", "hallucinated": 1}""", "a.json") == {"'-1": True}


def test_the_guard_keeps_different_column_names_apart():
    assert as_csv(pl.DataFrame({"=a": [1], "'=a": [2]})) == "'=a,''=a\n1,2\n"


def test_an_unknown_home_folder_is_refused(store):
    with pytest.raises(ConfigError, match="unknown user"):
        import_verdicts(Snapshot.open(store), "~nobody-here/a.csv", None)

"""The files that `query` and `slice` write, and `verify` with nobody reading its output."""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from probestack.cli import main
from probestack.cli.stores import COMMANDS
from probestack.store.files import files_at
from probestack.store.verify import find_faults
from tests.support.stores import contents

QUERY = "select id, draw, interval 1 day as span from samples limit 2"
READERS = {
    "csv": pl.read_csv,
    "json": pl.read_json,
    "jsonl": pl.read_ndjson,
    "parquet": pl.read_parquet,
}


def status_of(*arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as ended:
        return ended.code
    return 0


@pytest.fixture
def store(tmp_path):
    return Path(shutil.copytree(Path(__file__).parents[1] / "store/format_1", tmp_path / "store"))


@pytest.fixture(params=["query", "slice"])
def save(request, store):
    """A function that runs a command with `--out`, and returns its exit status."""
    given = [QUERY] if request.param == "query" else ["residual", "last"]
    return lambda out: status_of(request.param, store, *given, "--out", out)


@pytest.mark.parametrize("suffix", READERS)
def test_a_result_is_saved_in_the_format_of_its_suffix(store, tmp_path, capsys, suffix):
    out = tmp_path / "new" / f"result.{suffix}"
    assert status_of("query", store, QUERY, "--out", out) == 0
    assert READERS[suffix](out).rows() == [("q0", 0, "1 day"), ("q1", 0, "1 day")]
    assert capsys.readouterr() == ("", f"Saved 2 rows to {out}.\n")


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("~nobody-here/x.parquet", "unknown user"),
        ("x.txt", ".parquet"),
    ],
)
def test_a_bad_place_for_a_file_is_refused(save, tmp_path, monkeypatch, capsys, out, message):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    assert save(out) == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["store/x.json", "link/manifest.json", "~/store/x.json"])
def test_a_result_is_not_saved_in_a_store(store, tmp_path, monkeypatch, capsys, out):
    (tmp_path / "link").symlink_to("store")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = contents(tmp_path)
    assert status_of("query", store, QUERY, "--out", out) == 1
    assert "is inside the store" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_slice_may_be_saved_beside_its_stores_files_as_in_release_1(store):
    assert status_of("slice", store, "residual", "last", "--out", store / "x.npy") == 0
    assert status_of("verify", store) == 0


def test_a_hard_link_to_a_stored_file_is_replaced_and_not_written_through(store, tmp_path):
    before = contents(store)
    (tmp_path / "x.json").hardlink_to(store / "manifest.json")
    assert status_of("query", store, QUERY, "--out", tmp_path / "x.json") == 0
    assert contents(store) == before


def test_an_interrupted_save_leaves_nothing_in_the_way(save, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupt)
        assert save(tmp_path / "x.parquet") == 130
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert save(tmp_path / "x.parquet") == 0


def test_an_interrupted_array_leaves_no_part(store, tmp_path, monkeypatch):
    def save_half(file, *_, **__):
        (file.write_bytes if isinstance(file, Path) else file.write)(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "save", save_half)
    assert status_of("slice", store, "residual", "last", "--out", tmp_path / "x.npy") == 130
    assert not (tmp_path / "x.npy").exists()


@contextlib.contextmanager
def closed_pipe(redirect):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with (
        contextlib.suppress(BrokenPipeError),
        os.fdopen(write_end, "w", buffering=1) as pipe,
        redirect(pipe),
    ):
        yield


def test_verify_fails_although_nobody_reads_its_output(store):
    next(store.glob("shards/00000-*/samples.parquet")).unlink()
    with closed_pipe(contextlib.redirect_stdout):
        status = status_of("verify", store)
    assert status == 1


@pytest.mark.parametrize("redirect", [contextlib.redirect_stdout, contextlib.redirect_stderr])
def test_a_repair_finishes_although_nobody_reads_its_output(store, redirect):
    next(store.glob("shards/00000-*/samples.parquet")).unlink()
    with closed_pipe(redirect):
        status_of("verify", store, "--repair")
    assert find_faults(files_at(store)) == []


@pytest.mark.parametrize("name", [command.__name__ for command in COMMANDS])
def test_the_help_shows_an_example(capsys, name):
    status_of(name, "--help")
    assert capsys.readouterr().out.count(f"probestack {name} ") == 2

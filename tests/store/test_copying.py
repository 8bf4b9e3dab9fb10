"""Copying some of a store's rows and sites."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from probestack import Detector, open_store
from probestack.cli import main
from probestack.config.copying import CopyConfig
from probestack.config.labels import UncertaintyConfig
from probestack.errors import ProbestackError
from probestack.store import subsets
from probestack.store.arrays import lossless
from probestack.store.copying import copy_store
from probestack.store.files import files_at
from probestack.store.snapshot import Snapshot
from probestack.store.verify import find_faults
from probestack.uncertainty.scoring import score_store
from tests.support.interrupting import is_killed_at
from tests.support.stores import capture_here, contents, extract_here, questions

ODD = "input.topic = 'odd'"


def copy(store, out, **settings):
    return copy_store(Snapshot.open(store), str(out), CopyConfig(**settings))


def assert_is_part_of(copied, store, where):
    ours, theirs = open_store(copied), open_store(store)
    assert not find_faults(files_at(copied))
    assert ours.finished
    assert ours.samples().equals(theirs.samples(where))
    snapshot = Snapshot.open(copied)
    draws = "true" if snapshot.array_stride == 1 else "draw = 0"
    for array, layers in snapshot.arrays.items():
        expected = theirs.activations(*array, layers, where=f"({where}) and {draws}")
        np.testing.assert_array_equal(ours.activations(*array, where=draws), expected)


@pytest.fixture(scope="module", params=[False, True], ids=["main", "every draw"])
def sampled(tiny_model, tmp_path_factory, request):
    """A store with samples, their scores, and an added capture."""
    store = tmp_path_factory.mktemp("sampled") / "store"
    sites = {"components": "attention", "positions": ["last", "tokens"], "layers": [0, 2]}
    drawn = {"samples": 2, "sample_activations": request.param, "shots": 0}
    extract_here(tiny_model, questions(11), store, 4, **sites, **drawn)
    capture_here(store, components="mlp", positions="last", layers=[1, 2])
    score_store(Snapshot.open(store), UncertaintyConfig(scores=["MC-entropy"]))
    return store


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"attention/last": (0, 2), "attention/tokens": (0, 2), "mlp/last": (1, 2)}),
        ({"positions": "last", "layers": -1}, {"attention/last": (2,), "mlp/last": (2,)}),
        ({"components": "mlp"}, {"mlp/last": (1, 2)}),
    ],
)
def test_a_copy_has_just_the_chosen_rows_and_sites(
    sampled, tmp_path, monkeypatch, settings, expected
):
    monkeypatch.setattr(subsets, "_MAX_SHARD_ROWS", 3)
    copied = copy(sampled, tmp_path / "new", where=ODD, **settings)
    assert {str(array): layers for array, layers in copied.arrays.items()} == expected
    assert [shard.rows for shard in copied.shards] == [3, 2]
    assert_is_part_of(tmp_path / "new", sampled, ODD)
    for table in "labels", "scores":
        found = open_store(tmp_path / "new").sql(f"from {table} order by all")
        theirs = open_store(sampled).sql(f"from {table} order by all")
        assert found.equals(theirs.filter(pl.col("id").str.contains("[13579]$")))
    ids = pl.concat(pl.read_parquet(path, columns=["id"]) for path in tmp_path.rglob("*.parquet"))
    assert set(ids["id"]) == {"q1", "q3", "q5", "q7", "q9"}


@pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")
@pytest.mark.parametrize("sampled", [False], indirect=True)
def test_a_killed_copy_never_looks_whole_and_is_resumed(sampled, tmp_path):
    command = partial(copy, sampled, tmp_path / "new", where=ODD, positions="last", layers=2)
    n_changes = 3
    while is_killed_at(n_changes, command):
        begun = Snapshot.open(tmp_path / "new")
        assert not find_faults(begun.files)
        if not (begun.unfinished or begun.catalogue.unfinished):
            break
        with pytest.raises(ProbestackError, match="already"):
            copy(sampled, tmp_path / "new", where=ODD, positions="last", layers=0)
        n_changes += 3
    assert n_changes > 9
    assert len(Snapshot.open(tmp_path / "new").arrays) == 2
    assert_is_part_of(tmp_path / "new", sampled, ODD)


def test_a_copy_is_trained_on_evaluated_and_exported(trained_store, tmp_path, capsys):
    new, sites = str(tmp_path / "deeper/new"), ["--components", "mlp", "--layers", "1"]
    main(["copy", str(trained_store), "--out", new, "--where", ODD, *sites, "--positions", "last"])
    assert "Probe runs are not copied (first" in capsys.readouterr().err
    main(["train", new, "--workers", "1"])
    main(["evaluate", new])
    main(["export", new, "--out", str(tmp_path / "detector")])
    assert len(Detector.load(tmp_path / "detector").score(["What is 1 + 1?"], ["abc"])) == 1


@pytest.mark.filterwarnings("ignore:.*is unfinished")
@pytest.mark.parametrize("name", ["../store/format_1", "saved/samples", "saved/iti"])
def test_a_store_of_release_1_is_copied(tmp_path, name):
    store = Path(shutil.copytree(Path(__file__).parents[1] / "release_1" / name, tmp_path / "old"))
    before, where = contents(store), "split != 'validation'"
    copied = copy(store, tmp_path / "new", where=where)
    assert copied.manifest.fingerprint == Snapshot.open(store).manifest.fingerprint
    assert_is_part_of(tmp_path / "new", store, where)
    assert contents(store) == before


def test_values_that_float16_would_round_stay_wide():
    assert lossless(np.float32([1.5, 2048])).dtype == np.float16
    assert lossless(np.float32([1.5, 2049])).dtype == np.float32


def test_a_mistake_is_refused_before_anything_is_written(old_store, tmp_path):
    copy(old_store, tmp_path / "done")
    before = contents(tmp_path)
    for out, settings, message in [
        ("new", {"where": "false"}, "no question that meets"),
        ("new", {"where": "colour = 1"}, "colour"),
        ("new", {"positions": ["last", "contrast"]}, "lacks 'contrast_yes'"),
        ("new", {"layers": 99}, "no layer 99"),
        ("new", {"labels": "match"}, "only serves --where"),
        ("done", {}, "already"),
        ("done/inner", {}, "inside the store"),
        ("stores", {}, "holds other files"),
        ("stores/old", {}, "in the store that is copied"),
    ]:
        with pytest.raises(ProbestackError, match=message):
            copy(old_store, tmp_path / out, **settings)
    assert contents(tmp_path) == before
    assert not (tmp_path / "new").exists()

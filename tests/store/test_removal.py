"""Deleting runs, label sets and captures."""

import shutil
from functools import partial
from pathlib import Path

import polars as pl
import pytest

from probestack import label_store
from probestack.cli import main
from probestack.cli.housekeeping import remove
from probestack.errors import ProbestackError, StoreError
from probestack.store.derived import saving_derived
from probestack.store.files import files_at
from probestack.store.labels import find_label_set
from probestack.store.records import digest_of
from probestack.store.runs import all_runs
from probestack.store.snapshot import Snapshot
from probestack.store.summary import summarise
from probestack.store.verify import find_faults
from probestack.train import train_probes
from tests.support.interrupting import is_killed_at
from tests.support.stores import capture_here, contents, extract_here, labelled_questions, relabel

QUICK = {"workers": 1, "fuse": False, "c_values": (1,)}


@pytest.fixture(scope="module")
def full(tiny_model, tmp_path_factory):
    """A store with a run, its shuffle, two versions of a label set, and two captures."""
    store = tmp_path_factory.mktemp("full") / "store"
    sites = {"components": "mlp", "positions": "last", "layers": [0]}
    extract_here(tiny_model, labelled_questions(40), store, 20, **sites)
    relabel(store, "mine", lambda rows: rows)
    train_probes(store, name="early", labels="mine", shuffles=1, **QUICK)
    capture_here(store, positions="max")
    train_probes(store, name="late", labels="mine", **QUICK)
    capture_here(store, components="residual", positions="last", only=[0])
    for flip in False, True:
        relabel(store, "spare", lambda rows, f=flip: rows.with_columns(pl.col("hallucinated") ^ f))
    return store


@pytest.fixture
def store(full, tmp_path):
    return Path(shutil.copytree(full, tmp_path / "store"))


def capture_names(store):
    return [each.spec.name for each in Snapshot.open(store).catalogue.captures]


@pytest.mark.parametrize("kind", ["run", "labels", "capture"])
def test_a_removal_that_is_killed_at_any_point_leaves_a_sound_store_and_is_finished(store, kind):
    name = {"run": "early", "labels": "spare", "capture": capture_names(store)[1]}[kind]
    files, before = files_at(store), contents(store)
    newest = find_label_set(files, "spare").table
    n_changes, seen = 0, set()
    # Each try goes one change further than the last that made no progress.
    while is_killed_at(n_changes, partial(remove, str(store), **{kind: name})):
        state = frozenset(files.walk())
        if state in seen:
            n_changes += 1
            continue
        seen.add(state)
        n_changes = 1
        assert not find_faults(files)
        summarise(Snapshot.open(store))
        assert (labels := find_label_set(files, "spare")) is None or labels.table.equals(newest)
    assert len(seen) > 5
    assert contents(store) == {
        path: data for path, data in before.items() if name not in str(path.relative_to(store))
    }


def test_what_is_needed_or_absent_is_refused(store):
    before = contents(store)
    for names, message in [
        ({"labels": "mine"}, "needed by the probe runs 'early', 'late'"),
        ({"labels": "given"}, "is the default"),
        ({"run": "early+shuffle1"}, "needed by the probe run 'early'"),
        ({"capture": capture_names(store)[0]}, "needed by the probe run 'late';"),
        ({"run": "mine"}, r"no probe run 'mine' \(it has: early, late\)"),
        ({"run": "../shards"}, "cannot name a probe run"),
        ({"labels": ""}, "cannot name a label set"),
        ({}, "Give one of"),
        ({"run": "late", "labels": "spare"}, "Give one of"),
    ]:
        with pytest.raises(ProbestackError, match=message):
            remove(str(store), **names)
    assert contents(store) == before


def test_a_label_set_is_kept_while_it_is_the_target_of_a_run(store):
    train_probes(store, name="aimed", target="spare", positions="last", workers=1)
    with pytest.raises(StoreError, match="needed by the probe run 'aimed'"):
        remove(str(store), labels="spare")


def test_a_run_is_kept_while_a_later_one_has_yet_to_copy_its_blocks(store):
    assert is_killed_at(4, partial(remove, str(store), run="late"))
    with pytest.raises(StoreError, match="'early' is needed by the probe run 'late'"):
        remove(str(store), run="early")
    for flag, name in ("--run", "late"), ("--run", "early"), ("--labels", "mine"):
        main(["remove", str(store), flag, name])
    assert not all_runs(files_at(store))
    assert train_probes(store, name="late", **QUICK) == "late"


def test_nothing_is_removed_while_a_command_writes(store):
    def labeller(question, response, references):
        if question.startswith("What is 0 "):
            with pytest.raises(StoreError, match="Another command is writing"):
                remove(str(store), labels="spare")
        return True

    label_store(store, labeller)
    assert find_label_set(files_at(store), "spare")


def test_a_labellers_saved_verdicts_go_with_its_last_label_set(store):
    for name in "one", "two":
        label_store(store, "exact", name=name)
    labels = find_label_set(files := files_at(store), "one")
    with saving_derived(files, table := f"verdicts-{digest_of(labels.labeller)}") as save:
        save(labels.table)
    for name, left in ("one", [table]), ("two", []):
        remove(str(store), labels=name)
        assert files.names("derived") == left


def test_a_run_that_steers_another_store_is_kept(tmp_path):
    for name in "probed", "iti":
        shutil.copytree(Path(__file__).parents[1] / "release_1/saved" / name, tmp_path / name)
    run = all_runs(files_at(tmp_path / "probed"))[0].name
    with pytest.raises(StoreError, match="iti, whose decoder it steers"):
        remove(str(tmp_path / "probed"), run=run)

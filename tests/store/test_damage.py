"""Each kind of damage to each kind of file is found, never read as data, and repaired."""

import random
import shutil

import pytest

from probestack import open_store
from probestack.errors import DamagedStoreError, StoreError
from probestack.store.files import files_at
from probestack.store.repair import repair
from probestack.store.verify import find_faults
from probestack.train import train_probes
from tests.support.stores import assert_same_rows, assert_same_run, extract_here, labelled_questions

pytestmark = pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")

SITES = {"components": ["mlp", "attention"], "positions": ["last"]}

# The file to damage, and another of its kind to swap in.
KINDS = {
    "manifest": ("manifest.json", "plans/00000.json"),
    "plan": ("plans/00000.json", "plans/00002.json"),
    "commit": ("commits/00001.json", "commits/00000.json"),
    "samples": ("shards/00001-*/samples.parquet", "shards/00000-*/samples.parquet"),
    "array": ("shards/00001-*/*/mlp/last/c.*", "shards/00000-*/*/mlp/last/c.*"),
    "array metadata": ("shards/00001-*/*/mlp/last/zarr.json", "shards/00001-*/*/mlp/zarr.json"),
    "label record": ("labels/given/00001.json", "labels/given/00000.json"),
    "labels": ("labels/given/00001-*/labels.parquet", "labels/match/00001-*/labels.parquet"),
    "run spec": ("probes/run/spec.json", "probes/run/00000.json"),
    "run rows": ("probes/run/spec-*/rows.parquet", "probes/run/00000-*/metrics.parquet"),
    "block record": ("probes/run/00001.json", "probes/run/00000.json"),
    **{
        name: (f"probes/run/00001-*/{name}.*", f"probes/run/00000-*/{name}.*")
        for name in ("metrics", "predictions", "weights")
    },
}


def flip_a_byte(path, _):
    data = bytearray(path.read_bytes())
    data[random.Random(0).randrange(len(data) // 2)] ^= 0x10
    path.write_bytes(data)


DAMAGES = {
    "flipped": flip_a_byte,
    "truncated": lambda path, _: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path, _: path.write_bytes(b""),
    "swapped": lambda path, other: path.write_bytes(other.read_bytes()),
    "deleted": lambda path, _: path.unlink(),
}


def build(model, store, n_rows=90):
    plan = extract_here(model, labelled_questions(n_rows), store, 30, **SITES)
    train_probes(store, name="run", workers=1)
    return plan


@pytest.fixture(scope="module")
def intact(tiny_model, tmp_path_factory):
    """Made in two goes, so that it has two plans and two versions of its labels."""
    store = tmp_path_factory.mktemp("intact")
    extract_here(tiny_model, labelled_questions(60), store, 30, **SITES)
    build(tiny_model, store)
    return store


@pytest.fixture
def store(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "store")


def read_everything(location):
    store = open_store(location)
    store.activations("mlp", "last")
    store.sql("from samples, probes, labels, predictions limit 0")
    store.probe_weights("attention", "last", "run")
    return store


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", KINDS)
def test_damage_is_found_and_repaired(store, intact, tiny_model, kind, damage):
    path, other = (next(store.glob(pattern)) for pattern in KINDS[kind])
    name, files = path.relative_to(store).as_posix(), files_at(store)
    DAMAGES[damage](path, other)
    faults = find_faults(files)
    assert [fault.path for fault in faults] == [name]

    if (kind, damage) == ("commit", "deleted"):
        assert not read_everything(store).finished
    elif (kind, damage) == ("block record", "deleted"):
        with pytest.raises(StoreError, match="lacks 1 of its 3 blocks"):
            read_everything(store)
    elif kind == "array metadata" or (kind, damage) == ("plan", "deleted"):
        assert_same_rows(store, intact)
    else:
        with pytest.raises(DamagedStoreError, match=name):
            read_everything(store)

    repair(files, faults)
    assert find_faults(files) == []
    assert open_store(store).finished != name.startswith(("shards", "commits", "plans"))
    plan = build(tiny_model, store)
    assert plan.n_missing == (30 if name.startswith(("shards", "commits")) else 0)
    assert find_faults(files) == []
    assert_same_rows(store, intact)
    assert_same_run(store, intact)


def test_all_faults_are_listed_at_once_and_repaired_together(store, intact, tiny_model):
    paths = [next(store.glob(patterns[0])) for patterns in KINDS.values()]
    # A file is known only through its record, so those of damaged records are left alone.
    records = ("00001.json", "spec.json")
    paths = [path for path in paths if path.name not in records] + [store / "commits/00002.json"]
    for path in paths:
        path.write_bytes(b"?")
    faults = find_faults(files_at(store))
    assert {store / fault.path for fault in faults} == set(paths)
    repair(files_at(store), faults)
    assert build(tiny_model, store).n_missing == 60
    assert_same_rows(store, intact)


def test_a_manifest_without_a_copy_is_not_guessed(store):
    for path in [store / "manifest.json", *store.glob("plans/*")]:
        path.write_bytes(b"")
    with pytest.raises(StoreError, match="restore it from a backup"):
        repair(files_at(store), find_faults(files_at(store)))


def test_what_a_crash_leaves_is_no_damage(store, intact):
    """A half-written attempt is never read."""
    shutil.copytree(next(store.glob("shards/00001-*")), store / "shards/00003-0123456789ab")
    (store / "shards/00003-0123456789ab/committed").unlink()
    (store / "commits/00003.json.0123456789ab.tmp").write_text("{")
    (store / "labels/.DS_Store").write_text("")
    assert find_faults(files_at(store)) == []
    read_everything(store)
    assert_same_rows(store, intact)

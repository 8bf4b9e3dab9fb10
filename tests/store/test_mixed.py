"""A store that another was copied over, or in which a folder was copied, renamed or removed."""

import shutil
from collections import Counter

import pytest

from probestack import open_store
from probestack.errors import DamagedStoreError, StoreError
from probestack.evaluate import evaluate_probes
from probestack.store.commits import remove_losing_attempts
from probestack.store.files import files_at
from probestack.store.repair import repair
from probestack.store.shards import read_commits
from probestack.store.snapshot import Snapshot
from probestack.store.summary import summarise
from probestack.store.verify import find_faults
from tests.support.stores import assert_same_rows, contents, extract_here, labelled_questions

pytestmark = pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")

SITES = {"components": ["mlp"], "positions": ["last"], "shots": 0}
OTHER_PROMPT = {"instruction": "Be brief."}


def faults_of(store):
    return {fault.path: fault.problem for fault in find_faults(files_at(store))}


def repair_without_loss(store):
    before = Counter(contents(store).values())
    lines = repair(files_at(store), find_faults(files_at(store)))
    assert not before - Counter(contents(store).values())
    assert faults_of(store) == {}
    return "\n".join(lines)


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    """Stores of the same questions, each made in steps of (rows, shard size)."""
    folder = tmp_path_factory.mktemp("made")
    for name, steps, settings in [
        ("grown", [(4, 4), (8, 4)], {}),
        ("halves", [(8, 4)], {}),
        ("whole", [(8, 8)], {}),
        ("other", [(8, 8)], OTHER_PROMPT),
        ("other half", [(4, 4)], OTHER_PROMPT),
    ]:
        for n_rows, size in steps:
            rows = labelled_questions(n_rows)
            extract_here(tiny_model, rows, folder / name, size, **SITES, **settings)
    return folder


def copy_over(made, store, lower, upper, as_release_1):
    for name in lower, upper:
        shutil.copytree(made / name, store, dirs_exist_ok=True)
    files = files_at(store)
    for number, commit in read_commits(files).items() if as_release_1 else ():
        files.remove(path := f"commits/{number:05d}.json")
        commit.model_copy(update={"fingerprint": ""}).create(files, path)


@pytest.mark.parametrize("as_release_1", [False, True])
@pytest.mark.parametrize(
    ("lower", "upper", "path", "problem"),
    [
        ("grown", "other", "plans/00001.json", "a store with other settings"),
        ("grown", "whole", "commits/00001.json", "repeats 4 of the rows"),
        ("halves", "other half", "commits/00001.json", "other settings|another store's plan"),
    ],
)
def test_one_store_copied_over_another(
    made, tmp_path, tiny_model, lower, upper, path, problem, as_release_1
):
    copy_over(made, tmp_path, lower, upper, as_release_1)
    settings = SITES | (OTHER_PROMPT if "other" in upper else {})
    for read in (
        lambda: open_store(tmp_path).samples(),
        lambda: open_store(tmp_path).activations("mlp", "last"),
        lambda: extract_here(tiny_model, labelled_questions(8), tmp_path, **settings),
    ):
        with pytest.raises(DamagedStoreError, match=f"{path} .*({problem})"):
            read()
    assert {path, "commits/00001.json"} <= set(faults_of(tmp_path))

    assert "Nothing was deleted" in repair_without_loss(tmp_path)
    n_rows = len(open_store(made / upper))
    extract_here(tiny_model, labelled_questions(n_rows), tmp_path, **settings)
    assert open_store(tmp_path).finished
    assert_same_rows(tmp_path, made / upper)


def test_cleaning_up_keeps_a_shard_that_was_once_committed(made, tmp_path):
    copy_over(made, tmp_path, "whole", "other", as_release_1=False)
    before = Counter(contents(tmp_path).values())
    remove_losing_attempts(files_at(tmp_path), ["shards"])
    assert len(list(tmp_path.glob("shards/*"))) == 1
    assert Counter(contents(tmp_path).values()) == before


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("probes/first", "second"),
        ("probes/first", "first (copy)"),
        ("probes/first", ".first"),
        ("labels/given", "given copy"),
        ("labels/match", "mine"),
    ],
)
def test_a_copied_folder_is_ignored_and_then_set_aside(old_store, source, name):
    expected = open_store(old_store).sql("from probes, labels order by all")
    stray = shutil.copytree(old_store / source, (old_store / source).with_name(name))
    path = stray.relative_to(old_store).as_posix()
    assert open_store(old_store).sql("from probes, labels order by all").equals(expected)
    assert f"Ignored: {path} is a copy of {source}" in summarise(Snapshot.open(old_store))
    assert list(faults_of(old_store)) == [path]
    assert f"Set aside {path}." in repair_without_loss(old_store)
    assert not stray.exists()
    assert len(list(old_store.glob(f"set-aside/*/{path}/00000.json"))) == 1


def test_a_copied_run_does_not_stop_the_evaluation_of_another(old_store):
    shutil.copytree(old_store / "probes/first", old_store / "probes/first copy")
    assert "MA" in evaluate_probes(old_store).methods["method"]


def test_a_renamed_run_can_be_put_back_after_a_repair(old_store):
    (old_store / "probes/first").rename(old_store / "probes/best")
    with pytest.raises(StoreError, match="probes/best was renamed from probes/first"):
        evaluate_probes(old_store)
    repair_without_loss(old_store)
    next(old_store.glob("set-aside/*/probes/best")).rename(old_store / "probes/first")
    assert faults_of(old_store) == {}
    assert open_store(old_store).sql("select count(*) from predictions").item() == 780


def test_a_backup_inside_the_store_is_left_alone(old_store):
    for folder in "probes", "shards":
        shutil.copytree(old_store / folder, old_store / "backup" / folder)
    (old_store / "probes/notes.txt").write_text("The first run is the best.")
    assert faults_of(old_store) == {}
    assert "Probe run 'first'" in summarise(Snapshot.open(old_store))


def test_a_label_set_that_a_run_used_is_missed(old_store):
    shutil.rmtree(old_store / "labels/match")
    assert faults_of(old_store) == {}
    shutil.rmtree(old_store / "labels/given")
    assert faults_of(old_store) == {
        "labels/given": "is missing, and probes/first was trained on it"
    }
    assert "label again" in repair_without_loss(old_store)
    assert "stale" in summarise(Snapshot.open(old_store))


def test_damaged_data_is_set_aside_too(old_store):
    next(old_store.glob("shards/00000-*/samples.parquet")).write_bytes(b"?")
    (old_store / "probes/first/spec.json").write_bytes(b"?")
    (old_store / "manifest.json").write_bytes(b"?")
    repair_without_loss(old_store)
    assert len(open_store(old_store)) == 30


def test_a_copy_that_is_asked_for_by_name_is_not_called_damaged(old_store):
    shutil.copytree(old_store / "probes/first", old_store / "probes/mine")
    shutil.copytree(old_store / "labels/given", old_store / "labels/mine")
    with pytest.raises(StoreError, match="probes/mine is a copy of probes/first"):
        open_store(old_store).probe_weights("attention", "max", "mine")
    with pytest.raises(StoreError, match="labels/mine is a copy of labels/given"):
        open_store(old_store).samples(labels="mine")


@pytest.mark.parametrize("folder", ["labels", "shards", "probes/first"])
def test_a_folder_on_another_disk_is_verified_through_its_link(old_store, tmp_path, folder):
    (old_store / folder).symlink_to((old_store / folder).rename(tmp_path / "elsewhere"))
    assert faults_of(old_store) == {}
    next((tmp_path / "elsewhere").rglob("*.parquet")).write_bytes(b"?")
    assert [path.startswith(folder) for path in faults_of(old_store)] == [True]


def test_reading_activations_does_not_read_the_samples(old_store):
    for path in old_store.glob("shards/*/samples.parquet"):
        path.unlink()
    assert open_store(old_store).activations("residual", "last").shape == (60, 2, 16)

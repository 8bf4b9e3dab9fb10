"""What is taken from the commits, or read without a join, equals what polars alone finds."""

import json
import shutil
from collections import Counter

import polars as pl
import pytest

from probestack import open_store
from probestack.errors import DamagedStoreError
from probestack.labels.label_sets import store_verdicts
from probestack.store.files import read_each
from probestack.store.labels import read_labels_commit
from probestack.store.shards import COUNTED, table_digest
from probestack.store.snapshot import Snapshot
from probestack.store.summary import summarise
from tests.support.stores import extract_here, labelled_questions, questions

pytestmark = pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")

SITES = {"components": ["mlp"], "positions": ["last"], "shots": 0}
KEY = ["id", "draw", "answer_digest"]


def plain_rows(store, labels):
    def read(pattern, name):
        records = (json.loads(path.read_text()) for path in sorted(store.glob(pattern)))
        return [pl.read_parquet(store / r["folder"] / name) for r in records if r["folder"]]

    shards = read("commits/*.json", "samples.parquet")
    verdicts = read(f"labels/{labels}/*.json", "labels.parquet")[-1]
    return pl.concat(shards, how="diagonal_relaxed").join(
        verdicts.select(*KEY, "hallucinated", "abstained"), KEY, "left", maintain_order="left"
    )


def assert_plain(store, labels, needs_join):
    snapshot, rows = Snapshot.open(store), plain_rows(store, labels)
    recorded = read_labels_commit(snapshot.files, labels).shards_digest
    assert (recorded != snapshot.shards_digest) == needs_join
    assert open_store(store).samples(labels=labels).select(rows.columns).equals(rows)
    query = "select count(*) from samples where split = 'train' and hallucinated"
    expected = len(rows.filter(split="train", hallucinated=True))
    assert open_store(store).sql(query, labels).item() == expected
    for columns in ["id", "draw", "split", "finish_reason"], ["response"], rows.columns:
        names = ", ".join(f'"{name}"' for name in columns)
        found = open_store(store).sql(f"select {names} from samples where draw = 0", labels)
        assert found.rows() == rows.filter(draw=0).select(columns).rows()

    main = rows.filter(draw=0)
    assert snapshot.main_verdicts(labels).collect().equals(main["hallucinated", "abstained"])
    for column in COUNTED:
        assert snapshot.counts(column) == Counter(main[column])
    digest = table_digest(rows.select(*KEY, "hallucinated").sort("id", "draw"))
    assert snapshot.source_digest(labels) == digest


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    store = tmp_path_factory.mktemp("made")
    extract_here(tiny_model, labelled_questions(12), store, 4, **SITES)
    return store


@pytest.fixture
def store(made, tmp_path):
    return shutil.copytree(made, tmp_path / "store")


def test_a_store_of_release_1(old_store):
    assert_plain(old_store, Snapshot.open(old_store).manifest.default_labels, needs_join=True)


def test_sampled_answers_with_labels_for_all_draws_or_for_one(tiny_model, tmp_path):
    extract_here(tiny_model, questions(6), tmp_path, 3, samples=2, **SITES)
    assert_plain(tmp_path, "match", needs_join=False)
    verdicts = questions(6).select("id", hallucinated=pl.col("topic") == "odd")
    store_verdicts(Snapshot.open(tmp_path), verdicts, "main")
    assert_plain(tmp_path, "main", needs_join=True)


def test_labels_of_a_store_that_has_lost_a_shard(store):
    assert_plain(store, "given", needs_join=False)
    (store / "commits/00000.json").unlink()
    assert_plain(store, "given", needs_join=True)


def test_a_snapshot_keeps_its_rows_while_the_store_gains_rows_and_columns(store, tiny_model):
    before, rows = Snapshot.open(store), plain_rows(store, "given")
    store_verdicts(before, rows, "early")
    grown = labelled_questions(20).with_columns(level=pl.int_range(20))
    extract_here(tiny_model, grown, store, 4, **SITES)
    assert_plain(store, "given", needs_join=False)
    assert_plain(store, "early", needs_join=True)
    assert before.labelled("given").collect().equals(rows)

    # The older snapshot's version keeps the later rows' verdicts, after its own.
    flipped = rows.with_columns(~pl.col("hallucinated"))
    store_verdicts(before, flipped, "given")
    assert before.labelled("given").collect().equals(flipped)
    assert_plain(store, "given", needs_join=True)


def test_a_damaged_shard_stops_what_reads_it_and_leaves_the_rest_right(store):
    summary, count = summarise(Snapshot.open(store)), "select count(*) from samples where "
    n_training = open_store(store).sql(f"{count} split = 'train'").item()
    path = next(store.glob("shards/00001-*/samples.parquet"))
    path.write_bytes(next(store.glob("shards/00000-*/samples.parquet")).read_bytes())
    with pytest.raises(DamagedStoreError, match="shards/00001"):
        open_store(store).sql(f"{count} response = 'a'")
    assert summarise(Snapshot.open(store)) == summary
    assert open_store(store).sql(f"{count} split = 'train'").item() == n_training

    next(store.glob("labels/given/*/outline.parquet")).write_bytes(b"")
    with pytest.raises(DamagedStoreError):
        open_store(store).sql(f"{count} split = 'train'")


def test_the_summary_refuses_repeated_rows(tiny_model, tmp_path):
    extract_here(tiny_model, labelled_questions(4), tmp_path / "lower", 4, **SITES)
    extract_here(tiny_model, labelled_questions(8), tmp_path / "lower", 4, **SITES)
    extract_here(tiny_model, labelled_questions(8), tmp_path / "upper", 8, **SITES)
    mixed = shutil.copytree(tmp_path / "upper", tmp_path / "lower", dirs_exist_ok=True)
    with pytest.raises(DamagedStoreError, match="repeats 4 of the rows"):
        Snapshot.open(mixed).counts("split")


@pytest.mark.parametrize("n_files", [0, 1, 1000])
def test_files_that_are_read_in_batches_keep_their_order(n_files):
    assert read_each(bytes, range(n_files)) == [bytes(n) for n in range(n_files)]

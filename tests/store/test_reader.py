import json
import shutil

import numpy as np
import polars as pl
import pytest
import zarr
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st

from probestack import ProbestackWarning, open_store
from probestack.errors import StoreError
from probestack.store.files import LocalFiles
from probestack.store.schema import SAMPLES
from probestack.store.snapshot import Snapshot
from tests.support.stores import extract_here, labelled_questions, questions


def plain_folders(store):
    commits = sorted(store.glob("commits/*.json"))
    return [store / json.loads(path.read_text())["folder"] for path in commits]


def plain_array(store, name):
    """By zarr-python alone."""
    parts = [zarr.open_array(folder / "activations.zarr" / name) for folder in plain_folders(store)]
    return np.concatenate([part[:] for part in parts]).astype(np.float32)


@pytest.fixture(scope="module")
def store(trained_store):
    return open_store(trained_store)


@pytest.fixture(scope="module")
def heads(trained_store):
    return plain_array(trained_store, "attention/last")


def test_the_files_are_plain_zarr_and_parquet(trained_store, store):
    folders = plain_folders(trained_store)
    samples = pl.read_parquet([folder / "samples.parquet" for folder in folders])
    assert list(samples.schema.items())[:-1] == list(SAMPLES.items())
    assert samples.equals(store.samples().drop("hallucinated", "abstained"))
    group = zarr.open_group(folders[0] / "activations.zarr")
    array = group["attention/max"]
    assert (array.dtype, array.chunks, array.shards) == ("float16", (60, 1, 4, 8), (60, 3, 4, 8))
    assert array.metadata.dimension_names == ("row", "layer", "head", "head_feature")
    lengths = samples["response_ids"].list.len()[:60]
    assert np.diff(group["token_offsets"][:]).tolist() == lengths.to_list()
    for name in "residual/max", "mlp/tokens":
        np.testing.assert_array_equal(
            store.activations(*name.split("/")), plain_array(trained_store, name)
        )


def test_a_store_holds_no_pickle_and_no_absolute_path(trained_store, tiny_model):
    files = [path for path in trained_store.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".parquet", ".safetensors", ".0", ""}
    for path in trained_store.rglob("*.json"):
        assert str(tiny_model.parent.parent) not in path.read_text()


def axis(size):
    return st.none() | st.integers(-size, size - 1) | st.lists(st.integers(0, size - 1), max_size=4)


@given(layer=axis(3), head=axis(4), rows=st.sets(st.integers(0, 239)))
def test_any_slice_equals_numpys(store, heads, layer, head, rows):
    expected = heads[sorted(rows)]
    expected = expected if head is None else expected[:, :, head]
    expected = expected if layer is None else expected[:, layer]
    ids = [f"q{row}" for row in sorted(rows)]
    where = pl.col("id").is_in(pl.Series(ids, dtype=pl.String).implode())
    found = store.activations("attention", "last", layer=layer, head=head, where=where)
    np.testing.assert_array_equal(found, expected, strict=True)
    assert store.samples(where)["id"].to_list() == ids


def test_a_slice_reads_only_the_chunks_that_it_needs(store, monkeypatch):
    reads, read = [], LocalFiles.read
    monkeypatch.setattr(LocalFiles, "read", lambda *args: reads.append(args[1:]) or read(*args))
    store.activations("mlp", "max", layer=2, where="id in ('q0', 'q239')")
    chunks = [(path[:12], part[1]) for path, *part in reads if "activations" in path]
    assert sorted(chunks) == [("shards/00000", 60 * 32 * 2), ("shards/00003", 60 * 32 * 2)]


def test_tokens_follow_their_rows(store):
    where = "hallucinated and input.topic = 'odd'"
    ends = store.samples(where)["response_ids"].list.len().cum_sum().to_numpy()
    tokens = store.activations("residual", "tokens", layer=1, where=where)
    assert len(tokens) == ends[-1]
    np.testing.assert_array_equal(
        tokens[ends - 1], store.activations("residual", "last", 1, where=where)
    )


def test_a_shard_of_empty_answers(tiny_model, tmp_path):
    anything = [*map(chr, range(128)), "\ufffd"]
    extract_here(
        tiny_model, questions(4), tmp_path, 2, shots=0, positions=["tokens"], stop=anything
    )
    store = open_store(tmp_path)
    assert store.samples()["response"].to_list() == [""] * 4
    assert store.activations("mlp", "tokens").shape == (0, 3, 32)
    assert plain_array(tmp_path, "mlp/tokens").shape == (0, 3, 32)


def test_layers_keep_the_models_numbers(tiny_model, tmp_path, store):
    extract_here(tiny_model, labelled_questions(60), tmp_path, layers=[-1, 0], components=["mlp"])
    some = open_store(tmp_path)
    np.testing.assert_array_equal(
        some.activations("mlp", "max", 2), store.activations("mlp", "max", 2)[:60]
    )
    assert some.to_xarray("mlp", "max")["layer"].values.tolist() == [0, 2]
    with pytest.raises(StoreError, match="no layer 1; it has 0, 2"):
        some.activations("mlp", "max", 1)


def test_the_xarray_view_is_lazy_and_labelled(store_copy, store, heads, scheduler):
    view = open_store(store_copy).to_xarray("attention", "last")
    assert view["id"].values.tolist() == store.samples()["id"].to_list()
    wrong = store.samples()["hallucinated"].to_numpy()
    means = view.groupby("hallucinated").mean().sel(layer=1, head=2)
    with Client(scheduler, set_as_default=False) as client:
        found = means.compute(scheduler=client)
    np.testing.assert_allclose(found.sel(hallucinated=1), heads[wrong, 1, 2].mean(0), atol=1e-5)
    shutil.rmtree(plain_folders(store_copy)[3])
    np.testing.assert_array_equal(view[:180], heads[:180])
    tokens = store.to_xarray("mlp", "tokens")
    assert (tokens["id"] == "q7").sum() == len(store.samples()["response_ids"][7])


def test_sql_joins_the_tables(store):
    counts = store.sql(
        "select name, count(*) from labels join samples using (id, draw) group by all order by 1"
    )
    assert counts.rows() == [("given", 240), ("match", 240), ("rouge1", 240)]
    assert store.sql("select count(*) from predictions").item() == 84 * 240
    wrong = store.sql("select count(*) from SAMPLES where hallucinated", labels="match").item()
    assert wrong == store.samples(labels="match")["hallucinated"].sum() == 240


def test_an_open_store_does_not_shift_when_rows_are_added(tiny_model, tmp_path):
    extract_here(tiny_model, labelled_questions(10), tmp_path)
    store = open_store(tmp_path)
    samples = store.samples()
    extract_here(tiny_model, labelled_questions(20), tmp_path)
    assert len(store.activations("mlp", "last")) == 10
    assert store.samples().equals(samples)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.activations("heads", "last"), "no component 'heads'; it has residual, mlp"),
        (lambda s: s.activations("mlp", "answer_max"), "no position 'answer_max'"),
        (lambda s: s.activations("mlp", "last", layer=3), "no layer 3"),
        (
            lambda s: s.activations("mlp", "last", layer="1"),
            "as an integer or a list of them, not '1'",
        ),
        (lambda s: s.samples(np.arange(5)), "a polars expression or an SQL condition"),
        (lambda s: s.sql("select topic from samples"), "input.NAME"),
        (lambda s: s.activations("mlp", "last", head=0), "'context_attention' have heads"),
        (lambda s: s.activations("attention", "last", head=4), "no head 4"),
        (lambda s: s.samples(pl.col("colour") == 1), "colour.*the columns are id, draw"),
        (lambda s: s.samples(labels="mine"), r"no label set 'mine' \(it has: given, match"),
        (lambda s: s.sql("select * from sample"), "the tables are samples, labels"),
        (lambda s: s.sql("select references from samples"), "in double quotes"),
        (lambda s: s.probe_weights("mlp", "tokens"), "no linear probes at mlp/tokens"),
    ],
)
def test_mistakes_are_named(store, call, message):
    with pytest.raises(StoreError, match=message):
        call(store)


def test_a_folder_above_a_store_points_to_it(trained_store):
    with pytest.raises(StoreError, match=r"no store at .*the stores inside it are store"):
        open_store(trained_store.parent)


def test_missing_default_labels_are_not_read_as_no_hallucinations(store_copy):
    shutil.rmtree(store_copy / "labels/given")
    with pytest.warns(ProbestackWarning, match="default labels, 'given', are not there"):
        open_store(store_copy).sql("from samples where hallucinated")


def test_a_newer_format_is_refused(store_copy):
    manifest = store_copy / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(StoreError, match=r"newer format 3.*upgrade probestack"):
        open_store(store_copy)


def test_half_precision_can_be_kept(trained_store):
    snapshot = Snapshot.open(trained_store)
    stored = {
        zarr.open_array(folder / "activations.zarr/mlp/last").dtype
        for folder in plain_folders(trained_store)
    }
    values = snapshot.read("mlp", "last", [0, 1], keep_half=True)
    assert values.dtype == np.result_type(*stored)
    np.testing.assert_array_equal(values, plain_array(trained_store, "mlp/last")[:, :2])

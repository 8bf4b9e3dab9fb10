"""Sites that are added by replay are read like extracted ones, and verified and repaired too."""

import json
import shutil
from collections import Counter

import numpy as np
import polars as pl
import pytest
import zarr

from probestack import ProbestackWarning, open_store
from probestack.cli import main
from probestack.config.copying import CopyConfig
from probestack.config.extract import POSITIONS
from probestack.errors import DamagedStoreError, StoreError
from probestack.sites import ArrayName
from probestack.store.captures import AddedCapture, PartCommit, write_part
from probestack.store.copying import copy_store
from probestack.store.files import files_at
from probestack.store.repair import repair
from probestack.store.snapshot import Snapshot
from probestack.store.summary import summarise
from probestack.store.verify import find_faults
from tests.store.test_damage import DAMAGES
from tests.support.shrink import save_shrunk_model
from tests.support.stores import (
    assert_same_rows,
    capture_here,
    contents,
    extract_here,
    labelled_questions,
    questions,
)
from tests.support.tiny import tiny_tokenizer

FEW = {"components": ["mlp"], "positions": ["last"], "layers": [1]}
EVERY = {"components": ["residual", "mlp", "attention"], "positions": POSITIONS, "layers": [0, 1]}


def extract(model, out, sites, **settings):
    extract_here(model, questions(9), out, 3, shots=0, **sites, **settings)
    return out


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    """Stores with few sites, with every site, and with few to which every other was added."""
    folder = tmp_path_factory.mktemp("captures")
    extract(tiny_model, folder / "direct", EVERY)
    shutil.copytree(extract(tiny_model, folder / "few", FEW), folder / "added")
    # Each shard is read in several pieces.
    capture_here(folder / "added", piece_values=3_000, **EVERY)
    return folder


@pytest.fixture
def copy_of(made, tmp_path):
    return lambda name: shutil.copytree(made / name, tmp_path / name)


def test_replay_equals_direct_extraction_and_changes_no_file(made):
    assert_same_rows(made / "added", made / "direct", exactly=False)
    added, direct = (Snapshot.open(made / name) for name in ("added", "direct"))
    assert list(added.arrays.items()) == list(direct.arrays.items())
    for path, data in contents(made / "few").items():
        assert (made / "added" / path.relative_to(made / "few")).read_bytes() == data
    (capture,) = added.catalogue.captures
    assert capture.spec.sites["mlp", "last"] == (0,)
    assert all(len(part.pieces) > 1 for part in capture.parts.values())
    assert max(part.logprob_drift for part in capture.parts.values()) < 1e-4


@pytest.mark.parametrize("position", ["last", "tokens"])
def test_each_reader_joins_extracted_and_added_sites(made, position, tmp_path):
    store, direct = open_store(made / "added"), open_store(made / "direct")
    for component, asked in [
        ("mlp", {"layer": [1, 0], "where": "id in ('q2', 'q3', 'q8')"}),
        ("attention", {"layer": -2, "head": 1, "where": pl.col("id") > "q3"}),
    ]:
        found, expected = (s.activations(component, position, **asked) for s in (store, direct))
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3, strict=True)
    view, values = store.to_xarray("mlp", position), store.activations("mlp", position)
    assert view["layer"].values.tolist() == [0, 1]
    np.testing.assert_array_equal(view, values)
    main(["slice", str(made / "added"), "mlp", position, "--out", f"{tmp_path}/slice.npy"])
    np.testing.assert_array_equal(np.load(tmp_path / "slice.npy"), values)


def test_zarr_alone_reads_what_was_added(made):
    root, values = made / "added", []
    for path in sorted(root.glob("captures/*/0*.json")):
        part = json.loads(path.read_text())
        place = part["capture"]["contents"]["residual/max"].index(1)
        for piece in sorted((root / part["folder"]).glob("*/activations.zarr")):
            values.append(zarr.open_array(piece / "residual/max", mode="r")[:, place])
    expected = open_store(root).activations("residual", "max", layer=1)
    np.testing.assert_array_equal(np.concatenate(values), expected)


@pytest.mark.parametrize("sample_activations", [False, True])
def test_sampled_answers_get_the_sites_if_they_have_the_others(
    tiny_model, tmp_path, sample_activations
):
    sampling = {"samples": 2, "sample_activations": sample_activations}
    sites = FEW | {"positions": ["last", "least_likely", "tokens"]}
    direct = open_store(extract(tiny_model, tmp_path / "direct", sites, **sampling))
    capture_here(extract(tiny_model, tmp_path / "added", FEW, **sampling), **sites)
    where = None if sample_activations else "draw = 0"
    for position in sites["positions"]:
        found = open_store(tmp_path / "added").activations("mlp", position, where=where)
        expected = direct.activations("mlp", position, where=where)
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3, strict=True)


def test_answers_without_tokens_are_replayed(tiny_model, tmp_path):
    rows = labelled_questions(4).with_columns(said=pl.Series(["", "", "abc", ""]))
    sites = FEW | {"positions": POSITIONS}
    extract_here(tiny_model, rows, tmp_path / "direct", 2, **sites)
    extract_here(tiny_model, rows, tmp_path / "added", 2, **FEW)
    capture_here(tmp_path / "added", piece_values=1, **sites)
    assert_same_rows(tmp_path / "added", tmp_path / "direct", exactly=False)


@pytest.mark.parametrize("model_type", ["lfm2", "gemma4_text"])
def test_a_model_whose_layers_differ_is_replayed(model_type, tmp_path):
    model = save_shrunk_model(tmp_path / "model", model_type)
    tiny_tokenizer().save_pretrained(model)
    sites = {"components": ["residual", "attention"], "positions": ["last", "tokens"]}
    direct = Snapshot.open(extract(model, tmp_path / "direct", sites))
    assert "attention" in direct.manifest.model.layer_shapes
    added = extract(model, tmp_path / "added", FEW | {"components": ["residual"]})
    capture_here(added, layers=range(direct.manifest.model.n_layers), **sites)
    assert Snapshot.open(added).arrays == direct.arrays
    heads = copy_store(
        Snapshot.open(added), str(tmp_path / "copy"), CopyConfig(components="attention")
    )
    assert heads.arrays == {k: v for k, v in direct.arrays.items() if k.component == "attention"}
    for array, layers in direct.arrays.items():
        for layer in layers:
            found, expected = (
                open_store(tmp_path / name).activations(*array, layer)
                for name in ("added", "direct")
            )
            np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3, strict=True)
            if array in heads.arrays:
                copied = open_store(tmp_path / "copy").activations(*array, layer)
                np.testing.assert_array_equal(copied, found)


def test_what_is_not_named_is_what_the_store_has(copy_of, tiny_model):
    store = copy_of("few")
    capture_here(store, model=tiny_model, positions=["max"], layers=[0])
    assert Snapshot.open(store).arrays == {("mlp", "last"): (1,), ("mlp", "max"): (0,)}
    assert "except     mlp/last at layer 0 and mlp/max at layer 1" in summarise(
        Snapshot.open(store)
    )
    with pytest.raises(StoreError, match="no layer 1; it has 0 for mlp/max"):
        open_store(store).activations("mlp", "max", layer=1)
    capture_here(store, model=tiny_model, components=["residual"])
    arrays = Snapshot.open(store).arrays
    assert arrays["residual", "last"] == arrays["residual", "max"] == (0, 1)
    assert arrays["mlp", "max"] == (0,)


def test_an_unfinished_capture_is_named_and_does_not_hold_up_a_smaller_one(copy_of, tiny_model):
    store, model = copy_of("few"), {"model": tiny_model}
    capture_here(store, only=[0], positions=["last", "max"], layers=[0, 1], **model)
    assert Snapshot.open(store).arrays == {("mlp", "last"): (1,)}
    assert "unfinished (2 of 3 shards missing)" in summarise(Snapshot.open(store))
    assert find_faults(files_at(store)) == []
    for asked in {"position": "max"}, {"position": "last", "layer": 0}:
        with pytest.raises(StoreError, match=r"2 of the 3 shards still lack .*probestack capture"):
            open_store(store).activations("mlp", **asked)
    with pytest.warns(ProbestackWarning, match="still lack"):
        assert open_store(store).activations("mlp", "last").shape[1] == 1

    capture_here(store, positions=["max"], **model)
    assert Snapshot.open(store).arrays == {("mlp", "last"): (1,), ("mlp", "max"): (1,)}
    before = Snapshot.open(store).catalogue.chunks(ArrayName("mlp", "max"), 1)
    capture_here(store, **model)
    assert Snapshot.open(store).arrays == {("mlp", "last"): (0, 1), ("mlp", "max"): (0, 1)}
    assert Snapshot.open(store).catalogue.chunks(ArrayName("mlp", "max"), 1) == before


def test_a_capture_of_a_later_kind_is_verified_and_passed_over(copy_of):
    snapshot = Snapshot.open(store := copy_of("few"))
    spec = AddedCapture.of_sites(snapshot.manifest, {}).model_copy(update={"kind": "signals"})

    def write(attempt):
        attempt.write("signals.parquet", b"values")
        return PartCommit(capture=spec, shard_folder=snapshot.shards[0].folder, versions={})

    write_part(snapshot.files, spec, 0, write)
    catalogue = snapshot.reopened().catalogue
    assert (catalogue.arrays, catalogue.unfinished) == ({("mlp", "last"): (1,)}, [])
    assert "of a kind that this probestack does not read" in summarise(snapshot.reopened())
    next(store.glob("captures/signals-*/*/signals.parquet")).write_bytes(b"VALUES")
    assert [fault.problem for fault in find_faults(snapshot.files)] == [
        "does not match its checksum"
    ]


def repair_without_loss(store):
    before = Counter(contents(store).values())
    lines = repair(files_at(store), find_faults(files_at(store)))
    assert not before - Counter(contents(store).values())
    assert find_faults(files_at(store)) == []
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("pattern", "other", "damage"),
    [
        ("00001-*/001/*/mlp/max/c.*", "00000-*/001/*/mlp/max/c.*", "swapped"),
        ("00001-*/000/*/mlp/max/c.*", "00000.json", "flipped"),
        ("00001.json", "00000.json", "swapped"),
        ("00001.json", "00000.json", "deleted"),
        ("spec.json", "00000.json", "truncated"),
        ("spec.json", "00000.json", "deleted"),
    ],
)
def test_damage_is_found_never_read_and_repaired(made, copy_of, tiny_model, pattern, other, damage):
    (folder,) = (store := copy_of("added")).glob("captures/*")
    DAMAGES[damage](path := next(folder.glob(pattern)), next(folder.glob(other)))
    assert [fault.path for fault in find_faults(files_at(store))] == [str(path.relative_to(store))]
    with pytest.raises(StoreError, match=r"is damaged|1 of the 3 shards still lack"):
        open_store(store).activations("mlp", "max")
    repair_without_loss(store)
    (capture,) = Snapshot.open(store).catalogue.captures
    assert capture.missing == ([] if pattern == "spec.json" else [1])
    capture_here(store, model=tiny_model)
    assert_same_rows(store, made / "added", exactly=False)


@pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")
@pytest.mark.parametrize("repaired_by_release_1", [False, True])
def test_a_part_never_outlives_its_shard(made, copy_of, tiny_model, repaired_by_release_1):
    store = copy_of("added")
    next(store.glob("shards/00001-*/samples.parquet")).unlink()
    assert len(find_faults(files_at(store))) == 1
    if repaired_by_release_1:
        (store / "commits/00001.json").unlink()
        shutil.rmtree(next(store.glob("shards/00001-*")))
        extract(tiny_model, store, FEW)
        with pytest.raises(DamagedStoreError, match=r"00001\.json was captured from shards/00001-"):
            open_store(store).activations("mlp", "max")
    repair_without_loss(store)
    assert not list(store.glob("captures/*/00001*"))
    capture_here(extract(tiny_model, store, FEW), model=tiny_model)
    assert_same_rows(store, made / "added", exactly=False)


def test_a_capture_that_was_copied_from_another_store_or_within_one(made, copy_of):
    store, (folder,) = copy_of("direct"), made.glob("added/captures/*")
    shutil.copytree(folder, store / "captures" / folder.name)
    shutil.copytree(folder, store / "captures/backup")
    with pytest.raises(DamagedStoreError, match="comes from a store with other settings"):
        open_store(store).activations("mlp", "last")
    assert "Set aside captures/backup" in repair_without_loss(store)
    assert not list(store.glob("captures/*"))
    assert_same_rows(store, made / "direct")

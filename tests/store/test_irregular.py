"""Stores of models whose layers lack a component or differ in width. The values are made up."""

import numpy as np
import polars as pl
import pytest

from probestack import open_store
from probestack.cli import main
from probestack.errors import StoreError
from probestack.store.files import files_at
from probestack.store.manifest import Manifest, create_store, refuse_newer_format
from probestack.store.plans import claim_shards
from probestack.store.recipe import CaptureRecipe
from probestack.store.shards import write_shard
from probestack.store.snapshot import Snapshot
from probestack.store.verify import find_faults
from probestack.train import train_probes

SHAPES = {"residual": (6,), "mlp": (6,), "attention": (4, 8)}
LAYER_SHAPES = {"attention": (None, (4, 8), None, (2, 5), (2, 5)), "mlp": ((6,), *[None] * 4)}


@pytest.fixture
def irregular(old_store, tmp_path):
    """A store without layer 0, and the padded values of its `attention` by position."""
    old, files = Snapshot.open(old_store), files_at(tmp_path / "irregular")
    capture = CaptureRecipe(components=[*SHAPES], positions=("last", "tokens"), layers=(1, 2, 3, 4))
    sizes = {"n_layers": 5, "shapes": SHAPES, "layer_shapes": LAYER_SHAPES}
    manifest = Manifest.describe(
        old.manifest.recipe.model_copy(update={"capture": capture}),
        model=old.manifest.model.model_copy(update=sizes),
        samples_schema={},
        default_labels="given",
    )
    create_store(files, manifest)
    rows, draw, written = old.samples.collect(), np.random.default_rng(0), []
    for shard in claim_shards(files, manifest, lambda commits: rows, 25):
        lengths = {"last": len(shard.rows), "tokens": shard.rows["response_ids"].list.len().sum()}
        arrays = {}
        for array, layers in manifest.arrays.items():
            shape = lengths[array.position], len(layers), *SHAPES[array.component]
            arrays[array] = values = draw.integers(1, 99, shape).astype(np.float32)
            if array.component == "attention":
                values[:, 1:, 2:] = values[:, 1:, :, 5:] = 0
        write_shard(files, shard.number, shard.rows, arrays)
        written.append(arrays)
    (old_store / "labels").rename(tmp_path / "irregular/labels")
    heads = {p: np.concatenate([each["attention", p] for each in written]) for p in lengths}
    return files.location, heads


@pytest.mark.parametrize("position", ["last", "tokens"])
def test_each_layer_is_read_at_its_own_shape(irregular, position):
    store, padded = open_store(irregular[0]), irregular[1][position]
    for asked, expected in [
        ({"layer": 1}, padded[:, 0]),
        ({"layer": 3}, padded[:, 1, :2, :5]),
        ({"layer": [-1, 3]}, padded[:, [2, 1], :2, :5]),
        ({"layer": 4, "head": -1}, padded[:, 2, 1, :5]),
        ({"layer": 4, "head": [1, 0, 1]}, padded[:, 2, [1, 0, 1], :5]),
    ]:
        found = store.activations("attention", position, **asked)
        np.testing.assert_array_equal(found, expected, strict=True)
    assert store.activations("residual", position).shape == (len(padded), 4, 6)


@pytest.mark.parametrize(
    ("component", "asked", "message"),
    [
        ("attention", {}, "differ in width .4 x 8 at layer 1; 2 x 5 at layers 3-4.; choose"),
        ("attention", {"layer": [1, 3]}, "differ in width"),
        ("attention", {"layer": 2}, "Layer 2 of the model has no 'attention'; .* layers 1,3-4"),
        ("attention", {"layer": 3, "head": 2}, "no head 2"),
        ("mlp", {}, "no component 'mlp'; it has residual, attention"),
    ],
)
def test_what_a_layer_lacks_is_refused_by_name(irregular, component, asked, message):
    with pytest.raises(StoreError, match=message):
        open_store(irregular[0]).activations(component, "last", **asked)


def test_xarray_has_nan_where_a_layer_is_narrower(irregular):
    view, padded = open_store(irregular[0]).to_xarray("attention", "tokens"), irregular[1]["tokens"]
    assert view["layer"].values.tolist() == [1, 3, 4]
    np.testing.assert_array_equal(view, np.where(padded == 0, np.nan, padded))


def test_the_commands_cope(irregular, tmp_path, capsys):
    location, heads = irregular
    main(["info", location])
    assert (
        "residual (6), attention (4 x 8 at layer 1; 2 x 5 at layers 3-4)" in capsys.readouterr().out
    )
    main(["slice", location, "attention", "last", "--layer", "3", "--out", f"{tmp_path}/a.parquet"])
    saved = pl.read_parquet(tmp_path / "a.parquet")["activations"].to_numpy()
    np.testing.assert_array_equal(saved, heads["last"][:, 1, :2, :5])
    assert find_faults(files_at(location)) == []


def test_probe_weights_have_each_layer_s_own_shape(irregular):
    train_probes(irregular[0], components="attention", positions="last", workers=1, fuse=False)
    store = open_store(irregular[0])
    with pytest.raises(StoreError, match="differ in width"):
        store.probe_weights("attention", "last")
    with pytest.raises(StoreError, match="only at layers 1,3-4, and not at layer 2"):
        store.probe_weights("attention", "last", layer=[1, 2])
    assert store.probe_weights("attention", "last", layer=[3, 4]).directions.shape == (2, 2, 5)
    directions, biases = store.probe_weights("attention", "last", layer=-1)
    logits = (store.activations("attention", "last", layer=4) * directions).sum(-1) + biases
    saved = store.sql("select id, logit from predictions where layer = 4 and head = 1")
    expected = store.samples().join(saved, "id", maintain_order="left")["logit"]
    np.testing.assert_allclose(logits[:, 1], expected, atol=1e-3)


def test_only_such_a_store_is_closed_to_a_reader_of_format_1(irregular, old_store):
    with pytest.raises(StoreError, match="newer format 2"):
        refuse_newer_format(files_at(irregular[0]), "manifest.json", known=1)
    old = Snapshot.open(old_store).manifest
    regular = Manifest.describe(old.recipe, old.model, samples_schema={}, default_labels="given")
    assert regular.format_version == 1

"""Probes of a model whose layers lack a component or differ in width. The values are made up."""

import shutil

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probestack import open_store
from probestack.config.train import TrainConfig
from probestack.detector.export import export_detector
from probestack.engine.requests import Answer
from probestack.errors import ConfigError, StoreError
from probestack.evaluate import evaluate_probes
from probestack.evaluate.report.sections import Section
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.scoring import Scorer
from probestack.methods.steering import head_shifts, shift_towards_right
from probestack.store.files import files_at
from probestack.store.manifest import Manifest, create_store
from probestack.store.plans import claim_shards
from probestack.store.recipe import CaptureRecipe
from probestack.store.run_choice import finished_run
from probestack.store.shards import write_shard
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from probestack.train.blocks import plan_blocks
from tests.support.stores import saved_scores

HEADS = {1: (3, 4), 3: (2, 6), 4: (2, 6)}
MODEL = {
    "n_layers": 5,
    "shapes": {"residual": (6,), "attention": (3, 6)},
    "layer_shapes": {
        "residual": ((6,), (6,), (6,), (6,), (3,)),
        "attention": tuple(HEADS.get(layer) for layer in range(5)),
    },
    "missing": {"mlp": "its blocks have none"},
}
POSITIONS = ("last", "prompt_last", "tokens", "contrast_yes", "contrast_no")
KINDS = ["linear", "mass-mean", "saplma", "ccs", "clap"]


def made_up(model, array, layers, wrong):
    """Draw values that rise a little with the label, and pad them with zeros."""
    draw = np.random.default_rng(list(str(array).encode()))
    values = np.zeros((len(wrong), len(layers), *model.shapes[array.component]), np.float32)
    for place, layer in enumerate(layers):
        shape = model.shape_at(array.component, layer)
        own = draw.normal(size=(*shape, len(wrong))) + 0.3 * wrong
        values[:, place, *map(slice, shape)] = np.moveaxis(own, -1, 0)
    return values


@pytest.fixture(scope="module")
def store(trained_store, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("irregular"), Snapshot.open(trained_store)
    capture = CaptureRecipe(components=[*MODEL["shapes"]], positions=POSITIONS, layers=range(5))
    manifest = Manifest.describe(
        source.manifest.recipe.model_copy(update={"capture": capture}),
        model=source.manifest.model.model_copy(update=MODEL),
        samples_schema={},
        default_labels="given",
    )
    create_store(files := files_at(folder), manifest)
    rows = source.labelled("given").collect()
    (shard,) = claim_shards(files, manifest, lambda commits: rows, len(rows))
    wrong = shard.rows["hallucinated"].to_numpy()
    by_token = wrong.repeat(shard.rows["response_ids"].list.len().to_numpy())
    arrays = {
        name: made_up(manifest.model, name, layers, by_token if "tokens" in name else wrong)
        for name, layers in manifest.arrays.items()
    }
    write_shard(files, shard.number, shard.rows, arrays)
    shutil.copytree(trained_store / "labels", folder / "labels")
    train_probes(folder, probe=KINDS, c_values=[0.1], epochs=1, learning_rate=0.01, workers=1)
    return folder


def test_there_is_a_probe_for_each_real_head_and_none_for_padding(store):
    probes = open_store(store).sql("from probes where component = 'attention' and kind <> 'clap'")
    real = [(layer, head) for layer, (n_heads, _) in HEADS.items() for head in range(n_heads)]
    arrays = probes.sort("layer", "head").partition_by("kind", "position")
    assert len(arrays) == 3 * 2 + 1  # Three kinds at two positions, and CCS.
    assert all(each.select("layer", "head").rows() == real for each in arrays)


@pytest.mark.parametrize("site", [("attention", 1, 2), ("attention", 4, 1), ("residual", 4, None)])
def test_a_probe_is_scikit_learns_on_the_layers_own_features(store, site):
    (component, layer, head), opened = site, open_store(store)
    features, rows = opened.activations(component, "last", layer, head), opened.samples()
    is_train = (rows["split"] == "train").to_numpy()
    plain = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-8))
    plain.fit(features[is_train], rows["hallucinated"].filter(is_train))
    name = f"linear/{component}/last/{layer}/{head}".removesuffix("/None")
    expected = expit(plain.decision_function(features))
    np.testing.assert_allclose(saved_scores(opened, name), expected, atol=5e-3)


def test_no_weight_belongs_to_padding(store):
    snapshot = Snapshot.open(store)
    run = finished_run(snapshot.files, None)
    for number in run.block_numbers(kind="linear", component="attention"):
        layers = run.spec.blocks[number].layers
        assert run.weights(number)["direction"].shape == (len(layers), *HEADS[layers[0]])
    # CLAP's layers share one projection, so it reads padding, which its gain takes out.
    (number,) = run.block_numbers(kind="clap", component="attention", position="last")
    is_real = snapshot.read("attention", "last", list(HEADS)).any(0).reshape(3, -1)
    np.testing.assert_array_equal(run.weights(number)["gain"][0] != 0, is_real)


def test_saved_probes_give_the_runs_figures_on_a_copy(store, tmp_path):
    own = evaluate_probes(store)
    applied = evaluate_probes(store, on=shutil.copytree(store, tmp_path / "copy"))
    assert {*KINDS, "fused", "fused-early", "LP", "MV"} <= set(own.methods["method"])
    np.testing.assert_allclose(applied.probes["auroc"], own.probes["auroc"], atol=1e-6)
    np.testing.assert_allclose(applied.methods["brier"], own.methods["brier"], atol=1e-5)
    blocks = {block.title: block for block in Section.of("", own).blocks}
    titles = "Layers, by component and position", "Attention heads"
    curves, heads = (blocks[title].spec["datasets"]["rows"] for title in titles)
    assert {row["layer"] for row in curves if row["component"] == "attention"} == set(HEADS)
    assert len(heads) == 2 * 7


@pytest.mark.parametrize("method", ["fused", "ccs", "clap"])
def test_a_detector_scores_the_engines_arrays_as_its_run_did(store, tmp_path, method):
    """The engine captures every component at every layer that any probe reads."""
    snapshot = Snapshot.open(store)
    export_detector(snapshot, str(tmp_path), method=method)
    saved = SavedDetector.read(tmp_path)
    scorer = Scorer.of(saved.manifest.rule, saved.probes)
    capture, rows = scorer.capture, snapshot.samples.collect().with_row_index()
    rows = rows.filter(split="validation")
    activations = {
        array: snapshot.read(*array, held, rows=rows["index"].to_numpy())
        for array, layers in snapshot.arrays.items()
        if array.position in capture.positions
        and (held := [layer for layer in layers if layer in capture.layers])
    }
    answers = [
        Answer(ids=ids, logprobs=logprobs, entropies=entropies)
        for ids, logprobs, entropies in rows[
            "response_ids", "token_logprobs", "token_entropies"
        ].rows()
    ]
    scores = scorer.rule.scores(scorer.values(activations, capture.layers, answers))
    np.testing.assert_allclose(scores, saved.validation["scores"], atol=1e-5)


def test_iti_shifts_real_heads_at_their_own_size(store):
    snapshot, opened = Snapshot.open(store), open_store(store)
    run, is_train = finished_run(snapshot.files, None), pl.col("split") == "train"
    shifts, wrong = head_shifts(snapshot, run, 7), opened.samples(is_train)["hallucinated"]
    assert {layer: shift.shape for layer, shift in shifts.items()} == HEADS
    for layer, shift in shifts.items():
        values = opened.activations("attention", "last", layer, where=is_train)
        np.testing.assert_allclose(shift, shift_towards_right(values, wrong.to_numpy()), rtol=1e-5)
    with pytest.raises(StoreError, match="has 7 probes of attention heads"):
        head_shifts(snapshot, run, 8)


def test_a_range_of_layers_may_span_some_without_the_component(store):
    config = TrainConfig.parse({"components": "attention", "positions": "last", "layers": "0-3"})
    blocks = plan_blocks(Snapshot.open(store).manifest, config)
    assert [block.layers for block in blocks if block.kind == "linear"] == [(1,), (3,)]


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        ({"components": "mlp"}, "no 'mlp' to probe, because its blocks have none; choose from"),
        ({"components": "attention", "layers": [0, 2]}, "no 'attention' at layers 0,2; .* 1,3-4"),
    ],
)
def test_what_the_model_lacks_is_refused_by_name(store, sites, message):
    with pytest.raises(ConfigError, match=message):
        train_probes(store, **sites)

"""Training before and after `capture` adds sites to a store."""

import shutil

import numpy as np
import pytest

from probestack import Detector, open_store
from probestack.cluster.factory import open_cluster
from probestack.config.cluster import ClusterConfig
from probestack.config.train import TrainConfig
from probestack.detector.export import export_detector
from probestack.errors import ConfigError
from probestack.evaluate import evaluate_probes
from probestack.store.runs import find_run
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes, worker
from probestack.train.sweep import train_run
from tests.support.stores import capture_here, contents, extract_here, labelled_questions

QUICK = {"c_values": [0.1], "workers": 1}


@pytest.fixture(scope="module")
def stores(tiny_model, tmp_path_factory):
    """A store with a run, and a copy that has since gained arrays with layers of their own."""
    folder = tmp_path_factory.mktemp("added")
    sites = {"components": ["mlp"], "positions": ["last"], "layers": [0, 1]}
    extract_here(tiny_model, labelled_questions(120), folder / "before", 64, **sites)
    train_probes(folder / "before", name="early", **QUICK)
    grown = shutil.copytree(folder / "before", folder / "after")
    capture_here(grown, components=["attention"], positions=["last", "contrast"], layers=[2])
    return folder / "before", grown


@pytest.fixture
def grown(stores, tmp_path):
    return shutil.copytree(stores[1], tmp_path / "grown")


def probes_of(store, run):
    return open_store(store).sql(f"select * exclude run from probes where run = '{run}'")


def test_an_earlier_run_evaluates_and_exports_as_it_did(stores, tmp_path):
    before, after = stores
    assert evaluate_probes(after).methods.equals(evaluate_probes(before).methods)
    for store in stores:
        export_detector(Snapshot.open(store), str(tmp_path / store.name))
    assert [*contents(tmp_path / "before").values()] == [*contents(tmp_path / "after").values()]


def test_training_again_trains_only_the_added_sites_and_equals_a_fresh_run(
    grown, tmp_path, monkeypatch
):
    fresh = shutil.copytree(grown, tmp_path / "fresh")
    shutil.rmtree(fresh / "probes")
    expected = train_probes(fresh, **QUICK)
    trained, train_layers = [], worker._train_layers

    def recorded(opened, block, estimator):
        trained.append((str(block.array), block.layers))
        return train_layers(opened, block, estimator)

    monkeypatch.setattr(worker, "_train_layers", recorded)
    assert train_probes(grown, **QUICK) == expected
    assert trained == [("attention/last", (2,))]
    assert probes_of(grown, expected).equals(probes_of(fresh, expected))
    found, plain = (find_run(Snapshot.open(each).files, expected) for each in (grown, fresh))
    assert found.predictions().equals(plain.predictions())
    assert evaluate_probes(grown).sites["component"].to_list() == ["mlp", "attention"]


def test_a_detector_reads_sites_that_were_added(grown, tiny_model, tmp_path):
    run = train_probes(grown, probe="ccs", epochs=3, workers=1)
    manifest = export_detector(Snapshot.open(grown), str(tmp_path / "detector"), method="ccs")
    assert manifest.recipe.capture.positions == ("last", "contrast_yes", "contrast_no")
    store, name = open_store(grown), manifest.rule.inputs[0]
    site = "concat_ws('/', kind, component, position, layer, head)"
    rows = store.sql(
        "select question, response, score from samples join predictions using (id) "
        f"where run = '{run}' and {site} = '{name}' limit 5"
    )
    detector = Detector.load(tmp_path / "detector", model=tiny_model)
    np.testing.assert_allclose(
        detector.score(*rows["question", "response"]), rows["score"], atol=5e-3
    )


def test_a_named_run_keeps_its_sites_and_an_experiments_run_grows(grown, capsys):
    next(grown.glob("probes/early/00001.json")).unlink()
    assert train_probes(grown, name="early", **QUICK) == "early"
    assert "keeps the sites that it began with" in capsys.readouterr().err
    assert set(evaluate_probes(grown, name="early").probes["component"]) == {"mlp"}

    config = TrainConfig(name="early", c_values=[0.1])
    with open_cluster(ClusterConfig(workers=1)) as cluster:
        name = train_run([Snapshot.open(grown)], config, cluster, may_grow=True)
    assert name.startswith("early-")
    assert set(evaluate_probes(grown, name=name).probes["component"]) == {"mlp", "attention"}


def test_a_run_that_was_interrupted_before_the_capture_is_finished_too(stores, grown):
    for block in grown.glob("probes/early/0*.json"):
        block.unlink()
    assert train_probes(grown, **QUICK) != "early"
    assert probes_of(grown, "early").equals(probes_of(stores[0], "early"))


def test_sites_that_only_some_shards_have_are_not_probed(grown, capsys):
    capture_here(grown, only=[0], components=["residual"], positions=["last"])
    with pytest.raises(ConfigError, match="component 'residual' is not captured"):
        train_probes(grown, components="residual")
    assert "1 of the 2 shards still lack residual/last" in capsys.readouterr().err


def test_a_combination_that_no_array_has_is_refused_with_those_there_are(grown):
    with pytest.raises(
        ConfigError, match=r"No 'mlp' is captured at layer 2; .*mlp/last at layers 0-1"
    ):
        train_probes(grown, components="mlp", layers=[2])

"""Helper models on real Dask workers, against the same models in the calling process."""

import shutil
from unittest.mock import Mock

import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from transformers import AutoConfig, AutoModelForSequenceClassification

from probestack import label_store, open_store
from probestack.cluster.factory import open_cluster
from probestack.config.cluster import ClusterConfig
from probestack.config.labels import UncertaintyConfig
from probestack.flows import run_experiment
from probestack.labels.judge import LocalJudge
from probestack.models.pair_classifier import PairClassifier
from probestack.store.snapshot import Snapshot
from probestack.uncertainty.scoring import score_store
from tests.support.stores import contents, extract_here, questions
from tests.support.tiny import COMMON, tiny_tokenizer

SAMPLING = {"samples": 3, "components": ["residual"], "positions": ["last"], "layers": [0]}


def save_classifier(folder, *classes):
    names = dict(enumerate(classes))
    config = AutoConfig.for_model("roberta", **COMMON, id2label=names, initializer_range=0.4)
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def helpers(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("helpers")
    return {
        "nli_model": save_classifier(folder / "nli", "entailment", "neutral", "contradiction"),
        "similarity_model": save_classifier(folder / "similarity", "similar"),
        "judge_model": str(tiny_model),
    }


@pytest.fixture(scope="module")
def sampled(tmp_path_factory, tiny_model):
    store = tmp_path_factory.mktemp("sampled") / "store"
    extract_here(tiny_model, questions(12), store, shots=0, **SAMPLING)
    return store


def forbid_models_here(monkeypatch):
    refuse = Mock(side_effect=AssertionError("the driver ran a helper model"))
    monkeypatch.setattr(PairClassifier, "logits", refuse)
    monkeypatch.setattr(LocalJudge, "__call__", refuse)


def assert_same(query, store, expected_store):
    found, expected = (open_store(each).sql(query) for each in (store, expected_store))
    assert len(expected.drop("id").unique()) > 2
    assert_frame_equal(found, expected, abs_tol=1e-4)


def test_scores_on_workers_equal_those_made_here(
    sampled, helpers, scheduler, tmp_path, monkeypatch
):
    monkeypatch.setattr("probestack.uncertainty.helpers._PAIRS_AT_ONCE", 16)
    here, there = (shutil.copytree(sampled, tmp_path / name) for name in ("here", "there"))
    config = UncertaintyConfig(**helpers | {"judge_model": None})
    score_store(Snapshot.open(here), config)
    forbid_models_here(monkeypatch)
    with open_cluster(ClusterConfig(scheduler=scheduler)) as cluster:
        score_store(Snapshot.open(there), config, cluster)
    assert_same("select name, id, score, helper_passes from scores order by all", there, here)


@pytest.mark.parametrize("labeller", ["nli", "judge"])
def test_verdicts_on_workers_equal_those_made_here(
    sampled, helpers, scheduler, tmp_path, monkeypatch, labeller
):
    monkeypatch.setattr("probestack.labels.label_sets._ANSWERS_AT_ONCE", 3)
    here, there = (shutil.copytree(sampled, tmp_path / name) for name in ("here", "there"))
    label_store(here, labeller, model=helpers[f"{labeller}_model"])
    forbid_models_here(monkeypatch)
    label_store(there, labeller, model=helpers[f"{labeller}_model"], scheduler=scheduler)
    columns = "id, draw, hallucinated, score, raw"
    assert_same(f"select {columns} from labels where name = '{labeller}' order by all", there, here)


def test_labelling_resumes_and_a_finished_store_needs_no_worker(
    sampled, helpers, tmp_path, monkeypatch
):
    monkeypatch.setattr("probestack.labels.label_sets._ANSWERS_AT_ONCE", 4)
    store, logits, read = shutil.copytree(sampled, tmp_path / "store"), PairClassifier.logits, []

    def fail_at_the_third_batch(self, pairs):
        read.append(pairs)
        if len(read) == 3:
            raise OSError("the worker failed")
        return logits(self, pairs)

    monkeypatch.setattr(PairClassifier, "logits", fail_at_the_third_batch)
    with pytest.raises(OSError, match="the worker failed"):
        label_store(store, "nli", model=helpers["nli_model"])
    label_store(store, "nli", model=helpers["nli_model"])
    assert read[3:] == [read[2]]

    before = contents(store)
    monkeypatch.setattr("probestack.cluster.dask.DaskCluster.workers", None)
    label_store(store, "nli", model=helpers["nli_model"], scheduler="local")
    assert contents(store) == before


def test_an_experiment_labels_and_scores_on_its_workers(dask_experiment, helpers, monkeypatch):
    forbid_models_here(monkeypatch)
    nli = helpers["nli_model"]
    rows = questions(4).with_columns(split=pl.lit("test"))
    data = {"path": rows, "labeller": "nli", "labeller_model": nli, "splits": "test"}
    changes = {
        "extract": SAMPLING | {"dtype": "float32", "shots": 0, "max_new_tokens": 4},
        "data": {"sums": data},
        "uncertainty": {"nli_model": nli},
    }
    run_experiment(dask_experiment | changes)
    store = open_store(dask_experiment["out"] / "tiny-llama/sums")
    assert len(store.sql("from labels where name = 'nli'")) == 4
    assert len(store.sql("from scores where name = 'semantic-entropy'")) == 4

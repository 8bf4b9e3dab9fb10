"""Empty splits, extreme settings and wrong types get a result or an error that names the cause."""

import shutil

import polars as pl
import pytest
import torch

from probestack import ProbestackError
from probestack.errors import ConfigError, DataError
from probestack.evaluate import evaluate_probes
from probestack.store.runs import all_runs
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.stores import extract_here, labelled_questions

SMALL = {"components": ["residual"], "positions": ["last"], "layers": [0], "shots": 0}
ROWS = labelled_questions(60)


@pytest.fixture(scope="module")
def small_store(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("small")
    extract_here(tiny_model, ROWS, folder, **SMALL | {"positions": ["last", "contrast"]})
    return folder


@pytest.fixture
def store(small_store, tmp_path):
    return shutil.copytree(small_store, tmp_path / "store")


def in_splits(rows, *splits):
    return pl.concat(rows.with_columns(pl.col("id") + s, split=pl.lit(s)) for s in splits)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (
            ROWS.with_columns(question=pl.lit("Same?")),
            {},
            "validation split is empty.*1 distinct question.*repeats of a question stay in one",
        ),
        (ROWS, {"reading": {"validation_share": 0}}, "validation split is empty.*_share` is above"),
        (ROWS, {"splits": ["validation", "test"]}, "train split is empty.*`splits`"),
        (ROWS, {"splits": ["test"]}, "validation split is empty.*train split is empty too"),
        (in_splits(ROWS, "train", "validation"), {}, "train split is empty.*also in a later split"),
    ],
)
def test_an_empty_split_is_explained(tiny_model, tmp_path, rows, settings, message):
    extract_here(tiny_model, rows, tmp_path, **SMALL, **settings)
    with pytest.raises(DataError, match=message) as caught:
        train_probes(tmp_path, workers=1)
    assert "verdict" not in str(caught.value)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("split <> 'train'", "train split is empty, because none of its rows meets the condition"),
        ("false", "every split is empty; change --where"),
    ],
)
def test_a_condition_that_empties_a_split_is_named(store, where, message):
    with pytest.raises(DataError, match=message):
        train_probes(store, where=where, workers=1)


def test_an_empty_test_split_is_trained_and_explained(tiny_model, tmp_path, capsys):
    extract_here(tiny_model, ROWS, tmp_path, reading={"test_share": 0}, **SMALL)
    train_probes(tmp_path, workers=1)
    assert "the test split is empty" in capsys.readouterr().err
    with pytest.raises(DataError, match=r"test split is empty.*`test_share`"):
        evaluate_probes(tmp_path)
    with pytest.raises(DataError, match="its test split is empty"):
        evaluate_probes(tmp_path, on=tmp_path)


def test_extreme_values_of_c_give_finite_scores_or_are_refused(store, monkeypatch):
    monkeypatch.setattr("probestack.train.solvers.logistic._MAX_ITERATIONS", 60)
    with pytest.raises(ConfigError, match="c_values"):
        train_probes(store, c_values=1e-300, workers=1)
    for c in 1e-38, 1e30:
        train_probes(store, c_values=c, workers=1)
        assert evaluate_probes(store).methods["brier"].is_finite().all()


@pytest.mark.parametrize("kind", ["saplma", "ccs", "clap"])
def test_probes_that_diverge_are_not_stored(store, kind):
    with pytest.raises(ConfigError, match="diverged"):
        train_probes(store, probe=kind, learning_rate=1e30, epochs=2, workers=1)
    (run,) = all_runs(Snapshot.open(store).files)
    assert run.open_blocks()
    assert run.predictions()["scores"].list.eval(pl.element().is_finite()).list.all().all()


@pytest.mark.parametrize("seed", [-1, 2**63 - 1])
def test_any_seed_serves_every_kind(store, seed):
    kinds = "saplma,ccs,sklearn.tree.DecisionTreeClassifier"
    train_probes(store, probe=kinds, epochs=1, seed=seed, workers=1)
    (run,) = all_runs(Snapshot.open(store).files)
    assert run.metrics()["test_auroc"].is_finite().all()


@pytest.mark.parametrize("wrong", [{"path": "x"}, torch.nn.Linear(1, 1), b"x", 7])
def test_wrong_types_are_refused(store, wrong):
    calls = [lambda: train_probes(wrong), lambda: train_probes([store, wrong])]
    calls += [lambda: evaluate_probes(wrong), lambda: evaluate_probes(store, on=wrong)]
    for call in calls:
        with pytest.raises(ProbestackError, match="Expected"):
            call()
    for argument in "name", "labels", "by":
        with pytest.raises(ProbestackError, match=f"`{argument}` as text"):
            evaluate_probes(store, **{argument: wrong})


def test_a_name_for_training_must_be_text(store):
    with pytest.raises(ConfigError, match="'name'"):
        train_probes(store, name={"a": 1})

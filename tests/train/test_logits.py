"""Probabilities that saturate tie, so everything is ranked by the logit beside them."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.naive_bayes import GaussianNB

from probestack import Detector, open_store
from probestack.detector.export import export_detector
from probestack.evaluate import evaluate_probes
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.features import probe_names
from probestack.methods.networks import ccs_logits
from probestack.methods.rules import DecisionRule
from probestack.methods.scoring import Scorer
from probestack.sites import ArrayName
from probestack.store.run_choice import finished_run
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from probestack.train.solvers import estimators
from probestack.train.solvers.base import FitOptions, LabelledFeatures
from tests.support.stores import extract_here, questions, relabel

LAST_LAYER = "linear/residual/last/2"
RELEASE_1 = Path(__file__).parents[1] / "detector/format_1"


@pytest.fixture(scope="module")
def saturated(tmp_path_factory, tiny_model):
    """Probes with hardly any penalty that separate few training rows, and so are overconfident."""
    folder = tmp_path_factory.mktemp("saturated")
    store, splits = folder / "store", ["train", *["validation", "test"] * 2] * 32
    rows = questions(160).with_columns(split=pl.Series(splits))
    extract_here(tiny_model, rows, store, shots=0, components=["residual"], positions=["last"])
    noise = pl.Series(np.random.default_rng(0).random(160) < 0.5)
    relabel(store, "noise", lambda rows: rows.with_columns(hallucinated=noise))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("probestack.train.solvers.logistic._MAX_ITERATIONS", 150)
        train_probes(store, labels="noise", c_values=1e9, workers=1)
    run = finished_run(Snapshot.open(store).files, None)
    predictions = run.predictions()
    logits = dict(zip(probe_names(predictions), predictions["logits"], strict=True))
    export_detector(Snapshot.open(store), str(folder / "detector"), method="LP")
    rows = run.rows.with_columns(**logits, question=rows["question"], topic=rows["topic"])
    return SimpleNamespace(store=store, run=run, rows=rows, detector=folder / "detector")


def test_every_probe_stores_its_logits_and_its_auroc_is_theirs(saturated):
    test, run = saturated.rows.filter(split="test"), saturated.run
    for scores, logits in run.predictions()["scores", "logits"].iter_rows():
        np.testing.assert_allclose(scores, expit(logits), atol=1e-6)
    assert (expit(test[LAST_LAYER].to_numpy()) == 1).sum() > 5
    expected = [roc_auc_score(test["hallucinated"], test[n]) for n in probe_names(run.metrics())]
    np.testing.assert_allclose(run.metrics()["test_auroc"], expected)


def test_an_evaluation_ranks_by_logit_here_and_on_another_store(saturated, tmp_path):
    test, here = saturated.rows.filter(split="test"), evaluate_probes(saturated.store, by="topic")
    layers = test.select("^linear.*$").to_numpy()
    expected = {
        "LP": test[LAST_LAYER].to_numpy(),
        "MC": np.array([max(row, key=abs) for row in layers]),
        "fused": test["fused"].to_numpy(),
    }
    labels, copy = test["hallucinated"].to_numpy(), shutil.copytree(saturated.store, tmp_path / "a")
    for evaluation in here, evaluate_probes(saturated.store, on=copy):
        for name, logits in expected.items():
            found = evaluation.methods.row(by_predicate=pl.col("method") == name, named=True)
            assert found["auroc"] == pytest.approx(roc_auc_score(labels, logits))
            assert found["auprc"] == pytest.approx(average_precision_score(labels, logits))
            risks = labels[logits.argsort()].cumsum() / np.arange(1, len(labels) + 1)
            assert found["mean_risk"] == pytest.approx(risks.mean())
    probe = here.probes.filter(kind="linear", layer=2)["auroc"].item()
    assert probe == pytest.approx(roc_auc_score(labels, expected["LP"]))
    odd = test.filter(topic="odd")
    by_topic = here.breakdown.filter(method="LP", value="odd")["auroc"].item()
    assert by_topic == pytest.approx(roc_auc_score(odd["hallucinated"], odd[LAST_LAYER]))


def test_abstention_cuts_among_answers_whose_probabilities_are_all_one(saturated):
    rows = saturated.rows.filter(split="validation").sort(LAST_LAYER)
    risks = rows["hallucinated"].cum_sum().to_numpy() / np.arange(1, len(rows) + 1)
    is_one = expit(rows[LAST_LAYER].to_numpy()) == 1
    cuts = [n for n in range(len(rows) - 1) if is_one[n] and risks[n] < risks[n + 1 :].min()]
    detector = Detector.load(saturated.detector)
    found = detector.ask(rows["question"], max_error=risks[cuts[0]] + 1e-9)
    assert found["abstained"].to_list() == [n > cuts[0] for n in range(len(rows))]


def test_reranking_tells_apart_answers_whose_probabilities_are_all_one(saturated):
    saved = SavedDetector.read(saturated.detector)
    states = open_store(saturated.store).activations("residual", "last", [2])
    answers = [SimpleNamespace(logprobs=[], entropies=[])] * len(states)
    scorer = Scorer.of(saved.manifest.rule, saved.probes)
    found = scorer.scores({ArrayName("residual", "last"): states}, [2], answers)
    np.testing.assert_allclose(found, saturated.rows[LAST_LAYER], atol=0.05)


def test_a_stack_keeps_the_order_of_saturated_inputs_and_of_its_own_saturated_scores():
    rule = DecisionRule(description="", inputs=("a",), combine="stack", weights=(4.0,))
    values = {"a": np.ones(3, np.float32), "a:logit": np.array([20, 50, 900], np.float32)}
    assert rule.scores(values).tolist() == [1, 1, 1]
    assert (np.diff(rule.ranking(values)) > 0).all()


def test_ccs_does_not_saturate():
    weights = {"direction": torch.ones(1, 1), "bias": torch.zeros(1)}
    weights |= {"mean": torch.zeros(1, 2), "gain": torch.ones(1, 2)}
    logits = torch.tensor([-90.0, -20, 1, 20, 90])
    found = ccs_logits(weights, torch.stack([logits, -logits], 1)[None])
    np.testing.assert_allclose(found[0], logits)


@pytest.mark.parametrize("estimator", [LogisticRegression(), GaussianNB()])
def test_a_classifier_does_not_saturate(estimator):
    labels = torch.arange(40.0) % 2
    rows = LabelledFeatures((labels + torch.linspace(0, 0.5, 40))[None, :, None], labels)
    fitted = estimators.fit(rows, rows, FitOptions(estimator=estimator))
    assert (fitted.logits(torch.tensor([[[10.0], [20], [40]]])).diff() > 1).all()


@pytest.mark.parametrize("lost", [["00001", "00004", "00005"], ["00004", "00005"]])
def test_a_half_trained_release_1_run_resumes_and_evaluates(tmp_path, lost):
    store = shutil.copytree(RELEASE_1, tmp_path / "copy") / "store"
    run, before = finished_run(Snapshot.open(store).files, None), evaluate_probes(store).methods
    for number in lost:
        (store / run.folder / f"{number}.json").unlink()
    assert train_probes(store, name=run.name, workers=1) == run.name
    has_logits = run.predictions()["logits"].is_not_null()
    assert 0 < has_logits.sum() < len(has_logits)
    np.testing.assert_allclose(evaluate_probes(store).methods["auroc"], before["auroc"])
    export_detector(Snapshot.open(store), str(tmp_path / "detector"))
    found, released = (Detector.load(f / "detector") for f in (tmp_path, RELEASE_1))
    assert found.score("Why?", "ab") == pytest.approx(released.score("Why?", "ab"), abs=0.01)

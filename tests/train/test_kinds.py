"""Every kind of probe, from a store to its table and to another store."""

import numpy as np
import polars as pl
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from probestack import Detector, ProbestackWarning, open_store
from probestack.config.train import TrainConfig
from probestack.detector.export import export_detector
from probestack.errors import ConfigError
from probestack.evaluate import evaluate_probes
from probestack.store.reader import snapshot_of
from probestack.train import train_probes
from probestack.train.kinds import describe_estimator, resolve_kinds
from tests.support.plain import load_plain, plain_pass
from tests.support.stores import contents, extract_here, labelled_questions, saved_scores
from tests.support.tiny import tiny_tokenizer

SAVED_KINDS = ["mass-mean", "saplma", "ccs", "clap"]


@pytest.fixture(scope="module")
def store(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("kinds")
    sites = {"positions": ("last", "contrast"), "components": ("residual", "attention")}
    extract_here(tiny_model, labelled_questions(160), folder, **sites)
    probe = [",".join([*SAVED_KINDS, "sklearn.svm.SVC(C=3, kernel='rbf')"])]
    probe.append(RandomForestClassifier(n_estimators=3))
    train_probes(folder, probe=probe, epochs=3, learning_rate=1e-3, workers=1)
    return open_store(folder)


def test_contrast_pairs_are_the_states_after_a_yes_and_a_no(store, tiny_model):
    model, rows = load_plain(tiny_model), store.samples()[:4]
    for word in "Yes", "No":
        ending = tiny_tokenizer().encode(f"\nIs that correct? {word}", add_special_tokens=False)
        found = store.activations("attention", f"contrast_{word.lower()}")
        for row, (prompt, answer) in enumerate(rows["prompt_ids", "response_ids"].iter_rows()):
            expected = plain_pass(model, prompt, answer + ending)[0]["attention", "last"]
            np.testing.assert_allclose(found[row], expected, rtol=2e-3, atol=2e-3)


def test_each_kind_has_its_probes_and_its_row_among_the_methods(store):
    counts = dict(store.sql("select kind, count(*) from probes group by 1").iter_rows())
    at_each_site = ["mass-mean", "saplma", "ccs", "SVC", "RandomForestClassifier"]
    assert counts == dict.fromkeys(at_each_site, 15) | {
        "clap": 2,
        "linear": 1,
    }
    evaluation = evaluate_probes(store)
    assert {*at_each_site, "clap", "MA"} <= set(evaluation.methods["method"])
    assert "all layers" in str(evaluation)


def test_an_estimator_gives_what_it_gives_by_itself(store):
    samples, features = store.samples(), store.activations("attention", "last", layer=1, head=2)
    train, test = (samples["split"] == split for split in ("train", "test"))
    plain = make_pipeline(StandardScaler(), SVC(C=3))
    plain.fit(features[train], samples["hallucinated"].filter(train))
    expected = roc_auc_score(
        samples["hallucinated"].filter(test), plain.decision_function(features[test])
    )
    found = store.sql("select test_auroc from probes where (kind, layer, head) = ('SVC', 1, 2)")
    assert found.item() == pytest.approx(expected)


def test_saved_weights_give_the_saved_scores_and_estimators_are_left_out(store):
    with pytest.warns(ProbestackWarning, match="and so SVC, RandomForestClassifier"):
        applied = evaluate_probes(store, on=store).probes
    expected = evaluate_probes(store).probes.filter(pl.col("kind").is_in([*SAVED_KINDS, "linear"]))
    np.testing.assert_allclose(applied["auroc"], expected["auroc"], atol=0.01)


@pytest.mark.parametrize("kind", SAVED_KINDS)
def test_each_kind_works_as_a_live_detector(store, tmp_path, kind):
    rule = export_detector(snapshot_of(store), str(tmp_path), method=kind).rule
    rows = store.samples()[:20]
    found = Detector.load(tmp_path).score(rows["question"], rows["response"])
    np.testing.assert_allclose(found, saved_scores(store, rule.inputs[0])[:20], atol=2e-3)


def test_an_estimator_cannot_be_exported(store, tmp_path):
    with pytest.raises(ConfigError, match="only a pickle could save"):
        export_detector(snapshot_of(store), str(tmp_path), method="svc")
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        ("ccs", "needs the position 'contrast'"),
        ("sklearn.svm.SVX", "Cannot make the probe"),
        ("sklearn.svm.SVC(3)", "name=value"),
        ("sklearn.svm.SVC(C=len('ab'))", "Cannot make the probe"),
        ("sklearn.svm.SVC(colour=1)", "colour"),
        ("collections.Counter(a=1)", "not a scikit-learn estimator"),
        ("sklearn.linear_model.Ridge", "predict_proba or decision_function"),
        (SVC, "not an instance"),
        ([SVC(), SVC(C=2)], "Two probes would be named SVC"),
    ],
)
def test_a_probe_that_cannot_be_made_is_refused(trained_store, probe, message):
    with pytest.raises(ConfigError, match=message):
        train_probes(trained_store, probe=probe)


def test_an_estimator_that_cannot_be_fitted_is_named(store_copy):
    with pytest.raises(ConfigError, match=r"SVC cannot be fitted.*'C' parameter"):
        train_probes(store_copy, probe=SVC(C=-1), layers=0, components="mlp", workers=1)


def test_estimators_are_joined_by_commas_and_described_without_addresses():
    joined = (
        "sklearn.svm.SVC(C=3, tol=1), sklearn.neural_network.MLPClassifier(hidden_layer_sizes=(2,))"
    )
    assert list(resolve_kinds(TrainConfig(probe=joined).probe)) == ["SVC", "MLPClassifier"]
    assert describe_estimator(SVC(kernel=lambda: 0)) == describe_estimator(SVC(kernel=lambda: 0))

"""The fused detectors, against scikit-learn alone."""

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probestack import open_store
from probestack.data.splits import assign_folds
from probestack.evaluate.evaluation import evaluate_probes, run_under_test
from probestack.methods.rules import answer_scores
from probestack.train.solvers import linear
from probestack.train.solvers.base import FitOptions, LabelledFeatures
from tests.support.stores import saved_scores


def out_of_fold(features, labels, folds, c):
    scaled, logits = StandardScaler().fit_transform(features), np.empty(len(labels))
    for fold in set(folds):
        fitted = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-8)
        fitted.fit(scaled[folds != fold], labels[folds != fold])
        logits[folds == fold] = fitted.decision_function(scaled[folds == fold])
    return logits


def fit_in_folds(features, labels, folds):
    rows, masks = LabelledFeatures(features, labels), torch.tensor(folds == np.arange(4)[:, None])
    return linear.fit(rows, rows, FitOptions(c_values=(0.1,), folds=masks)).out_of_fold


@pytest.mark.parametrize("width", [8, 200])
def test_a_folds_scores_come_from_the_other_folds_labels_alone(width):
    features = torch.randn(3, 160, width, generator=torch.Generator().manual_seed(0))
    labels, folds = (features[0, :, 0] + features[1, :, 1] > 0.5).float(), np.arange(160) % 4
    found = fit_in_folds(features, labels, folds)
    for site in range(3):
        expected = out_of_fold(features[site].double(), labels.numpy(), folds, 0.1)
        np.testing.assert_allclose(found[site], expected, atol=0.05)
    flipped = fit_in_folds(
        features, torch.where(torch.tensor(folds == 2), 1 - labels, labels), folds
    )
    np.testing.assert_allclose(flipped[:, folds == 2], found[:, folds == 2], atol=0.05)


def test_the_repeats_of_a_question_share_a_fold():
    groups = pl.Series([f"question {number % 50}" for number in range(200)])
    folds = assign_folds(groups, 4, seed=0).reshape(4, 50)
    assert (folds == folds[0]).all()
    assert set(folds[0]) == {0, 1, 2, 3}


def plain_fused(store, kind):
    samples = store.samples()
    labels = samples["hallucinated"].to_numpy()
    train, validation = ((samples["split"] == s).to_numpy() for s in ("train", "validation"))
    folds = assign_folds(samples.filter(train)["group"], 4, seed=0)
    early = "and position = 'prompt_last'" if kind == "fused-early" else ""
    probes = store.sql(f"from probes where kind = 'linear' and position not like 'token%' {early}")
    columns = []
    for _, pool in probes.group_by("component", "position"):
        members = []
        for *site, c in pool["component", "position", "layer", "head", "c"].iter_rows():
            features = store.activations(*site).astype(float)
            whole = make_pipeline(StandardScaler(), LogisticRegression(C=c, tol=1e-8))
            seen = whole.fit(features[train], labels[train]).decision_function(features)
            members.append((out_of_fold(features[train], labels[train], folds, c), seen))
        members.sort(key=lambda pair: log_loss(labels[train], 1 / (1 + np.exp(-pair[0]))))
        best = members[: max(1, round(len(members) / 10))]
        columns.append([np.mean(part, axis=0) for part in zip(*best, strict=True)])
    if kind == "fused":
        scores = [s for name, s in answer_scores(samples).items() if "probability" not in name]
        columns += [(np.arcsinh(s[train]), np.arcsinh(s)) for s in scores]
    unseen, seen = (np.array(part).T for part in zip(*columns, strict=True))
    stack, platt = (make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8)) for _ in "12")
    raw = stack.fit(unseen, labels[train]).decision_function(seen)[:, None]
    return platt.fit(raw[validation], labels[validation]).decision_function(raw)


@pytest.mark.parametrize("kind", ["fused", "fused-early"])
def test_it_equals_a_plain_stack(trained_store, kind):
    store = open_store(trained_store)
    np.testing.assert_allclose(
        logit(saved_scores(store, kind)), plain_fused(store, kind), atol=0.05
    )


def test_the_early_detector_reads_the_prompt_alone(trained_store):
    inputs = run_under_test(evaluate_probes(trained_store)).rules["fused-early"].inputs
    assert {name.split("/")[2] for name in inputs} == {"prompt_last"}

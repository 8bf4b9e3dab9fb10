"""What the verdict claims, against figures that are computed plainly."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest, norm
from sklearn.metrics import roc_auc_score

from probestack import metrics, open_store
from probestack.config.experiment import DatasetConfig
from probestack.detector.export import export_detector
from probestack.evaluate.evaluation import Evaluation, evaluate_probes, run_under_test
from probestack.evaluate.measures import auroc_with_interval
from probestack.extract.labelling import preset_label_notes
from probestack.methods.rules import ANSWER_SCORES, at_rows
from probestack.store.snapshot import Snapshot
from tests.support.stores import relabel


@pytest.fixture(scope="module")
def evaluation(trained_store):
    return evaluate_probes(trained_store)


def resampled(evaluation, indices):
    """Return the run with these of its test rows, each as a question of its own."""
    tested = run_under_test(evaluation)
    rows = tested.held_out.rows[indices].with_columns(group=pl.int_range(pl.len()).cast(str))
    values = at_rows(tested.held_out.values, indices)
    return replace(tested, held_out=replace(tested.held_out, rows=rows, values=values))


def with_telling_entropy(tested, *parts):
    """Make `token-entropy` give away the labels of the validation rows, the test rows or both."""
    for part in parts:
        rows = getattr(tested, part)
        values = {**rows.values, "token-entropy": rows.labels * 1.0}
        tested = replace(tested, **{part: replace(rows, values=values)})
    return tested


@pytest.fixture(scope="module")
def large(evaluation):
    return resampled(evaluation, np.arange(len(run_under_test(evaluation).held_out.rows)).repeat(4))


def test_the_free_score_is_chosen_on_validation_rows_alone(large):
    validation, held_out = large.validation, large.held_out
    free = max(ANSWER_SCORES, key=lambda n: roc_auc_score(validation.labels, validation.values[n]))
    found = Evaluation(large)
    fused = found.methods.row(by_predicate=pl.col("method") == "fused", named=True)
    assert fused["free_score"] == free
    gain = fused["auroc"] - roc_auc_score(held_out.labels, held_out.values[free])
    assert 0 < fused["over_free_low"] < fused["over_free"] == pytest.approx(gain)
    assert f"It is better than {free} (" in str(found)
    assert "add nothing" not in str(found)
    assert Evaluation(with_telling_entropy(large, "held_out")).methods["free_score"][0] == free


def test_it_says_when_the_probes_add_nothing(large):
    said = " ".join(Evaluation(with_telling_entropy(large, "validation", "held_out")).verdict)
    assert "It is worse than token-entropy" in said
    assert "the probes add nothing; token-entropy alone has an AUROC of 1.000" in said


def test_a_perfect_score_on_a_few_rows_proves_little(evaluation):
    tested = run_under_test(evaluation)
    labels, ranking = tested.held_out.labels, tested.rules["fused"].ranking(tested.held_out.values)
    order = np.argsort(ranking)
    few = np.concatenate([order[~labels[order]][:4], order[labels[order]][-4:]])
    found = Evaluation(resampled(evaluation, few))
    fused = found.methods.filter(method="fused")
    assert (fused["auroc"].item(), fused["auroc_low"].item() < 0.7) == (1, True)
    said = " ".join(found.verdict)
    assert "only 4 of the test questions. That is too few" in said
    assert not any(claim in said for claim in ("is better", "trusts most", "off by"))


def test_intervals_on_few_rows_cover_the_truth():
    labels, true = np.arange(16) < 5, norm.cdf(2 / np.sqrt(2))
    scores = np.random.default_rng(0).normal(size=(300, 16)) + 2 * labels
    found = auroc_with_interval(scores, labels, np.arange(16))
    assert ((found["auroc_low"] <= true) & (true <= found["auroc_high"])).mean() > 0.93
    for count in 0, 3, 10:
        expected = binomtest(count, 10).proportion_ci(method="wilson")
        assert metrics.share_interval(count / 10, 10) == pytest.approx(expected, abs=1e-4)


def test_the_threshold_is_on_the_scale_of_the_probabilities(evaluation):
    tested, thresholds = (
        run_under_test(evaluation),
        dict(evaluation.methods["method", "threshold"].rows()),
    )
    for name in "fused", "MA", "MV":
        rule = tested.rules[name]
        scores = rule.scores(tested.held_out.values)
        assert (
            (rule.probabilities(scores) >= thresholds[name]) == (scores >= rule.threshold)
        ).all()
    assert f"at a probability of {thresholds['fused']:.3f} or more" in str(evaluation)


def test_a_threshold_near_one_is_not_rounded_to_one(evaluation):
    tested = run_under_test(evaluation)
    strict = tested.rules["fused"].model_copy(update={"threshold": 0.99972})
    found = Evaluation(replace(tested, rules=tested.rules | {"fused": strict}))
    assert "at a probability of 0.99972 or more" in " ".join(found.verdict)


def test_label_sets_that_disagree_are_counted_in_both_directions(store_copy, tmp_path, capsys):
    def flipping(n_right, n_wrong):
        count = pl.int_range(pl.len()).over("hallucinated")
        flipped = count < pl.when("hallucinated").then(n_wrong).otherwise(n_right)
        return lambda rows: rows.with_columns(pl.col("hallucinated") ^ flipped)

    relabel(store_copy, "close", flipping(1, 1))
    relabel(store_copy, "strict", flipping(30, 7))
    evaluation = evaluate_probes(store_copy)
    tested = run_under_test(evaluation)
    strict = tested.held_out.rows.select("id").join(
        open_store(store_copy).samples(labels="strict"), "id", maintain_order="left"
    )
    auroc = roc_auc_score(
        strict["hallucinated"], tested.rules["fused"].ranking(tested.held_out.values)
    )
    expected = (
        "Caution: the labels 'given' and 'strict' disagree on 37 of 240 answers: only 'given' "
        "calls 30 of them right, and only 'strict' the other 7. "
        f"By 'strict', the test AUROC is {auroc:.3f}."
    )
    export_detector(Snapshot.open(store_copy), str(tmp_path / "detector"))
    for said in evaluation.verdict, capsys.readouterr().err:
        assert expected in said
        assert "'close'" not in str(said)


def test_a_preset_says_what_its_labels_cost():
    (said,) = preset_label_notes(DatasetConfig(path="triviaqa"), "rouge1")
    assert "--labels match" in said
    assert not preset_label_notes(DatasetConfig(path="triviaqa", labeller="rouge1"), "rouge1")
    assert not preset_label_notes(DatasetConfig(path="strategyqa"), "yes_no")

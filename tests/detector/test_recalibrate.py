"""`recalibrate` against Platt scaling of the old detector's scores, and what it refuses."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, f1_score, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probestack import Detector
from probestack.cli import main
from probestack.data.splits import question_groups
from probestack.detector.export import export_detector
from probestack.detector.model import DetectorModel
from probestack.methods.detector_folder import SavedDetector
from probestack.store.snapshot import Snapshot
from tests.support.stores import contents, labelled_questions, questions

RELEASE_1 = Path(__file__).parent / "format_1/detector"

pytestmark = pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")


def recalibrate(detector, rows, out, *flags):
    rows.write_csv(data := out.with_suffix(".csv"))
    if "hallucinated" in rows.columns and "--label-means" not in flags:
        flags = *flags, "--label-means", "hallucinated"
    main(["recalibrate", str(detector), "--data", str(data), "--out", str(out), *flags])
    return Detector.load(out)


@pytest.fixture(scope="module")
def made(trained_store, tmp_path_factory):
    """A detector, and its recalibration on rows of which far fewer are hallucinated."""
    folder = tmp_path_factory.mktemp("recalibrated")
    export_detector(Snapshot.open(trained_store), str(folder / "old"))
    rows = labelled_questions(420)[240:].select("question", response="said", hallucinated="wrong")
    rows = rows.filter(~pl.col("hallucinated") | (pl.int_range(pl.len()) % 4 == 0))
    before, old = contents(folder / "old"), Detector.load(folder / "old")
    new = recalibrate(folder / "old", rows, folder / "new")
    assert contents(folder / "old") == before
    return SimpleNamespace(folder=folder, rows=rows, old=old, new=new)


def test_it_is_platt_scaling_with_cross_validated_figures(made):
    texts, labels = made.rows["question", "response"], made.rows["hallucinated"].to_numpy()
    before, after = made.old.score(*texts), made.new.score(*texts)
    platt, logits = make_pipeline(StandardScaler(), LogisticRegression()), logit(before)[:, None]
    np.testing.assert_allclose(
        after, platt.fit(logits, labels).predict_proba(logits)[:, 1], atol=2e-3
    )
    assert before.mean() - 0.1 > after.mean() == pytest.approx(labels.mean(), abs=0.005)
    best = max(f1_score(labels, after >= cut, average="macro") for cut in after)
    assert f1_score(labels, after >= made.new.threshold, average="macro") > best - 0.02

    folds = StratifiedGroupKFold().split(logits, labels, question_groups(made.rows["question"]))
    unseen = cross_val_predict(platt, logits, labels, cv=folds, method="predict_proba")[:, 1]
    assert made.new.test_metrics["brier"] == pytest.approx(
        brier_score_loss(labels, unseen), abs=1e-4
    )
    assert made.new.test_metrics["auroc"] == pytest.approx(roc_auc_score(labels, before), abs=1e-3)
    assert SavedDetector.read(made.folder / "new").manifest.format_version == 2
    assert SavedDetector.read(made.folder / "old").manifest.format_version == 1


def test_doing_it_again_starts_from_the_method_itself(made, tmp_path, capsys):
    again = recalibrate(made.folder / "new", made.rows, tmp_path / "again")
    assert again.threshold == pytest.approx(made.new.threshold, abs=1e-4)
    assert "not shown to be better" in capsys.readouterr().out


def test_references_give_the_same_detector_as_their_verdicts(made, tmp_path):
    answer = pl.when("hallucinated").then(pl.lit("zebra")).otherwise("response")
    rows = made.rows.select("question", "response", answer=answer).filter(pl.col("answer") != "a")
    expected = recalibrate(
        made.folder / "old", made.rows.join(rows, "question", "semi"), tmp_path / "a"
    )
    new = recalibrate(made.folder / "old", rows, tmp_path / "b", "--labeller", "exact")
    assert new.test_metrics == pytest.approx(expected.test_metrics, abs=1e-3)


def test_it_answers_questions_and_then_abstains_by_those_answers(made, tmp_path):
    """The references make most of the answers that the detector trusts right."""
    asked = made.old.ask(questions(120)["question"] + " Be brief, and say no more." * 2)
    assert asked["unfamiliar"].count() == len(asked)
    asked = asked.filter(pl.col("response").str.contains(r"[b-z]"))
    wrong = (asked["probability"].rank() > len(asked) / 2) ^ pl.Series(
        np.arange(len(asked)) % 9 == 0
    )
    answer = pl.when(wrong).then(pl.lit("zebra")).otherwise("response")
    rows = asked.select("question", answer=answer)
    new = recalibrate(made.folder / "old", rows, tmp_path / "new", "--labeller", "exact")
    found = new.ask(rows["question"], max_error=0.2)
    assert found["probability"].mean() == pytest.approx(wrong.mean(), abs=0.005)
    assert found["flagged"].equals(found["probability"] >= new.threshold)
    assert found["unfamiliar"].count() == 0
    assert found["abstained"].mean() < 0.7
    assert wrong.filter(~found["abstained"]).mean() <= 0.2


def test_fused_early_is_recalibrated_too(made, tmp_path):
    path = made.folder / "early"
    export_detector(Snapshot.open(RELEASE_1.with_name("store")), str(path), method="fused-early")
    rows = made.rows.with_columns(
        early=Detector.load(path).score(*made.rows["question", "response"])
    )
    rows = rows.with_columns(hallucinated=pl.col("early") > pl.col("early").quantile(0.7))
    new = recalibrate(path, rows, tmp_path / "new")
    plain, early = (new.ask(rows["question"], skip_early=skip) for skip in (False, True))
    assert early["skipped"].equals(plain["flagged"])
    assert early["skipped"].mean() == pytest.approx(0.3, abs=0.03)
    np.testing.assert_allclose(early["probability"], plain["probability"], atol=2e-3)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda rows: rows[:12], [], "at least 30 rows with a verdict or references, and 12 of"),
        (lambda rows: rows.select("question"), [], "and 0 of these"),
        (
            lambda rows: rows.with_columns(hallucinated=True),
            [],
            "with right answers to 0 questions",
        ),
        (lambda rows: rows.select("hallucinated", statement="response"), [], "needs questions"),
        (lambda rows: rows, ["--labeller", "match"], "Every row comes with a verdict"),
    ],
)
def test_bad_rows_are_refused_before_the_model_loads(
    made, tmp_path, capsys, monkeypatch, change, flags, message
):
    monkeypatch.delattr(DetectorModel, "load")
    with pytest.raises(SystemExit):
        recalibrate(made.folder / "old", change(made.rows), tmp_path / "new", *flags)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_reversed_labels_and_a_taken_folder_are_refused(made, tmp_path, capsys):
    with pytest.raises(SystemExit):
        recalibrate(made.folder / "old", made.rows, tmp_path / "new", "--label-means", "true")
    assert "does not rank these answers" in capsys.readouterr().err
    before = contents(made.folder / "old")
    with pytest.raises(SystemExit):
        recalibrate(made.folder / "old", made.rows, made.folder / "old")
    assert "nothing is overwritten" in capsys.readouterr().err
    assert contents(made.folder / "old") == before

"""The table of thresholds, against a plain search and against an exported detector."""

import numpy as np
import polars as pl
import pytest

from probestack import ProbestackError, open_store
from probestack.detector.abstention import abstention_threshold
from probestack.detector.export import export_detector
from probestack.evaluate import evaluate_probes
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.rules import sigmoid
from probestack.store.snapshot import Snapshot
from tests.support.stores import saved_scores


@pytest.fixture(scope="module")
def thresholds(trained_store):
    return evaluate_probes(trained_store).thresholds


def test_each_threshold_keeps_the_most_validation_answers_that_it_can(trained_store, thresholds):
    store = open_store(trained_store)
    rows = store.samples().with_columns(score=saved_scores(store, "fused")).sort("score")
    validation, test = (rows.filter(split=split) for split in ("validation", "test"))
    wrong = validation["hallucinated"].to_list()
    assert 2 < thresholds["threshold"].count() < len(thresholds)
    for row in thresholds.to_dicts():
        sizes = [
            n for n in range(1, len(wrong) + 1) if max(1, sum(wrong[:n])) / n <= row["max_error"]
        ]
        if not sizes:
            assert row["threshold"] is None
            continue
        answered = pl.col("score") <= row["threshold"]
        assert len(validation.filter(answered)) == max(sizes)
        kept = test.filter(answered)["hallucinated"]
        assert (row["answers"], row["error"]) == (len(kept), pytest.approx(kept.mean()))
        assert row["error_low"] <= row["error"] <= row["error_high"]


def test_the_flag_applies_the_same_threshold(trained_store, thresholds, tmp_path):
    export_detector(Snapshot.open(trained_store), str(tmp_path))
    saved = SavedDetector.read(tmp_path)
    for max_error, threshold in thresholds["max_error", "threshold"].rows():
        if threshold is None:
            with pytest.raises(ProbestackError, match="No threshold"):
                abstention_threshold(saved, max_error, False)
        else:
            logit = abstention_threshold(saved, max_error, False)
            assert sigmoid(np.array(logit)) == pytest.approx(threshold)

"""A detector and its fused run as format 1 wrote them, with their model. They open for good."""

from pathlib import Path

import pytest

from probestack import Detector
from probestack.detector.export import export_detector
from probestack.evaluate import evaluate_probes
from probestack.store.files import files_at
from probestack.store.snapshot import Snapshot
from probestack.store.verify import find_faults

FOLDER = Path(__file__).parent / "format_1"
QUESTION = "What is 1 + 2?"
COLUMNS = ["question", "response", "probability", "flagged", "abstained", "skipped"]

pytestmark = pytest.mark.filterwarnings("error::probestack.ProbestackWarning")


def assert_as_released(detector):
    assert (detector.method, detector.test_metrics["auroc"]) == ("fused", pytest.approx(32 / 35))
    assert detector.score([QUESTION] * 2, ["ab", "de"]) == pytest.approx([0.7304, 0.6804], abs=2e-3)
    late = detector.ask(QUESTION, max_error=0.5).row(0)
    assert late[2:6] == (pytest.approx(0.9436, abs=2e-3), True, True, False)
    early = detector.ask(QUESTION, skip_early=True).row(0)
    assert early[2:6] == (pytest.approx(0.7345, abs=2e-3), True, True, True)


def test_the_detector():
    assert_as_released(detector := Detector.load(FOLDER / "detector"))
    assert detector.ask(QUESTION).columns == COLUMNS


def test_the_fused_run_is_evaluated_and_exported(tmp_path):
    assert find_faults(files_at(FOLDER / "store")) == []
    found = dict(evaluate_probes(FOLDER / "store").methods.select("method", "auroc").rows())
    assert (found["fused"], found["fused-early"]) == pytest.approx((32 / 35, 6 / 35))
    export_detector(Snapshot.open(FOLDER / "store"), str(tmp_path))
    assert_as_released(detector := Detector.load(tmp_path))
    assert detector.ask(QUESTION).columns == [*COLUMNS, "unfamiliar"]

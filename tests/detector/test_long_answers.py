"""Detectors for long answers, live: one from pooled tokens, and one that finds spans."""

import json

import numpy as np
import polars as pl
import pytest

from probestack import Detector, open_store
from probestack.cli import main
from probestack.detector.marking import marked_answer
from probestack.errors import DataError, ProbestackWarning
from tests.support.long_answers import exported, long_answers
from tests.support.stores import extract_here, saved_scores

pytestmark = pytest.mark.filterwarnings("ignore:.*unfamiliar")


@pytest.fixture(scope="module")
def pooled(tiny_model, tmp_path_factory):
    rows = long_answers(120).with_columns(wrong=pl.col("spans").list.len() > 0).drop("spans")
    reading = {"response_column": "response", "label_column": "wrong"}
    folder = tmp_path_factory.mktemp("pooled")
    return exported(tiny_model, rows, folder, **reading, label_means="hallucinated")


def test_labels_of_whole_answers_give_a_detector_from_pooled_tokens(pooled):
    store, detector = open_store(pooled / "store"), Detector.load(pooled / "detector")
    arrays = store.sql("select distinct component, position from probes where kind = 'linear'")
    assert set(arrays["position"]) == {"answer_mean", "answer_max"}
    assert set(arrays["component"]) == {"residual", "context_attention"}
    rows, is_test = store.samples("split = 'test'"), store.samples()["split"] == "test"
    sources = map(json.loads, rows["context"])
    found = detector.score(rows["question"], rows["response"], sources)
    np.testing.assert_allclose(found, saved_scores(store, "fused")[is_test], atol=2e-3)
    assert detector.ask("", "a source")["probability"].is_between(0, 1).all()


def test_a_source_that_is_too_long_is_refused_with_its_row(pooled, tiny_model, tmp_path):
    detector, sources = Detector.load(pooled / "detector"), ["short", "a" * 1990]
    with pytest.raises(DataError, match=r"holds 2,048 tokens.* rows: 2 \("):
        detector.score(["", ""], ["yes", "no"], sources)
    with pytest.raises(DataError, match=r"holds 2,048 tokens.* rows: 2 \('aaa"):
        detector.ask(["", ""], sources)
    rows = pl.DataFrame({"id": ["first", "second"], "context": sources, "response": ["yes", "no"]})
    with pytest.raises(DataError, match=r"holds 2,048 tokens.* rows: second \("):
        extract_here(tiny_model, rows, tmp_path, task="long_form")


def test_a_file_has_its_long_answers_rated(pooled, tmp_path, capsys):
    detector, path = Detector.load(pooled / "detector"), tmp_path / "in.csv"
    path.write_text('Question,Context,Answer\nWhy?,"So.\n\nOr not.",It is tin.')
    main(["ask", str(pooled / "detector"), "--data", str(path), "--json"])
    printed = capsys.readouterr()
    (expected,) = detector.score("Why?", "It is tin.", ["So.", "Or not."])
    assert json.loads(printed.out)[0]["probability"] == pytest.approx(expected, abs=1e-3)
    assert "learnt from the labels that came with its data" in printed.err
    with pytest.warns(ProbestackWarning, match="--context-column"):
        Detector.load(pooled / "detector").score("Why?", "It is tin.")


def test_spans_are_marked_with_and_without_colour(monkeypatch):
    response = "It is [b]tin\x1b[2J.\r\nIt melts."
    spans = [{"start": 9, "end": 16, "probability": 0.912}]
    plain = "Why\\n?\n    It is [b][[tin\\x1b[2J]](0.91).\n    It melts.\n"
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert marked_answer("Why\n?", response, spans) == plain
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[1;31m[[tin\\x1b[2J]]\x1b[0m" in marked_answer("Why?", response, spans)

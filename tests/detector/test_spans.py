"""A span detector, live: it must say what its run stored, and run no more layers than it reads."""

import json
import shutil

import numpy as np
import polars as pl
import pytest

from probestack import Detector, open_store
from probestack.cli import main
from probestack.detector.export import export_detector
from probestack.detector.inference import live_detector
from probestack.errors import ConfigError, DataError
from probestack.store.run_choice import finished_run
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import span_predictions
from probestack.train import train_probes
from tests.support.long_answers import long_answers
from tests.support.stores import saved_scores

pytestmark = pytest.mark.filterwarnings("ignore:.*unfamiliar")


@pytest.fixture(scope="module")
def detector(span_folder):
    return Detector.load(span_folder / "detector")


@pytest.fixture(scope="module")
def rows(span_folder):
    return open_store(span_folder / "store").samples()


def texts(rows):
    return rows["question"], rows["response"], rows["context"]


def assert_finds_the_stored_spans(detector, store):
    stored = span_predictions(finished_run(Snapshot.open(store).files, None))
    stored = stored.join(open_store(store).samples().drop("spans"), "id", maintain_order="left")
    expected = stored.select(row=pl.int_range(pl.len()), found="found")
    expected = expected.explode("found", empty_as_null=False).unnest("found")
    found = detector.spans(*texts(stored))
    assert len(found) > 10
    assert found["row", "start", "end"].rows() == expected["row", "start", "end"].rows()
    np.testing.assert_allclose(found["probability"], expected["probability"], atol=2e-3)


@pytest.mark.parametrize("engine", ["packed", "stock"])
def test_spans_are_those_that_the_run_stored(span_folder, engine):
    detector = Detector.load(span_folder / "detector", engine=engine)
    assert_finds_the_stored_spans(detector, span_folder / "store")


def test_score_gives_the_stored_probability_of_every_answer(span_folder, detector, rows):
    stored = saved_scores(open_store(span_folder / "store"), "spans")
    np.testing.assert_allclose(detector.score(*texts(rows)), stored, atol=2e-3)
    assert (detector.method, detector.test_metrics["span_f1"] > 0.9) == ("spans", True)


def test_offsets_count_the_code_points_of_the_response_as_given(detector, rows):
    rows = rows.filter(split="test")
    found = detector.spans(*texts(rows))
    assert found.columns == ["row", "start", "end", "text", "probability"]
    for row, start, end, text, _ in found.iter_rows():
        assert rows["response"][row][start:end] == text
    assert found["text"].str.contains(r"\d{4}").mean() > 0.9


def test_one_question_serves_several_answers(detector, rows):
    responses, sources = rows["response"][:6], rows["context"][:6]
    found = detector.spans("", responses, sources)
    assert len(found) == 3
    assert found.equals(detector.spans([""] * 6, responses, sources))


def test_no_answers_and_empty_answers_have_no_spans(detector):
    for found in detector.spans([], []), detector.spans(["", ""], ["", " "], "abcd"):
        assert found.is_empty()
        assert found.columns == ["row", "start", "end", "text", "probability"]
    assert detector.score("", "", "abcd")[0] < detector.threshold


def test_the_models_own_answers_get_spans(detector):
    answers = detector.ask(["Why?", "How?"], "abcd efab")
    for response, spans in answers["response", "spans"].iter_rows():
        assert all(response[span["start"] : span["end"]] == span["text"] for span in spans)
    assert answers["probability"].is_between(0, 1).all()


def test_a_source_that_is_too_long_is_refused(detector):
    with pytest.raises(DataError, match="holds 2,048 tokens"):
        detector.spans("", "yes", "a" * 2100)


def test_a_detector_of_whole_answers_has_no_spans(detector_folder):
    with pytest.raises(ConfigError, match="rates whole answers, so use `score`"):
        Detector.load(detector_folder).spans("Why?", "So.")


def test_reading_stops_after_the_last_layer_that_is_read(span_folder, tmp_path, rows):
    store = shutil.copytree(span_folder / "store", tmp_path / "store")
    train_probes(store, workers=1, components="context_attention", layers=0, fuse=False)
    export_detector(Snapshot.open(store), str(tmp_path / "detector"))
    detector = Detector.load(tmp_path / "detector")
    detector.score(*texts(rows[:2]))  # The prefix that all prompts share is read once, in full.
    layers, ran = live_detector(detector).model.runner.engine.model.model.layers, set()
    for number, layer in enumerate(layers):
        layer.mlp.register_forward_hook(lambda *_, number=number: ran.add(number))
    found = detector.score(*texts(rows))
    assert (ran, len(layers) > 1) == ({0}, True)
    run = finished_run(Snapshot.open(store).files, None)
    np.testing.assert_allclose(found, run.predictions()["scores"][-1], atol=2e-3)


def test_recalibrating_changes_the_answers_probability_and_keeps_the_spans(
    span_folder, detector, tmp_path
):
    rows = long_answers(40, seed=2)
    rows.write_ndjson(path := tmp_path / "own.jsonl")
    main(
        [
            "recalibrate",
            str(span_folder / "detector"),
            "--data",
            str(path),
            "--out",
            str(tmp_path / "new"),
        ]
    )
    new, given = Detector.load(tmp_path / "new"), ([""] * 40, rows["response"], rows["context"])
    assert new.spans(*given).equals(detector.spans(*given))
    assert not np.allclose(scores := new.score(*given), detector.score(*given))
    assert ((scores >= new.threshold) == (rows["spans"].list.len() > 0).to_numpy()).mean() > 0.9


def test_ask_marks_spans_in_the_terminal(span_folder, rows, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    rows, folder = rows.filter(split="test", hallucinated=True)[:2], str(span_folder / "detector")
    _, response, context = (column[0] for column in texts(rows))
    main(["ask", folder, "", "--context", context, "--response", response])
    alone = capsys.readouterr().out
    span = rows["spans"][0][0]
    assert f"[[{response[span['start'] : span['end']]}]](" in alone
    rows["context", "response"].write_ndjson(path := tmp_path / "rows.jsonl")
    main(["ask", folder, "--data", str(path)])
    assert capsys.readouterr().out.startswith(alone)
    main(["ask", folder, "--data", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)[0]["spans"][0].items() >= span.items()

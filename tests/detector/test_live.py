"""A live detector against what the store holds."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from scipy.special import logit

from probestack import Detector, ProbestackError, open_store
from probestack.detector.export import export_detector
from probestack.engine.batch import Batch
from probestack.evaluate.evaluation import evaluate_probes, run_under_test
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.stores import contents, extract_here, questions, relabel, saved_scores
from tests.support.tiny import save_tiny_model


def export(store, out, method=None):
    export_detector(Snapshot.open(store), str(out), method=method)
    return out


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_model):
    """The model's own answers, of which the less probable count as hallucinated."""
    folder = tmp_path_factory.mktemp("live")
    model, store = shutil.copytree(tiny_model, folder / "model"), folder / "store"
    extract_here(model, questions(300), store, shots=2)
    surprisal = -pl.col("token_logprobs").list.sum()
    relabel(
        store, "unsure", lambda rows: rows.with_columns(hallucinated=surprisal > surprisal.median())
    )
    train_probes(store, labels="unsure", workers=1)
    opened = open_store(store)
    rows = opened.samples(labels="unsure").with_columns(
        fused=saved_scores(opened, "fused"), early=saved_scores(opened, "fused-early")
    )
    path = export(store, folder / "detector")
    return SimpleNamespace(store=store, rows=rows, path=path, detector=Detector.load(path))


def test_ask_gives_the_stored_answers_and_scores_together_or_alone(made):
    found = made.detector.ask(made.rows["question"])
    assert found["response"].equals(made.rows["response"])
    np.testing.assert_allclose(found["probability"], made.rows["fused"], atol=1e-3)
    for question, score in made.rows["question", "fused"][:3].iter_rows():
        assert made.detector.ask(question)["probability"].item() == pytest.approx(score, abs=1e-3)
    threshold = open_store(made.store).sql("select threshold from probes where kind = 'fused'")
    assert found["flagged"].equals(found["probability"] >= threshold.item())


@pytest.mark.parametrize("method", ["fused", "fused-early", "ma", "MC", "MV", "NLP"])
def test_score_gives_each_methods_probabilities(trained_store, tmp_path, method):
    detector = Detector.load(export(trained_store, tmp_path, method))
    evaluation = evaluate_probes(trained_store)
    tested = run_under_test(evaluation)
    rule, rows = tested.rules[detector.method], tested.held_out.samples()
    expected = rule.probabilities(rule.scores(tested.held_out.values))
    np.testing.assert_allclose(detector.score(*rows["question", "response"]), expected, atol=1e-3)
    measured = evaluation.methods.filter(method=detector.method)
    assert detector.test_metrics["auroc"] == measured["auroc"].item()


def test_an_answer_score_is_exported_only_if_it_points_the_right_way(made, trained_store, tmp_path):
    with pytest.raises(ProbestackError, match="'PE' does not rise with hallucination"):
        export(trained_store, tmp_path, "PE")
    found = Detector.load(export(made.store, tmp_path, "PE")).ask(made.rows["question"])
    assert (found["flagged"] == made.rows["hallucinated"]).mean() > 0.9


def test_only_the_sites_that_are_read_are_captured(trained_store, tmp_path):
    runner = Detector.load(export(trained_store, tmp_path, "LP"))._live[False].model.runner
    sites = runner.engine.spec
    assert (sites.components, sites.positions, sites.layers) == (("residual",), ("last",), (2,))


@pytest.mark.parametrize("skip_early", [False, True])
def test_abstaining_holds_the_error_on_validation_rows(made, skip_early):
    rows = made.rows.filter(split="validation")
    found = made.detector.ask(rows["question"], max_error=0.1, skip_early=skip_early)
    kept, next_in_line = (
        rows.filter(~found["abstained"]),
        rows.filter(found["abstained"] & ~found["skipped"]),
    )
    assert 0 < len(kept) < len(rows)
    assert kept["hallucinated"].mean() <= 0.1
    if not skip_early:
        assert pl.concat([kept, next_in_line.sort("fused")[:1]])["hallucinated"].mean() > 0.1
    assert found["response"].is_null().equals(found["abstained"])


def test_a_skipped_question_is_not_decoded(made, monkeypatch):
    found = made.detector.ask(made.rows["question"], skip_early=True)
    skipped = found["skipped"]
    threshold = open_store(made.store).sql(
        "select threshold from probes where kind = 'fused-early'"
    )
    assert skipped.equals(made.rows["early"] >= threshold.item())
    assert 0 < skipped.mean() < 1
    expected = np.where(skipped, made.rows["early"], made.rows["fused"])
    np.testing.assert_allclose(found["probability"], expected, atol=1e-3)
    assert found.filter(~skipped)["response"].equals(made.rows.filter(~skipped)["response"])

    passes, forward = [], Batch.forward
    monkeypatch.setattr(Batch, "forward", lambda *given: passes.append(1) or forward(*given))
    made.detector.ask(made.rows.filter(skipped)["question"][:5], skip_early=True)
    assert len(passes) == 1


def test_no_questions_an_empty_answer_and_a_context(made):
    assert made.detector.ask([]).schema == made.detector.ask("Why?").schema
    assert made.detector.score([], []).shape == (0,)
    alone = logit(made.detector.score("Why?", ""))
    beside = logit(made.detector.score(["Why?"] * 2, ["", ""], [None, "So."]))
    assert beside[0] == pytest.approx(alone[0], abs=0.01)
    assert beside[1] != pytest.approx(alone[0], abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.ask(["Why?", " "]), "Question 2 is empty"),
        (lambda d: d.ask([7]), "question 1 as text"),
        (lambda d: d.ask("\ud800"), "not valid Unicode"),
        (lambda d: d.ask("Why? " * 1000), "context"),
        (lambda d: d.ask("Why?", max_error=10), "a share from 0 to 1"),
        (lambda d: d.ask("Why?", max_error="0.1"), "a share from 0 to 1"),
        (lambda d: d.ask("Why?", max_error=0.001), "No threshold is shown"),
        (lambda d: d.score(["Why?", "How?"], ["So."]), "one response for each of the 2"),
        (lambda d: d.score("Why?", None), "response 1 as text"),
    ],
)
def test_mistakes_are_named(made, call, message):
    with pytest.raises(ProbestackError, match=message):
        call(made.detector)


def test_a_model_folder_may_move_but_not_change(made, tmp_path, tiny_model):
    moved = shutil.copytree(made.path, tmp_path / "detector")
    with pytest.raises(ProbestackError, match="is not where it was"):
        Detector.load(moved)
    assert Detector.load(moved, model=tiny_model).ask("Why?").equals(made.detector.ask("Why?"))
    with pytest.raises(ProbestackError, match="fit only the same model"):
        Detector.load(moved, model=save_tiny_model(tmp_path / "model", seed=1))


@pytest.mark.parametrize("file", ["detector.json", "weights.safetensors"])
def test_a_damaged_detector_is_refused(made, tmp_path, file):
    path = shutil.copytree(made.path, tmp_path / "detector") / file
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(ProbestackError, match=f"is damaged: {file}"):
        Detector.load(path.parent)


def test_nothing_is_overwritten_and_a_store_is_no_detector(made):
    before = contents(made.path)
    assert {path.name for path in before} == {"detector.json", "weights.safetensors"}
    with pytest.raises(ProbestackError, match="nothing is overwritten"):
        export(made.store, made.path, "MA")
    assert contents(made.path) == before
    with pytest.raises(ProbestackError, match="it is a store"):
        Detector.load(made.store)
    with pytest.raises(ProbestackError, match="no method 'best'; choose from PE, LP"):
        export(made.store, made.path.with_name("other"), "best")


def test_only_an_interrupted_export_is_written_over(made, tmp_path):
    (tmp_path / "weights.safetensors").write_text("mine")
    with pytest.raises(ProbestackError, match="nothing is overwritten"):
        export(made.store, tmp_path)
    shutil.copy(made.path / "weights.safetensors", tmp_path)
    assert Detector.load(export(made.store, tmp_path)).method == "fused"


def test_a_shared_context_gives_what_each_question_gets_alone(made):
    together = made.detector.score(["Why?", "How?"], ["a", "b"], "Because.")
    assert together[1] == pytest.approx(made.detector.score("How?", "b", "Because.")[0], abs=1e-3)


def test_text_is_read_as_a_files_is(made):
    typed = made.detector.score(["Caf\u00e9 or\ntea?", " Cafe\u0301\u00a0or\r\ntea?"], ["a", "a"])
    assert typed[0] == pytest.approx(typed[1], abs=1e-5)


def test_the_commands_import_neither_prefect_nor_dask(made, tmp_path):
    question, score = made.rows["question", "fused"].row(0)
    commands = [["export", str(made.store), "--out", str(tmp_path)]]
    commands.append(["ask", str(tmp_path), question, "Why?", "--json"])
    program = (
        "import sys; from probestack.cli import main\n"
        f"for arguments in {commands}: main(arguments)\n"
        "sys.exit(sorted({'prefect', 'dask', 'distributed'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)[0]["probability"] == pytest.approx(score, abs=1e-3)

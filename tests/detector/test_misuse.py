"""A detector under threads, missing contexts, wrong types and interrupted exports."""

import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
import torch

from probestack import Detector, ProbestackError, ProbestackWarning
from probestack.detector.export import export_detector
from probestack.engine import runner
from probestack.methods.detector_folder import SavedDetector
from probestack.store.files import files_at
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.stores import contents, extract_here, labelled_questions

RELEASE_1 = Path(__file__).parent / "format_1"
FILES = ["detector.json", "weights.safetensors"]
METHODS = "fused", "MA"


def export(out, method=None, store=RELEASE_1 / "store"):
    export_detector(Snapshot.open(store), str(out), method=method)
    return Detector.load(out)


def test_threads_get_the_scores_of_a_single_thread_and_load_each_model_once(monkeypatch):
    def call(detector, number):
        asked = [f"What is {number} + {n**number}?" for n in range(1 + number % 3)]
        if number % 2:
            return detector.score(asked, ["ab"] * len(asked))
        return detector.ask(asked, skip_early=number % 4 == 0)["probability"].to_numpy()

    alone, *shared = (Detector.load(RELEASE_1 / "detector") for _ in range(3))
    expected = [call(alone, number) for number in range(24)]
    monkeypatch.setattr(runner, "load_model", load := Mock(wraps=runner.load_model))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda number: call(shared[number // 4 % 2], number), range(24)))
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=1e-4)
    assert load.call_count == 2


@pytest.fixture(scope="module")
def with_contexts(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("contexts")
    rows = labelled_questions(60).with_columns(context="topic")
    sites = {"components": ["residual"], "positions": ["last"], "layers": [0]}
    extract_here(tiny_model, rows, folder / "store", shots=2, **sites)
    train_probes(folder / "store", workers=1)
    export(folder / "detector", store=folder / "store")
    return folder / "detector"


def without_context_share(folder, **prompt):
    """Load a detector as release 1 would have described it."""
    detector, saved = Detector.load(folder), SavedDetector.read(folder)
    recipe = saved.manifest.recipe
    recipe = recipe.model_copy(update={"prompt": recipe.prompt.model_copy(update=prompt)})
    manifest = saved.manifest.model_copy(update={"context_share": None, "recipe": recipe})
    detector._saved = replace(saved, manifest=manifest, profile=None)
    return detector


def test_a_detector_trained_with_contexts_warns_once_without_one(with_contexts):
    assert SavedDetector.read(with_contexts).manifest.context_share == 1
    for detector in (
        Detector.load(with_contexts),
        without_context_share(with_contexts),
        without_context_share(with_contexts, examples=(), template="{context} {question}"),
    ):
        with warnings.catch_warnings(action="error", category=ProbestackWarning):
            detector.score("Why?", "a", "So.")
        with pytest.warns(ProbestackWarning, match="in 2 of 3 rows.*missing context: 2") as caught:
            detector.score(["Why?"] * 3, ["a"] * 3, ["So.", " ", None])
        assert caught[0].filename == __file__
        with warnings.catch_warnings(action="error", category=ProbestackWarning):
            detector.ask("Why?")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: Detector.load({"path": "x"}), "`path` as a detector's folder"),
        (lambda d: Detector.load(None), "`path` as a detector's folder"),
        (lambda d: Detector.load("x", model=torch.nn.Linear(1, 1)), "`model` as .* a Linear"),
        (lambda d: Detector.load("x", dtype=torch.float32), "`dtype` as text"),
        (lambda d: d.ask({"question": "Why?"}), "question 1 as text, not .* dict"),
        (lambda d: d.ask([{"question": "Why?"}]), "question 1 as text"),
        (lambda d: d.ask([{"role": "assistant", "content": "So."}]), "must end with a user turn"),
        (lambda d: d.ask(["Why?", [{"role": "user"}]]), "question 2, .* has no 'content'"),
        (lambda d: d.ask("Why?", choices=["a", "b"]), "not trained on choices"),
        (lambda d: d.ask(b"Why?"), "question 1 as text, not b'Why"),
        (lambda d: d.ask(pl.DataFrame({"question": ["Why?"]})), "not .* DataFrame"),
        (lambda d: d.ask(np.array("Why?")), "question 1 as text"),
        (lambda d: d.ask("Why?", {"text": "So."}), "context 1 as text"),
        (lambda d: d.ask("Why?", skip_early="no"), "`skip_early` as True or False"),
        (lambda d: d.score("Why?", {"text": "So."}), "response 1 as text"),
    ],
)
def test_wrong_types_are_named(call, message):
    with pytest.raises(ProbestackError, match=message):
        call(Detector.load(RELEASE_1 / "detector"))


def test_an_export_that_is_killed_at_any_step_can_be_repeated(tmp_path, monkeypatch):
    out, states, fsync = tmp_path / "out", [], os.fsync

    def keep_state(descriptor):
        if out.exists():
            states.append(shutil.copytree(out, tmp_path / f"state-{len(states)}"))
        fsync(descriptor)

    saved, other = (export(tmp_path / m, m) and SavedDetector.read(tmp_path / m) for m in METHODS)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", keep_state)
        saved.write(files_at(out))
    assert len(states) > 4
    for state in states:
        # Unless the first export got as far as its manifest, another method may take its place.
        again = saved if (state / FILES[0]).exists() else other
        again.write(files_at(state))
        assert sorted(path.name for path in state.iterdir()) == FILES
        assert SavedDetector.read(state).manifest == again.manifest


def test_half_of_the_weights_and_a_draft_from_release_1_do_not_block_an_export(tmp_path):
    weights = (RELEASE_1 / "detector" / FILES[1]).read_bytes()
    (tmp_path / FILES[1]).write_bytes(weights[: len(weights) // 2])
    (tmp_path / "detector.json.0123456789ab.tmp").write_text("{")
    assert export(tmp_path).method == "fused"
    assert sorted(path.name for path in tmp_path.iterdir()) == FILES


@pytest.mark.parametrize("name", [*FILES, "notes.tmp"])
def test_a_users_file_beside_a_leftover_is_kept(tmp_path, name):
    (tmp_path / "detector.json.0123456789ab.tmp").write_text("")
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ProbestackError, match=f"holds '{name}', and nothing is overwritten"):
        export(tmp_path)
    assert contents(tmp_path) == before


def test_the_engine_and_the_gpus_reach_the_model(monkeypatch):
    expected = Detector.load(RELEASE_1 / "detector").score(["What is 1 + 1?"], ["ab"])
    monkeypatch.setattr(runner, "load_model", load := Mock(wraps=runner.load_model))
    monkeypatch.setattr(runner.ModelRunner, "of", build := Mock(wraps=runner.ModelRunner.of))
    detector = Detector.load(RELEASE_1 / "detector", engine="stock", gpus=2)
    assert detector.score(["What is 1 + 1?"], ["ab"]) == pytest.approx(expected, abs=1e-4)
    assert (load.call_args.args[2], build.call_args.kwargs["engine_name"]) == (2, "stock")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 3}, "gpus.*at most the 2 that can be seen"),
        ({"gpus": 0}, "gpus.*greater than 0"),
        ({"engine": "vllm"}, "engine.*'packed' or 'stock'"),
        ({"trust_remote_code": "no"}, "trust_remote_code"),
    ],
)
def test_bad_options_for_the_model_are_refused(monkeypatch, options, message):
    monkeypatch.setattr("probestack.detector.inputs.visible_gpus", lambda: ["0", "1"])
    with pytest.raises(ProbestackError, match=message):
        Detector.load(RELEASE_1 / "detector", **options)

"""The `capture` command, and the commands that work on a store after it."""

import shutil

import numpy as np
import polars as pl
import pytest

from probestack import Detector, ProbestackWarning, open_store
from probestack.cli import main
from probestack.config.capture import CaptureConfig
from probestack.config.cluster import ClusterConfig
from probestack.config.extract import COMPONENTS, POSITIONS
from probestack.errors import ProbestackError
from probestack.flows.capture import run_capture
from probestack.flows.extraction import run_extraction
from probestack.progress import size_text
from probestack.store.files import LocalFiles
from probestack.store.shards import SAMPLES_FILE, write_shard
from probestack.store.snapshot import Snapshot
from tests.support.stores import (
    assert_same_rows,
    capture_here,
    contents,
    extract_here,
    labelled_questions,
    questions,
    saved_scores,
    store_config,
)
from tests.support.tiny import save_tiny_model

HERE = ClusterConfig(scheduler="in-process")
FEW = {"components": ["mlp"], "positions": ["last"], "layers": [1], "shots": 0}


def capture(store, **settings):
    run_capture(str(store), CaptureConfig(**settings), HERE)


@pytest.fixture
def store(tiny_model, tmp_path):
    extract_here(tiny_model, questions(4), tmp_path / "store", 2, **FEW)
    return tmp_path / "store"


def test_added_sites_are_trained_exported_and_filled_for_new_rows(
    tiny_model, tmp_path, prefect_url, scheduler, capsys
):
    store, rows = tmp_path / "store", labelled_questions(120)
    extract_here(tiny_model, rows[:80], store, 40, **FEW)
    before = contents(store)
    command = ["capture", str(store), "--components", "residual", "--positions", "answer_mean"]
    main([*command, "--layers", "0-1", "--scheduler", scheduler])
    assert before.items() <= contents(store).items()

    before = contents(store)
    main([*command, "--model", "/not/needed"])
    assert "has those sites already" in capsys.readouterr().err
    assert contents(store) == before

    run_extraction(store_config(tiny_model, rows, store, 40, **FEW), HERE)
    assert "The new rows also get residual/answer_mean at layers 0-1" in capsys.readouterr().err
    assert before.items() <= contents(store).items()
    sites = {"components": ["residual"], "positions": ["answer_mean"], "layers": [0, 1]}
    extract_here(tiny_model, rows, tmp_path / "direct", **FEW | sites)
    assert_same_rows(store, tmp_path / "direct", exactly=False)

    main(["train", str(store), "--positions", "answer_mean", "--layers", "0", "--workers", "1"])
    main(["export", str(store), "--method", "linear", "--out", str(tmp_path / "detector")])
    live = Detector.load(tmp_path / "detector").score(rows["question"], rows["said"])
    saved = saved_scores(open_store(store), "linear/residual/answer_mean/0")
    np.testing.assert_allclose(live, saved, atol=0.01)


def test_extraction_finishes_a_capture_that_was_interrupted(store, tiny_model, prefect_url, capsys):
    capture_here(store, only=[1], positions=["max"])
    main(["verify", str(store)])
    assert "1 of the 2 shards still lack mlp/max at layer 1" in capsys.readouterr().out
    run_extraction(store_config(tiny_model, questions(4), store, 2, **FEW), HERE)
    assert open_store(store).activations("mlp", "max").shape[:2] == (4, 1)
    with pytest.raises(ProbestackError, match="`probestack capture` adds sites"):
        extract_here(tiny_model, questions(4), store, **FEW | {"positions": ["last", "max"]})


def test_a_dry_run_gives_the_size_and_writes_nothing(store, capsys):
    before = contents(store)
    main(["capture", str(store), "--positions", "tokens", "--layers", "0,1", "--dry-run"])
    assert contents(store) == before
    capture_here(store, positions=["tokens"], layers=[0, 1])
    n_bytes = 2 * open_store(store).activations("mlp", "tokens").size
    shown = capsys.readouterr().out
    assert "to add     mlp/tokens at layers 0-1\n  to read    4 rows, in 2 shards" in shown
    assert f"disk       about {size_text(n_bytes)}\n" in shown


def test_a_moved_model_is_named_and_a_changed_one_is_refused(store, tiny_model, tmp_path):
    moved = shutil.move(store, tmp_path / "elsewhere/store")
    before = contents(moved)
    with pytest.raises(ProbestackError, match="'tiny-llama', which is not where it was; give"):
        capture(moved, layers=[0])
    with pytest.raises(ProbestackError, match="only the same model can add to it"):
        capture(moved, layers=[0], model=save_tiny_model(tmp_path / "tiny-llama", seed=1))
    assert contents(moved) == before
    capture_here(moved, layers=[0], model=shutil.copytree(tiny_model, tmp_path / "renamed"))
    assert Snapshot.open(moved).arrays == {("mlp", "last"): (0, 1)}


def test_what_cannot_be_captured_is_refused_before_any_work(store, monkeypatch):
    before = contents(store)
    with pytest.raises(ProbestackError, match="There is no layer 99"):
        capture(store, layers=[99])
    with pytest.raises(ProbestackError, match="leave out --probe-store"):
        capture(store, layers=[0], probe_store=str(store))
    monkeypatch.setattr(LocalFiles, "free_bytes", lambda _: 10)
    with pytest.raises(ProbestackError, match="only 10 bytes is free"):
        capture(store, layers=[0])
    assert contents(store) == before


def test_contrast_needs_room_in_the_context_for_stored_and_new_rows(tmp_path):
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=64)
    settings = FEW | {"template": "{question}"}
    rows = labelled_questions(2).with_columns(question=pl.Series(["Short?", "Long?" * 9]))
    extract_here(model, rows, tmp_path / "both", **settings)
    with pytest.raises(ProbestackError, match="'contrast' adds after these rows: q1;"):
        capture(tmp_path / "both", positions=["contrast"])
    extract_here(model, rows[:1], tmp_path / "short", **settings)
    capture_here(tmp_path / "short", positions=["contrast"])
    with pytest.raises(ProbestackError, match=r"too few for the prompt and answer .*: q1"):
        run_extraction(store_config(model, rows, tmp_path / "short", **settings), HERE, True)


def test_a_replay_that_scores_the_tokens_otherwise_is_reported(tiny_model, tmp_path, prefect_url):
    extract_here(tiny_model, questions(2), tmp_path / "true", **FEW)
    true = Snapshot.open(tmp_path / "true")
    plan = extract_here(tiny_model, questions(2), tmp_path / "store", only=[], **FEW)
    with pytest.raises(ProbestackError, match="has no rows yet"):
        capture(tmp_path / "store", layers=[0])
    samples = true.shards[0].scan_table(true.files, SAMPLES_FILE).collect()
    activations = {array: true.read(*array, [1]) for array in true.arrays}
    write_shard(plan.files, 0, samples.with_columns(pl.col("token_logprobs") - 1), activations)
    with pytest.warns(ProbestackWarning, match="differ from the stored ones by 1 on average"):
        capture(tmp_path / "store", layers=[0])


def test_replay_equals_direct_extraction_on_a_real_model(tmp_path):
    asked = ["What is the capital of France?", "Who wrote Emma?", "Why is the sky blue?"]
    rows = questions(3).with_columns(question=pl.Series(asked))
    model, every = "HuggingFaceTB/SmolLM2-135M", {"components": COMPONENTS, "positions": POSITIONS}
    extract_here(model, rows, tmp_path / "direct", shots=1, **every)
    extract_here(model, rows, tmp_path / "added", **FEW | {"shots": 1})
    capture_here(tmp_path / "added", layers=range(30), **every)
    assert_same_rows(tmp_path / "added", tmp_path / "direct", exactly=False)

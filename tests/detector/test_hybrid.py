"""From extraction to a live detector, on a model whose layers each lack a component or two."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from probestack import Detector, open_store
from probestack.cli import main
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.features import store_reader
from probestack.methods.rules import answer_scores
from probestack.methods.scoring import saved_probes
from probestack.store.run_choice import finished_run
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.shrink import save_shrunk_model
from tests.support.stores import extract_here, labelled_questions, questions, relabel, saved_scores
from tests.support.tiny import tiny_tokenizer

SETTINGS = {"shots": 0, "max_new_tokens": 3, "positions": ("last", "prompt_last")}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Nemotron-H's own answers, of which the less probable count as hallucinated."""
    folder = tmp_path_factory.mktemp("hybrid")
    model, store = save_shrunk_model(folder / "model", "nemotron_h"), folder / "store"
    tiny_tokenizer().save_pretrained(model)
    extract_here(model, questions(100), store, **SETTINGS)
    surprisal = -pl.col("token_logprobs").list.sum()
    relabel(store, "unsure", lambda r: r.with_columns(hallucinated=surprisal > surprisal.median()))
    train_probes(store, labels="unsure", workers=1)
    main(["export", str(store), "--out", str(folder / "detector")])
    opened = open_store(store)
    rows = opened.samples().with_columns(
        fused=saved_scores(opened, "fused"), early=saved_scores(opened, "fused-early")
    )
    return SimpleNamespace(folder=folder, model=model, store=store, rows=rows[:12])


def test_the_report_has_probes_at_just_the_layers_with_each_component(hybrid, tmp_path):
    main(["report", str(hybrid.store), "--out", f"{tmp_path}/r.html", "--tables", str(tmp_path)])
    probes = pl.read_csv(tmp_path / "1-probes.csv").group_by("component")
    layers = dict(probes.agg(pl.col("layer").unique().sort()).iter_rows())
    # The layers are Mamba, experts, attention and a plain MLP.
    assert layers == {"residual": [0, 1, 2, 3], "mlp": [1, 3], "attention": [2]}


def test_the_detector_gives_the_stored_answers_and_scores(hybrid):
    detector, rows = Detector.load(hybrid.folder / "detector"), hybrid.rows
    asked = detector.ask(rows["question"])
    assert asked["response"].equals(rows["response"])
    assert rows["fused"].std() > 0.05
    np.testing.assert_allclose(asked["probability"], rows["fused"], atol=2e-3)
    early = detector.ask(rows["question"], skip_early=True)
    assert 0 < early["skipped"].sum() < len(rows)
    expected = np.where(early["skipped"], rows["early"], rows["fused"])
    np.testing.assert_allclose(early["probability"], expected, atol=2e-3)


def test_given_answers_get_the_scores_that_a_store_of_them_does(hybrid, tmp_path):
    given, store = labelled_questions(120), tmp_path / "store"
    extract_here(hybrid.model, given, store, components=("mlp", "attention"), **SETTINGS)
    train_probes(store, c_values=[0.1], workers=1)
    main(["export", str(store), "--out", str(tmp_path / "detector")])
    found = Detector.load(tmp_path / "detector").score(given["question"], given["said"])
    expected = saved_scores(open_store(store), "fused")
    assert expected.std() > 0.05
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_reranking_keeps_the_sample_that_the_detector_trusts_most(hybrid, tmp_path):
    detector = str(hybrid.folder / "detector")
    decoding = {"decoder": "rerank", "detector": detector, "samples": 3, "sample_activations": True}
    extract_here(hybrid.model, questions(4), tmp_path, **SETTINGS, **decoding)
    snapshot, source = Snapshot.open(tmp_path), Snapshot.open(hybrid.store)
    rows = snapshot.samples.collect()
    values = answer_scores(rows)
    for probes in saved_probes(source.manifest, finished_run(source.files, None)):
        values |= probes.values(store_reader(snapshot, np.arange(len(rows))))
    scores = SavedDetector.read(detector).manifest.rule.ranking(values).reshape(4, 4)
    assert np.ptp(scores, axis=1).min() > 0.1
    np.testing.assert_allclose(scores[:, 0], scores[:, 1:].min(1), atol=0.02)


def test_iti_first_changes_the_layer_that_has_heads(hybrid, tmp_path):
    decoding = {"decoder": "iti", "probe_store": str(hybrid.store), "heads": 2}
    extract_here(hybrid.model, questions(4), tmp_path, **SETTINGS, **decoding)
    steered, plain = (
        open_store(store).activations("residual", "prompt_last")[:4]
        for store in (tmp_path, hybrid.store)
    )
    assert (abs(steered - plain).max((0, 2)) > 0.01).tolist() == [False, False, True, True]

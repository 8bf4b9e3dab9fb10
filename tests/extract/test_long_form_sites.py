"""What a store of long answers captures, and that the other commands can use it."""

import numpy as np
import polars as pl
import pytest

from probestack import open_store
from probestack.config.copying import CopyConfig
from probestack.extract import sizing
from probestack.extract.components import usual_capture
from probestack.extract.plan import plan_extraction
from probestack.store.copying import copy_store
from probestack.store.snapshot import Snapshot
from probestack.store.summary import summarise
from tests.support.plain import load_plain, plain_context_attention
from tests.support.stores import capture_here, extract_here, labelled_questions, store_config

CONTEXT = "context_attention"


def sourced(n):
    source = pl.format("Source {} says 東 {}.", pl.int_range(n) // 3, pl.int_range(n) // 3 % 7)
    return labelled_questions(n).with_columns(context=source, said="So 😀 " + pl.col("said"))


@pytest.fixture(scope="module")
def plan(tiny_model, tmp_path_factory):
    return extract_here(tiny_model, sourced(12), tmp_path_factory.mktemp("long"), task="long_form")


def test_the_default_is_a_few_states_and_all_attention_on_the_context(plan):
    snapshot = Snapshot.open(plan.config.out)
    positions = "answer_mean", "answer_max", "tokens"
    layers = {"residual": (1,), CONTEXT: (0, 1, 2)}
    assert snapshot.arrays == {(name, p): layers[name] for name in layers for p in positions}
    assert snapshot.manifest.format_version == 2
    assert "context_attention (4 x 2 at layers 0-2)" in summarise(snapshot)
    deep = plan.manifest.model.model_copy(update={"n_layers": 32})
    with_spans = usual_capture("long_form", deep, has_spans=True)
    assert (with_spans.layers, with_spans.positions) == ((15, 19, 21, 23), ("tokens",))


def test_the_stored_attention_is_on_the_context(plan, tiny_model):
    store, plain, expected = open_store(plan.config.out), load_plain(tiny_model), []
    for row in store.samples().iter_rows(named=True):
        context = range(1, 1 + len(row["context"].encode()))  # It follows the start token.
        features = plain_context_attention(plain, row["prompt_ids"], row["response_ids"], context)
        expected.append(features[1:, :, 3])
    found = store.activations(CONTEXT, "tokens", head=3)
    np.testing.assert_allclose(found, np.concatenate(expected), atol=0.01)


def test_each_token_has_its_range_in_the_response(plan, tiny_model, tmp_path):
    row = open_store(plan.config.out).samples().row(0, named=True)
    assert [row["response"][a:b] for a, b in row["token_ranges"]][:9] == ["", *"So 😀😀😀😀 "]
    extract_here(tiny_model, sourced(4).drop("said", "wrong"), tmp_path, task="long_form")
    made = open_store(tmp_path)
    lengths = made.samples().select(pl.col("token_ranges", "response_ids").list.len())
    assert lengths["token_ranges"].equals(lengths["response_ids"])
    assert len(made.activations(CONTEXT, "tokens")) == lengths["token_ranges"].sum() > 0


def test_the_size_is_known_beforehand(plan):
    store = open_store(plan.config.out)
    n_bytes = sum(2 * store.activations(*array).size for array in plan.manifest.arrays)
    assert 0 <= plan.n_missing * plan.sizing.row_bytes - n_bytes < plan.n_missing


def test_a_run_of_long_answers_decides_the_size_of_a_shard(tiny_model, tmp_path, monkeypatch):
    rows = sourced(30).with_columns(said=pl.Series(["a"] * 20 + ["a" * 997] * 10))
    token_bytes = 2 * (32 + 3 * 4 * 2)
    monkeypatch.setattr(sizing, "_MAX_LONG_FORM_SHARD_BYTES", 3000 * token_bytes)
    planned = plan_extraction(store_config(tiny_model, rows, tmp_path, task="long_form"))
    assert planned.sizing.shard_rows == 3


def test_capture_and_copy_give_the_same_values(plan, tiny_model, tmp_path):
    bare, copy = tmp_path / "bare", tmp_path / "copy"
    extract_here(tiny_model, sourced(12), bare, task="long_form", components="residual")
    capture_here(bare, components=CONTEXT, positions="tokens", layers="0-2")
    copy_store(Snapshot.open(plan.config.out), str(copy), CopyConfig(positions="tokens"))
    expected = open_store(plan.config.out)
    for other in map(open_store, (bare, copy)):
        for site in (CONTEXT, "tokens"), ("residual", "tokens"):
            np.testing.assert_allclose(
                other.activations(*site), expected.activations(*site), atol=0.01
            )
        assert other.samples()["token_ranges"].equals(expected.samples()["token_ranges"])

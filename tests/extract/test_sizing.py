from math import ceil
from pathlib import Path

import polars as pl
import pytest

from probestack import open_store
from probestack.config.extract import DEFAULT_COMPONENTS, DEFAULT_POSITIONS, ExtractConfig
from probestack.extract.plan import plan_extraction
from probestack.extract.sizing import estimate_sizes
from probestack.progress import size_text
from probestack.store.recipe import CaptureRecipe, ModelInfo
from probestack.store.snapshot import Snapshot
from tests.support.stores import extract_here, labelled_questions, store_config

# Parameters, layers, heads, key-value heads, head size.
MODELS = {
    "SmolLM2-135M": (135e6, 30, 9, 3, 64),
    "SmolLM2-1.7B": (1.71e9, 24, 32, 32, 64),
    "Llama 3.1 8B": (8.03e9, 32, 32, 8, 128),
    "Llama 3.1 70B": (70.6e9, 80, 64, 8, 128),
}


def manifest_of(name, like):
    n_parameters, n_layers, n_heads, n_kv_heads, head_size = MODELS[name]
    width = (n_heads * head_size,)
    info = ModelInfo(
        **like.model.model_dump(include={"architecture", "has_chat_template", "context_tokens"}),
        n_layers=n_layers,
        n_parameters=int(n_parameters),
        cache_values_per_token=2 * n_layers * n_kv_heads * head_size,
        shapes={"residual": width, "mlp": width, "attention": (n_heads, head_size)},
    )
    parts = {
        "model": like.recipe.model.model_copy(update={"dtype": "bfloat16"}),
        "decoding": like.recipe.decoding.model_copy(update={"max_new_tokens": 32}),
        "capture": CaptureRecipe(
            components=DEFAULT_COMPONENTS, positions=DEFAULT_POSITIONS, layers=range(n_layers)
        ),
    }
    return like.model_copy(update={"model": info, "recipe": like.recipe.model_copy(update=parts)})


@pytest.mark.parametrize("name", MODELS)
def test_the_docs_table_is_what_a_dry_run_calculates(name, trained_store):
    snapshot = Snapshot.open(trained_store)
    sizing = estimate_sizes(manifest_of(name, snapshot.manifest), ExtractConfig())
    # Each array is two files and each component one more. Besides: the group, the samples,
    # the commit and its mark.
    files = len(DEFAULT_COMPONENTS) * (2 * len(DEFAULT_POSITIONS) + 1) + 4
    cells = [name, size_text(sizing.worker_bytes), sizing.shard_rows]
    for n_rows in 10_000, 1_000_000:
        n_shards = ceil(n_rows / sizing.shard_rows)
        cells += [size_text(n_rows * sizing.row_bytes), f"{n_shards * files:,}"]
    page = (Path(__file__).parents[2] / "docs/experiments.md").read_text()
    assert f"| {' | '.join(map(str, cells))} |" in page


def test_the_estimate_counts_the_tokens_of_given_answers(tiny_model, tmp_path):
    rows = labelled_questions(6).with_columns(
        said=pl.Series(["é" * n for n in (1, 9, 30, 2, 80, 5)])
    )
    settings = {"positions": "last,tokens", "components": "mlp"}
    plan = extract_here(tiny_model, rows, tmp_path / "given", **settings)
    store = open_store(tmp_path / "given")
    stored_bytes = sum(2 * store.activations("mlp", name).size for name in ("last", "tokens"))
    assert plan.sizing.row_bytes == pytest.approx(stored_bytes / 6, abs=1)

    reading = {"from_store": tmp_path / "given"}
    again = store_config(tiny_model, None, tmp_path / "read", reading=reading, max_new_tokens=None)
    assert plan_extraction(again).sizing.row_bytes == pytest.approx(stored_bytes / 6, abs=1)

"""Make stores of any size and shape with the product's planner and writer, but no model."""

from math import prod
from pathlib import Path

import numpy as np
import polars as pl
from transformers import AutoTokenizer, LlamaConfig

import probestack
from probestack.config.experiment import DatasetConfig, StoreConfig
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.extract.plan import plan_extraction
from probestack.sites import ArrayName
from probestack.store.shards import write_shard

_N_TOKENS = 49_152
_N_FACTORS = 32


def questions(n_rows: int) -> pl.DataFrame:
    number = pl.int_range(n_rows)
    return pl.select(question=pl.format("What goes with number {}?", number), answer=pl.lit("a1"))


def weightless_model(folder: Path, n_layers: int, n_heads: int, head_size: int) -> str:
    """Save the files of a Llama that planning reads, without real weights."""
    LlamaConfig(
        vocab_size=_N_TOKENS,
        num_hidden_layers=n_layers,
        num_attention_heads=n_heads,
        hidden_size=n_heads * head_size,
    ).save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(folder)
    (folder / "model.safetensors").touch()
    return str(folder)


def fill(folder: Path, model: str, n_rows: int) -> None:
    """Write labelled rows with all components at the default positions.

    Features share a few strong factors, as real ones do, and one of those predicts the label.
    """
    random = np.random.default_rng(0)
    data, settings = DatasetConfig(path=questions(n_rows)), ExtractConfig(shots=0)
    plan = plan_extraction(StoreConfig(ModelConfig(name=model), data, settings, str(folder)))
    capture, shapes = plan.manifest.recipe.capture, plan.manifest.model.shapes
    loadings = {
        ArrayName(name, position): random.standard_normal(
            (_N_FACTORS, len(capture.layers) * prod(shapes[name])), np.float32
        )
        / np.arange(1, _N_FACTORS + 1, dtype=np.float32)[:, None] ** 0.5
        for name in capture.components
        for position in capture.positions
    }
    for shard in plan.claim():
        number, rows = shard.number, shard.rows
        wrong = random.random(len(rows)) < 0.5
        factors = random.standard_normal((len(rows), _N_FACTORS), np.float32)
        factors[:, _N_FACTORS // 2] += wrong
        activations = {
            site: (
                factors @ loading + random.random((len(rows), loading.shape[1]), np.float32)
            ).reshape(len(rows), len(capture.layers), *shapes[site[0]])
            for site, loading in loadings.items()
        }
        write_shard(plan.files, number, _answered(rows, wrong, random), activations)
    probestack.label_store(folder, "match")


def _answered(rows: pl.DataFrame, wrong: np.ndarray, random: np.random.Generator) -> pl.DataFrame:
    n = len(rows)
    return rows.with_columns(
        draw=0,
        prompt_ids=pl.Series(random.integers(_N_TOKENS, size=(n, 150))),
        response=pl.Series(np.where(wrong, "b2", "a1")),
        response_ids=pl.Series(random.integers(_N_TOKENS, size=(n, 4))),
        response_tokens=pl.lit(["a"] * 4),
        token_logprobs=pl.Series(-random.random((n, 4), np.float32)).arr.to_list(),
        token_entropies=pl.Series(random.random((n, 4))),
        finish_reason=pl.lit("stop"),
    )

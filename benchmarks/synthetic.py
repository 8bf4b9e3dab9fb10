"""Make stores of any size and shape with the product's planner and writer, but no model."""

from math import prod
from pathlib import Path

import numpy as np
import polars as pl
from transformers import AutoTokenizer, LlamaConfig

import probestack
from probestack.config.experiment import DatasetConfig, StoreConfig
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.extract.labelling import label_extraction
from probestack.extract.plan import plan_extraction
from probestack.methods.spans.tokens import AnswerTokens
from probestack.sites import ArrayName
from probestack.store.shards import write_shard
from probestack.store.snapshot import Snapshot

_N_TOKENS = 49_152
_N_FACTORS = 32
_ANSWER_TOKENS, _SPAN_TOKENS, _WORD_CHARACTERS = 200, 20, 5
_N_NOISES = 100_000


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


def fill_with_spans(folder: Path, model: str, n_tokens: int) -> None:
    """Write long answers with the default capture for spans. Each word is one token.

    Half the answers have a span, whose tokens are shifted along one direction in every layer.
    """
    random, n_rows = np.random.default_rng(0), n_tokens // _ANSWER_TOKENS
    starts = _WORD_CHARACTERS * random.integers(_ANSWER_TOKENS - _SPAN_TOKENS, size=n_rows)
    spans = [
        [{"start": start, "end": start + _WORD_CHARACTERS * _SPAN_TOKENS - 1}] * (number % 2)
        for number, start in enumerate(starts.tolist())
    ]
    texts = {name: _texts(n_rows, random) for name in ("context", "response")}
    data = DatasetConfig(path=pl.DataFrame(texts | {"spans": spans}))
    plan = plan_extraction(StoreConfig(ModelConfig(name=model), data, ExtractConfig(), str(folder)))
    noise = {
        array: random.standard_normal(
            (_N_NOISES, len(layers), *plan.manifest.model.shapes[array.component]), np.float32
        )
        for array, layers in plan.manifest.arrays.items()
    }
    for shard in plan.claim():
        samples = _with_tokens(shard.rows, random)
        is_inside = AnswerTokens.of(samples).characters_in(samples["spans"]) > 0
        drawn = random.integers(_N_NOISES, size=len(is_inside))
        activations = {array: values[drawn] for array, values in noise.items()}
        for values in activations.values():
            values[is_inside, ..., 0] += 0.5
        write_shard(plan.files, shard.number, samples, activations)
    label_extraction(Snapshot.open(folder), plan.training_labels, data, plan.rows)


def _texts(n_rows: int, random: np.random.Generator) -> pl.Series:
    words = pl.Series(random.integers(1000, 2000, n_rows * _ANSWER_TOKENS)).cast(pl.String)
    return words.reshape((n_rows, _ANSWER_TOKENS)).arr.join(" ")


def _with_tokens(rows: pl.DataFrame, random: np.random.Generator) -> pl.DataFrame:
    shape = len(rows), _ANSWER_TOKENS
    starts = np.broadcast_to(_WORD_CHARACTERS * np.arange(_ANSWER_TOKENS), shape)
    return rows.with_columns(
        draw=0,
        prompt_ids=pl.Series(random.integers(_N_TOKENS, size=shape)),
        response_ids=pl.Series(random.integers(_N_TOKENS, size=shape)),
        response_tokens=pl.col("response").str.split(" "),
        token_ranges=pl.Series(np.stack([starts, starts + _WORD_CHARACTERS - 1], -1)).arr.to_list(),
        token_logprobs=pl.Series(-random.random(shape, np.float32)).arr.to_list(),
        token_entropies=pl.Series(random.random(shape)),
        finish_reason=pl.lit("given"),
    )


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

"""Estimate the disk and memory that an extraction needs, from the model's sizes."""

from dataclasses import dataclass
from math import prod

from probestack.cluster.resources import RUNTIME_BYTES
from probestack.config.extract import ExtractConfig
from probestack.engine.requests import Budget
from probestack.sites import TOKENS
from probestack.store.manifest import Manifest

_STORED_BYTES = 2
_MAX_SHARD_ROWS = 256
_MAX_SHARD_BYTES = 2**30
_TYPICAL_QUESTION_TOKENS = 64


@dataclass(frozen=True)
class Sizing:
    """The sizes of a stored row, of a shard and of a worker."""

    row_bytes: int
    """The bytes on disk for one question. With the `tokens` position, this is an upper bound."""
    shard_rows: int
    worker_bytes: int


def estimate_sizes(manifest: Manifest, settings: ExtractConfig) -> Sizing:
    """Choose the number of rows in a shard, and estimate the disk and memory that follow."""
    recipe, info = manifest.recipe, manifest.model
    capture, max_new_tokens = recipe.capture, recipe.decoding.max_new_tokens
    state = sum(
        len(info.layers_with(name, capture.layers)) * prod(info.shapes[name])
        for name in capture.components
    )
    states_per_row = sum(max_new_tokens if name == TOKENS else 1 for name in capture.positions)
    n_answers = 1 + recipe.decoding.samples
    row_bytes = (
        _STORED_BYTES * state * states_per_row * (n_answers if capture.sample_activations else 1)
    )
    shard_rows = settings.shard_size or max(1, min(_MAX_SHARD_ROWS, _MAX_SHARD_BYTES // row_bytes))

    itemsize = 4 if recipe.model.dtype == "float32" else 2
    batch_rows = min(shard_rows * n_answers, settings.batch_size or Budget.rows)
    tokens = batch_rows * (_TYPICAL_QUESTION_TOKENS + max_new_tokens)
    cache = tokens * info.cache_values_per_token * itemsize
    slots = min(Budget.slot_bytes, cache + batch_rows * (len(capture.positions) + 3) * state * 4)
    # A worker holds two shards in float32, since one is written while the next is decoded.
    shards = 2 * 2 * shard_rows * row_bytes
    worker_bytes = info.n_parameters * itemsize + slots + shards
    return Sizing(row_bytes, shard_rows, worker_bytes + RUNTIME_BYTES)

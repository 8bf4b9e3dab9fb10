"""Estimate the disk and memory that an extraction needs, from the model's sizes."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, prod

import numpy as np
import polars as pl

from probestack.cluster.resources import RUNTIME_BYTES
from probestack.config.extract import LONG_FORM, ExtractConfig
from probestack.engine.requests import Budget
from probestack.models.prompts import PromptBuilder
from probestack.sites import TOKENS
from probestack.store.arrays import STORED_BYTES
from probestack.store.manifest import Manifest

_MAX_SHARD_ROWS = 256
_MAX_SHARD_BYTES = 2**30
_MAX_LONG_FORM_SHARD_BYTES = 2**28
"""Long answers take long to read, so smaller shards lose less work when a run is interrupted."""
_TYPICAL_QUESTION_TOKENS = 64
_MAX_ROWS_MEASURED = 1000
_SEAM_CHARACTERS = 32

AnswerLengths = float | np.ndarray
"""The number of tokens in each row's answer, or the mean of those."""


@dataclass(frozen=True)
class Sizing:
    """The sizes of a stored row, of a shard and of a worker."""

    row_bytes: int
    """The bytes on disk for one question. With the `tokens` position, this is the mean over the
    rows, in which an answer that is yet to be generated counts with the most tokens it may have."""
    shard_rows: int
    worker_bytes: int


def answer_tokens(rows: pl.DataFrame, prompts: PromptBuilder, if_generated: int) -> AnswerLengths:
    """Measure the rows' answers. Long ones differ so much that each of them is tokenised."""
    if prompts.recipe.task != LONG_FORM:
        return mean_answer_tokens(rows, prompts, if_generated)
    # The prompt's seam with an answer matters, and a long context before it does not.
    chunks = rows.with_columns(pl.col("context").str.tail(_SEAM_CHARACTERS)).iter_slices(
        _MAX_ROWS_MEASURED
    )
    given = (row.given_ids for chunk in chunks for row in prompts.tokenize(chunk))
    return np.array([if_generated if ids is None else len(ids) for ids in given])


def mean_answer_tokens(rows: pl.DataFrame, prompts: PromptBuilder, if_generated: int) -> float:
    """Return the mean number of tokens in the rows' answers.

    Of many given answers, only some are tokenised, and their tokens per byte stand for the rest.
    """
    given = rows.filter(pl.col("response").is_not_null())
    n_tokens = float(if_generated * (len(rows) - len(given)))
    if n_bytes := given["response"].str.len_bytes().cast(pl.Int64).sum():
        # The prompt's seam with an answer matters, and a long context before it does not.
        written = given.filter(pl.col("response") != "").with_columns(context=None)
        some = written.gather_every(ceil(len(written) / _MAX_ROWS_MEASURED))
        n_measured = sum(len(row.given_ids or ()) for row in prompts.tokenize(some))
        n_tokens += n_measured * float(n_bytes) / float(some["response"].str.len_bytes().sum())
    return n_tokens / len(rows)


def estimate_sizes(
    manifest: Manifest,
    settings: ExtractConfig,
    answer_tokens: Sequence[AnswerLengths] | None = None,
) -> Sizing:
    """Choose the number of rows in a shard, and estimate the disk and memory that follow.

    `answer_tokens` has the length of each draw. The default is the recipe's token limit.
    """
    recipe, info = manifest.recipe, manifest.model
    capture, n_answers = recipe.capture, 1 + recipe.decoding.samples
    lengths = answer_tokens or [recipe.decoding.max_new_tokens] * n_answers
    state = sum(
        len(info.layers_with(name, capture.layers_of(name))) * prod(info.shapes[name])
        for name in capture.components
    )
    states_per_row = sum(
        length if name == TOKENS else 1
        for name in capture.positions
        for length in (lengths if capture.sample_activations else lengths[:1])
    )
    sizes = STORED_BYTES * state * np.atleast_1d(states_per_row).astype(float)
    row_bytes = max(1, ceil(sizes.mean()))
    limit = _MAX_LONG_FORM_SHARD_BYTES if recipe.prompt.task == LONG_FORM else _MAX_SHARD_BYTES
    shard_rows = settings.shard_size or _rows_within(sizes, limit)

    itemsize = 4 if recipe.model.dtype == "float32" else 2
    batch_rows = min(shard_rows * n_answers, settings.batch_size or Budget.rows)
    tokens = batch_rows * (_TYPICAL_QUESTION_TOKENS + ceil(max(map(np.mean, lengths))))
    cache = tokens * info.cache_values_per_token * itemsize
    slots = min(Budget.slot_bytes, cache + batch_rows * (len(capture.positions) + 3) * state * 4)
    # A worker holds two shards in float32, since one is written while the next is decoded.
    shards = 2 * 2 * shard_rows * row_bytes
    worker_bytes = info.n_parameters * itemsize + slots + shards
    return Sizing(row_bytes, shard_rows, worker_bytes + RUNTIME_BYTES)


def _rows_within(sizes: np.ndarray, limit: int) -> int:
    """Return the most rows that a shard may have, so that no run of as many exceeds the limit."""
    # Rows of the mean size follow, which also lets one size stand for all rows.
    totals = np.cumsum([0, *sizes, *[sizes.mean()] * _MAX_SHARD_ROWS])
    counts = range(1, _MAX_SHARD_ROWS + 1)
    return max(1, bisect_right(counts, limit, key=lambda n: (totals[n:] - totals[:-n]).max()))

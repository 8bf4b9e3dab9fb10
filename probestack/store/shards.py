"""Shards: the one writer of samples and activations, and the list of those committed."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.metadata import version

import numpy as np
import polars as pl
from pydantic import Field

from probestack.store import schema
from probestack.store.arrays import ArrayEntry, write_arrays
from probestack.store.commits import Attempt, Commit, commit, record_path
from probestack.store.files import Files
from probestack.store.records import digest_of, numbered_records, sha256

SAMPLES_FILE = "samples.parquet"


class ShardCommit(Commit):
    rows: int
    """Of the input, however many draws each has. Zero for a shard that was withdrawn."""
    digest: str = ""
    arrays: dict[str, ArrayEntry] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)


def shard_stem(number: int) -> str:
    return f"shards/{number:05d}"


def rows_digest(rows: pl.DataFrame) -> str:
    """Identifies the input rows of a shard, in their order."""
    return table_digest(rows.select("id", "input_digest"))


def table_digest(table: pl.DataFrame) -> str:
    return sha256(table.write_csv().encode())[:16]


def write_shard(
    files: Files,
    number: int,
    samples: pl.DataFrame,
    activations: Mapping[tuple[str, str], np.ndarray],
    libraries: tuple[str, ...] = (),
    sample_activations: bool = False,
) -> bool:
    """Commit a shard; False if it was already. `libraries` have their versions recorded."""
    if not samples.select(pl.col("token_logprobs").list.sum().is_finite().all()).item():
        raise FloatingPointError("log-probabilities are not finite")
    answers = samples.select("question", "references", "response").iter_rows()
    digested = samples.with_columns(answer_digest=pl.Series([digest_of(row) for row in answers]))
    table = schema.conform(digested, schema.SAMPLES).with_columns(
        _untyped_if_empty(samples["input"])
    )

    mains = table.filter(draw=0)
    lengths = (table if sample_activations else mains)["response_ids"].list.len().to_numpy()

    def write(attempt: Attempt) -> ShardCommit:
        attempt.write_table(SAMPLES_FILE, table)
        arrays = write_arrays(attempt, activations, lengths)
        versions = _versions(("probestack", "zarr", "polars", *libraries))
        return ShardCommit(
            rows=len(mains), digest=rows_digest(mains), arrays=arrays, versions=versions
        )

    return commit(files, shard_stem(number), write)


def _untyped_if_empty(inputs: pl.Series) -> pl.Series:
    """An empty column must not impose its guessed type on the values that later rows bring."""
    if inputs.dtype != pl.Struct:
        return inputs
    fields = inputs.struct.unnest()
    empty = {field.name: None for field in fields if field.null_count() == len(field)}
    return fields.with_columns(**empty).to_struct(inputs.name)


@cache
def _versions(libraries: tuple[str, ...]) -> dict[str, str]:
    return {library: version(library) for library in libraries}


def read_commits(files: Files) -> dict[int, ShardCommit]:
    numbers = numbered_records(files, "commits")
    paths = [record_path(shard_stem(number)) for number in numbers]
    with ThreadPoolExecutor() as pool:
        return dict(zip(numbers, pool.map(partial(ShardCommit.read, files), paths), strict=True))

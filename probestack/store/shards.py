"""Write and read shards, which hold a store's samples and activations."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from itertools import pairwise, product

import numpy as np
import polars as pl
from pydantic import Field

from probestack.sites import Activations, ArrayName
from probestack.store import schema
from probestack.store.arrays import ArrayEntry, read_chunk, write_arrays
from probestack.store.commits import Attempt, Commit, commit, record_path
from probestack.store.files import Files
from probestack.store.manifest import MANIFEST, Manifest
from probestack.store.records import digest_of, numbered_records, sha256

SAMPLES_FILE = "samples.parquet"

_READING_THREADS = 8
_EVERY_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


class ShardCommit(Commit):
    rows: int
    """The number of input rows, however many draws each has. It is zero for a withdrawn shard."""
    digest: str = ""
    fingerprint: str = ""
    """The fingerprint of the store that the shard was written to. Release 1 did not record it."""
    arrays: dict[str, ArrayEntry] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def withdrawal(cls) -> "ShardCommit":
        """Make the commit that closes a planned shard without any rows."""
        return cls(rows=0)

    @property
    def is_withdrawal(self) -> bool:
        return self.rows == 0


@dataclass(frozen=True)
class Shard:
    """The input rows that one task extracts, and the number that they are committed under."""

    number: int
    rows: pl.DataFrame


def shard_stem(number: int) -> str:
    return f"shards/{number:05d}"


def rows_digest(rows: pl.DataFrame) -> str:
    """Return a hash that identifies a shard's input rows and their order."""
    return table_digest(rows.select("id", "input_digest"))


def table_digest(table: pl.DataFrame) -> str:
    return sha256(table.write_csv().encode())[:16]


def write_shard(
    files: Files,
    number: int,
    samples: pl.DataFrame,
    activations: Activations,
    libraries: tuple[str, ...] = (),
    sample_activations: bool = False,
) -> bool:
    """Commit a shard, and return False if it was committed already.

    The commit records the versions of `libraries`.
    """
    if not samples.select(pl.col("token_logprobs").list.sum().is_finite().all()).item():
        raise FloatingPointError("log-probabilities are not finite")
    answers = samples.select("question", "references", "response").iter_rows()
    digested = samples.with_columns(answer_digest=pl.Series([digest_of(row) for row in answers]))
    table = schema.conform(digested, schema.SAMPLES).with_columns(
        _untyped_if_empty(samples["input"])
    )

    main_answers = table.filter(draw=0)
    lengths = (table if sample_activations else main_answers)["response_ids"].list.len().to_numpy()

    def write(attempt: Attempt) -> ShardCommit:
        attempt.write_table(SAMPLES_FILE, table)
        arrays = write_arrays(attempt, activations, lengths)
        versions = _versions(("probestack", "zarr", "polars", *libraries))
        return ShardCommit(
            rows=len(main_answers),
            digest=rows_digest(main_answers),
            fingerprint=Manifest.read(files, MANIFEST).fingerprint,
            arrays=arrays,
            versions=versions,
        )

    return commit(files, shard_stem(number), write)


def _untyped_if_empty(inputs: pl.Series) -> pl.Series:
    """Give empty input columns the null type, so that a guessed type does not bind later rows."""
    if inputs.dtype != pl.Struct:
        return inputs
    fields = inputs.struct.unnest()
    empty = {field.name: None for field in fields if field.null_count() == len(field)}
    return fields.with_columns(**empty).to_struct(inputs.name)


@cache
def _versions(libraries: tuple[str, ...]) -> dict[str, str]:
    return {library: version(library) for library in libraries}


def read_commits(files: Files) -> dict[int, ShardCommit]:
    """Read the commit record of every shard, by number."""
    numbers = numbered_records(files, "commits")
    paths = [record_path(shard_stem(number)) for number in numbers]
    with ThreadPoolExecutor() as pool:
        return dict(zip(numbers, pool.map(partial(ShardCommit.read, files), paths), strict=True))


@dataclass(frozen=True)
class Slice:
    """The part of one array that a reader wants."""

    array: ArrayName
    layer_indices: Sequence[int]
    """The indices among the stored layers, which need not be the model's layer numbers."""
    heads: Sequence[int] | None
    rows: np.ndarray | None
    """Distinct indices along the first axis, counted over all shards. None means all rows."""


def read_slice(
    files: Files, shards: Sequence[ShardCommit], wanted: Slice, features: tuple[int, ...]
) -> np.ndarray:
    """Read a slice as float32 of shape (row, layer, *features), with only the wanted heads."""
    starts = np.cumsum([0, *(shard.arrays[str(wanted.array)].shape[0] for shard in shards)])
    rows = np.arange(starts[-1]) if wanted.rows is None else wanted.rows
    if wanted.heads is not None:
        features = (len(wanted.heads), *features[1:])
    result = np.empty((len(rows), len(wanted.layer_indices), *features), np.float32)
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    spans = [slice(*span) for span in pairwise(np.searchsorted(rows, starts))]

    def fill(task: tuple[int, int]) -> None:
        number, layer = task
        shard, span = shards[number], spans[number]
        entry = shard.arrays[str(wanted.array)]
        chunk = read_chunk(
            files, shard.folder, str(wanted.array), entry, wanted.layer_indices[layer]
        )
        if wanted.heads is not None:
            chunk = chunk.take(wanted.heads, axis=1)
        if span.stop - span.start < len(chunk):
            chunk = chunk[rows[span] - starts[number]]
        _widen(chunk, result[span, layer])

    needed = [number for number, span in enumerate(spans) if span.stop > span.start]
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        list(pool.map(fill, product(needed, range(len(wanted.layer_indices)))))
    return result if (order[:-1] < order[1:]).all() else result[np.argsort(order)]


def _widen(chunk: np.ndarray, out: np.ndarray) -> None:
    if chunk.dtype == np.float16:
        # A look-up is several times as fast as numpy's conversion, which is done in software.
        _EVERY_FLOAT16.take(chunk.view(np.uint16), out=out, mode="wrap")
    else:
        out[...] = chunk

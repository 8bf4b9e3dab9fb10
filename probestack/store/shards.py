"""Write and read shards, which hold a store's samples and activations."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

import polars as pl
from pydantic import Field

from probestack.sites import Activations
from probestack.store import schema
from probestack.store.arrays import ArrayEntry, write_arrays
from probestack.store.commits import Attempt, Commit, commit, record_path
from probestack.store.files import Files
from probestack.store.manifest import MANIFEST, Manifest
from probestack.store.records import digest_of, numbered_records, sha256

SAMPLES_FILE = "samples.parquet"
COUNTED = "split", "finish_reason"
"""The columns whose values a shard's commit counts."""


class ShardCommit(Commit):
    rows: int
    """The number of input rows, however many draws each has. It is zero for a withdrawn shard."""
    digest: str = ""
    fingerprint: str = ""
    """The fingerprint of the store that the shard was written to. Release 1 did not record it."""
    counts: dict[str, dict[str, int]] = Field(default_factory=dict)
    """The result of `count_values`, which release 1 did not record."""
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


def count_values(main_answers: pl.DataFrame) -> dict[str, dict[str, int]]:
    """Count the answers that have each value, for each of the `COUNTED` columns."""
    return {column: Counter(main_answers[column].drop_nulls()) for column in COUNTED}


def table_digest(table: pl.DataFrame) -> str:
    """Hash a table's values. A column `spans` counts as JSON, since CSV has no lists."""
    if "spans" in table.columns:
        table = table.with_columns(pl.struct("spans").struct.json_encode())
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
    digested = samples.with_columns(answer_digest=_answer_digests(samples))
    table = schema.conform_samples(digested).with_columns(_untyped_if_empty(samples["input"]))

    main_answers = table.filter(draw=0)
    lengths = (table if sample_activations else main_answers)["response_ids"].list.len().to_numpy()

    def write(attempt: Attempt) -> ShardCommit:
        attempt.write_table(SAMPLES_FILE, table)
        arrays = write_arrays(attempt, activations, lengths)
        versions = versions_of(*libraries)
        return ShardCommit(
            rows=len(main_answers),
            digest=rows_digest(main_answers),
            fingerprint=Manifest.read(files, MANIFEST).fingerprint,
            counts=count_values(main_answers),
            arrays=arrays,
            versions=versions,
        )

    return commit(files, shard_stem(number), write)


def _answer_digests(samples: pl.DataFrame) -> pl.Series:
    """Hash all that a verdict depends on. A letter means another answer among other choices."""
    texts = "question", "references", "response", "choices"
    answers = schema.with_optional_inputs(samples).select(texts).iter_rows()
    return pl.Series([digest_of(row if row[-1] else row[:-1]) for row in answers])


def _untyped_if_empty(inputs: pl.Series) -> pl.Series:
    """Give empty input columns the null type, so that a guessed type does not bind later rows."""
    if inputs.dtype != pl.Struct:
        return inputs
    fields = inputs.struct.unnest()
    empty = {field.name: None for field in fields if field.null_count() == len(field)}
    return fields.with_columns(**empty).to_struct(inputs.name)


@cache
def versions_of(*libraries: str) -> dict[str, str]:
    """Return the versions of these libraries, and of those that write every store."""
    return {name: version(name) for name in ("probestack", "zarr", "polars", *libraries)}


def read_commits(files: Files) -> dict[int, ShardCommit]:
    """Read the commit record of every shard, by number."""
    numbers = numbered_records(files, "commits")
    paths = [record_path(shard_stem(number)) for number in numbers]
    return dict(zip(numbers, ShardCommit.read_all(files, paths), strict=True))

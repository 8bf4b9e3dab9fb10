"""Scan the samples of many shards as one lazy table.

Values are decoded only from bytes that have matched their checksum, and only for the columns that a
query reads.
"""

from collections.abc import Sequence
from itertools import groupby

import polars as pl

from probestack.store import schema
from probestack.store.files import Files, read_each
from probestack.store.shards import SAMPLES_FILE, ShardCommit

_NO_ROWS = pl.LazyFrame(schema={**schema.SAMPLES, "input": pl.Null})


def scan_samples(files: Files, shards: Sequence[ShardCommit]) -> pl.LazyFrame:
    """Check the shards' files of samples, and return their rows in order."""
    contents = read_each(lambda shard: shard.read_file(files, SAMPLES_FILE), shards)
    # The schemas may differ, because a growing question file may gain columns under `input`.
    scans = (pl.scan_parquet(list(alike)) for _, alike in groupby(contents, _schema_bytes))
    return pl.concat([_NO_ROWS, *scans], how="diagonal_relaxed")


def _schema_bytes(parquet: bytes) -> bytes:
    """Return a file's footer from its Arrow schema on, or the whole file if it has no such schema.

    Files that agree in these bytes have the same columns and types. Parsing each footer to find
    that out would take longer than decoding a column.
    """
    # The last eight bytes are the footer's length and the format's mark.
    return parquet[max(0, parquet.rfind(b"ARROW:schema")) : -8]

"""Read stored answers and their tokens' activations a shard at a time, in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from probestack.sites import ArrayName
from probestack.store import schema
from probestack.store.shards import SAMPLES_FILE, ShardCommit
from probestack.store.snapshot import Snapshot

ANSWER_COLUMNS = "question", "context", "response", "token_ranges", *schema.TOKEN_SCORES
"""The columns of the samples that a span detector reads."""


@dataclass(frozen=True)
class ShardAnswers:
    """Some answers of one shard, in the store's order. Nothing that is read of them is kept."""

    snapshot: Snapshot
    shard: ShardCommit
    first_place: int
    """The index in the store of the shard's first row."""
    rows: pl.DataFrame
    """The caller's columns for these answers, and each one's `place` in the store."""

    def table(self) -> pl.DataFrame:
        """Return `rows` with the `ANSWER_COLUMNS`."""
        samples = self.shard.scan_table(self.snapshot.files, SAMPLES_FILE).select(ANSWER_COLUMNS)
        return self.rows.with_columns(samples.collect()[self.rows["place"] - self.first_place])

    def read(self, array: ArrayName, layers: list[int]) -> np.ndarray:
        """Read some layers of an array of tokens, as (token, layer, *features)."""
        return self.snapshot.read(*array, layers, rows=self.rows["place"].to_numpy())


def by_shard(snapshot: Snapshot, rows: pl.DataFrame) -> Iterator[ShardAnswers]:
    """Divide the answers that `rows` has the keys of among the shards that hold them."""
    rows = rows.with_columns(place=snapshot.places_of(rows).astype(np.int64)).sort("place")
    places, first_place = rows["place"].to_numpy(), 0
    for shard in snapshot.shards:
        end = first_place + snapshot.n_draws * shard.rows
        start, stop = np.searchsorted(places, [first_place, end]).tolist()
        if start < stop:
            yield ShardAnswers(snapshot, shard, first_place, rows[start:stop])
        first_place = end

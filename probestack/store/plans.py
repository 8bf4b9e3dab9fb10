"""Plans: which rows belong to which shard, settled before any of them is decoded.

A row is in at most one shard that can still be committed, whatever processes run at once. A new
plan is made only when every earlier shard is committed, withdrawn, or taken over unchanged.
"""

from collections.abc import Callable
from math import ceil

import polars as pl

from probestack.store.commits import record_path, unwritable
from probestack.store.files import Files
from probestack.store.manifest import Manifest
from probestack.store.records import Fields, Record, numbered_records
from probestack.store.shards import ShardCommit, read_commits, rows_digest, shard_stem


class PlannedShard(Fields):
    rows: int
    digest: str


class Plan(Record):
    """Filed under the number of its first shard."""

    shards: tuple[PlannedShard, ...]
    manifest: Manifest
    """A spare copy, for repair."""


def plan_path(first_shard: int) -> str:
    return f"plans/{first_shard:05d}.json"


def planned_shards(files: Files) -> dict[int, PlannedShard]:
    return {
        first + offset: shard
        for first in numbered_records(files, "plans")
        for offset, shard in enumerate(Plan.read(files, plan_path(first)).shards)
    }


def even_shards(n_rows: int, most_rows: int) -> list[int]:
    """Sizes of the fewest shards that hold the rows, as equal as can be."""
    n_shards = ceil(n_rows / most_rows)
    return [n_rows // n_shards + (index < n_rows % n_shards) for index in range(n_shards)]


def claim_shards(
    files: Files,
    manifest: Manifest,
    lacking: Callable[[dict[int, ShardCommit]], pl.DataFrame],
    most_rows: int,
) -> dict[int, pl.DataFrame]:
    """Give a shard number to each of the rows that `lacking` finds absent from the commits."""
    try:
        while True:
            # Plans first: a commit that lands in between is then of a shard that we know.
            planned = planned_shards(files)
            commits = read_commits(files)
            rows = lacking(commits)
            claimed = _take_over(files, planned, commits, rows)
            if claimed is None:
                continue
            rest = rows[sum(map(len, claimed.values())) :]
            first = max([*planned, *commits], default=-1) + 1
            if set(planned_shards(files)) != set(planned):
                continue
            if (fresh := _plan(files, manifest, first, rest, most_rows)) is not None:
                return claimed | fresh
    except OSError as error:
        raise unwritable(files, "a plan", error) from None


def _take_over(
    files: Files,
    planned: dict[int, PlannedShard],
    commits: dict[int, ShardCommit],
    rows: pl.DataFrame,
) -> dict[int, pl.DataFrame] | None:
    """Resume the open shards that hold the next rows; withdraw the others. None on a lost race."""
    claimed, start = {}, 0
    for number, shard in planned.items():
        if number in commits:
            continue
        candidate = rows[start : start + shard.rows]
        if rows_digest(candidate) == shard.digest:
            claimed[number] = candidate
            start += shard.rows
        elif not ShardCommit(rows=0).create(files, record_path(shard_stem(number))):
            return None
    return claimed


def _plan(
    files: Files, manifest: Manifest, first: int, rows: pl.DataFrame, most_rows: int
) -> dict[int, pl.DataFrame] | None:
    fresh, start = {}, 0
    for number, size in enumerate(even_shards(len(rows), most_rows), first):
        fresh[number] = rows[start : start + size]
        start += size
    shards = [PlannedShard(rows=len(part), digest=rows_digest(part)) for part in fresh.values()]
    plan = Plan(shards=tuple(shards), manifest=manifest)
    return fresh if not fresh or plan.create(files, plan_path(first)) else None

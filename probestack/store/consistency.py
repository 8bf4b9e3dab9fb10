"""Notice the plans and shards that do not belong in a store, although their files are intact.

That happens when one store is copied over another.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import polars as pl

from probestack.errors import DamagedStoreError
from probestack.store import schema
from probestack.store.commits import marked_attempts, record_path
from probestack.store.files import Files
from probestack.store.manifest import Manifest
from probestack.store.plans import Plan, fingerprint_problem, plan_path
from probestack.store.records import damaged
from probestack.store.shards import ShardCommit, shard_stem


class _PlannedNumbers(NamedTuple):
    """What the plans say about each shard number."""

    digests: dict[int, set[str]]
    """The digests that the store's own plans give it."""
    foreign: set[int]
    """The numbers that another store's plans list, or may have listed."""


def foreign_records(
    files: Files, manifest: Manifest, plans: Mapping[int, Plan], commits: Mapping[int, ShardCommit]
) -> Iterator[DamagedStoreError]:
    """Yield an error for each plan and shard that came from another store.

    `commits` must have been read before `plans`. No file is read unless a shard has no plan.
    """
    shards = _PlannedNumbers({}, set())
    for first, plan in plans.items():
        if problem := fingerprint_problem(plan.manifest.fingerprint, manifest):
            yield damaged(files, plan_path(first), problem)
            shards.foreign.update(range(first, first + len(plan.shards)))
            continue
        for number, shard in enumerate(plan.shards, first):
            shards.digests.setdefault(number, set()).add(shard.digest)
    unplanned = commits.keys() - shards.digests.keys()
    # A shard may merely have lost its plan, unless there are signs of a second store.
    if unplanned and has_replaced_commits(files, commits):
        shards.foreign.update(unplanned)
    for number, commit in commits.items():
        if problem := _shard_problem(number, commit, manifest, shards):
            yield damaged(files, record_path(shard_stem(number)), problem)


def has_replaced_commits(files: Files, commits: Mapping[int, ShardCommit]) -> bool:
    """Return whether a shard was once committed from another folder than it is now."""
    winners = {shard_stem(number): commit.folder for number, commit in commits.items()}
    others = marked_attempts(files, "shards", without=set(winners.values()))
    return any(stem in winners for stem, _ in others)


def _shard_problem(
    number: int, commit: ShardCommit, manifest: Manifest, shards: _PlannedNumbers
) -> str | None:
    if problem := commit.fingerprint and fingerprint_problem(commit.fingerprint, manifest):
        return problem
    if number in shards.digests:
        is_planned = commit.is_withdrawal or commit.digest in shards.digests[number]
        return None if is_planned else "holds other rows than its plan lists"
    # Only the shards of release 1 have no fingerprint that shows where they belong.
    is_foreign = number in shards.foreign and not commit.fingerprint
    return "belongs to another store's plan" if is_foreign else None


def repeating_shards(files: Files, keys: pl.DataFrame) -> Iterator[DamagedStoreError]:
    """Yield an error for each shard that repeats an earlier row. `keys` has each row's `shard`."""
    repeats = keys.filter(~pl.struct(schema.KEY).is_first_distinct())
    found = repeats.group_by("shard").agg(pl.len(), pl.first("id")).sort("shard")
    for number, n_rows, example in found.iter_rows():
        problem = f"repeats {n_rows:,} of the rows of earlier shards, such as {example!r:.60}"
        yield damaged(files, record_path(shard_stem(number)), problem)

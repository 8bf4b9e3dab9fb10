"""Plan which rows belong to which shard, before any of them is decoded.

However many processes run at once, a row is in at most one shard that can still be committed. A new
plan is made only when every earlier shard is committed, withdrawn, or taken over unchanged.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate, pairwise
from math import ceil

import polars as pl

from probestack.config.extract import LONG_FORM
from probestack.progress import note
from probestack.store.commits import record_path, unwritable
from probestack.store.files import Files
from probestack.store.manifest import Manifest
from probestack.store.records import Record, StoredFields, numbered_records
from probestack.store.shards import Shard, ShardCommit, read_commits, rows_digest, shard_stem


class PlannedShard(StoredFields):
    rows: int
    digest: str

    @classmethod
    def placeholder(cls, n_rows: int) -> "PlannedShard":
        """Make a shard that no input rows can match."""
        return cls(rows=n_rows, digest="")

    @property
    def is_placeholder(self) -> bool:
        return not self.digest


class Plan(Record):
    """A list of consecutive shards. Its file is named after the number of the first."""

    shards: tuple[PlannedShard, ...]
    manifest: Manifest
    """A spare copy of the manifest, for repair."""


def plan_path(first_shard: int) -> str:
    return f"plans/{first_shard:05d}.json"


def read_plans(files: Files) -> dict[int, Plan]:
    """Read every plan, by the number of its first shard."""
    return {first: Plan.read(files, plan_path(first)) for first in numbered_records(files, "plans")}


def fingerprint_problem(fingerprint: str, manifest: Manifest) -> str | None:
    """Say what is wrong with a record that holds this fingerprint, if it is not the store's."""
    if fingerprint == manifest.fingerprint:
        return None
    return (
        f"comes from a store with other settings (its fingerprint is {fingerprint}, and the "
        f"manifest's is {manifest.fingerprint})"
    )


def planned_shards(files: Files) -> dict[int, PlannedShard]:
    """Read the shards of all plans, by number."""
    return shards_of(read_plans(files))


def shards_of(plans: dict[int, Plan]) -> dict[int, PlannedShard]:
    """Return the shards of these plans, by number."""
    return {n: each for first, plan in plans.items() for n, each in enumerate(plan.shards, first)}


def even_shards(n_rows: int, max_rows: int) -> list[int]:
    """Return the sizes of the fewest shards that hold the rows, as nearly equal as possible."""
    n_shards = ceil(n_rows / max_rows)
    return [n_rows // n_shards + (index < n_rows % n_shards) for index in range(n_shards)]


def shards_by_group(groups: pl.Series, max_rows: int) -> list[int]:
    """Return as many sizes as `even_shards`, with each cut moved to the nearest start of a group.

    A cut stays inside a group if moving it would leave some shard with more than `max_rows`.
    """
    starts, n_rows = groups.ne_missing(groups.shift()).arg_true().to_list(), len(groups)
    even, cuts = list(accumulate(even_shards(n_rows, max_rows))), [0]
    for n_later, cut in zip(range(len(even) - 1, -1, -1), even, strict=True):
        lowest = max(cuts[-1] + 1, n_rows - n_later * max_rows)
        highest = min(cuts[-1] + max_rows, n_rows - n_later)
        allowed = starts[bisect_left(starts, lowest) : bisect_right(starts, highest)]
        distances = ((abs(start - cut), start) for start in allowed)
        cuts.append(min(distances, default=(0, min(max(cut, lowest), highest)))[1])
    return [end - start for start, end in pairwise(cuts)]


def claim_shards(
    files: Files,
    manifest: Manifest,
    find_missing: Callable[[dict[int, ShardCommit]], pl.DataFrame],
    max_rows: int,
) -> list[Shard]:
    """Assign to shards the rows that `find_missing` reports as absent from the commits."""
    try:
        while (shards := _try_to_claim(files, manifest, find_missing, max_rows)) is None:
            pass
    except OSError as error:
        raise unwritable(files, "a plan", error) from None
    if shards:
        # A store that was copied here already has its plans, so nothing has been linked yet.
        files.require_atomic_create()
    return shards


def _try_to_claim(
    files: Files,
    manifest: Manifest,
    find_missing: Callable[[dict[int, ShardCommit]], pl.DataFrame],
    max_rows: int,
) -> list[Shard] | None:
    """Claim the shards, or return None if another process changed the plans first."""
    # If the plans are the same before and after, every commit read belongs to a known shard.
    planned, commits = planned_shards(files), read_commits(files)
    if planned != planned_shards(files):
        return None
    unfilled = {number: planned[number] for number in sorted(planned.keys() - commits.keys())}
    claimed, rest = _fill(unfilled, find_missing(commits))
    claimed_numbers = {shard.number for shard in claimed}
    unwanted = [number for number in unfilled if number not in claimed_numbers]

    first = max([*planned, *commits], default=-1) + 1
    needs_placeholder = bool(unwanted and len(rest))
    if needs_placeholder and not plan_placeholder(files, manifest, first, len(rest)):
        return None
    if not all(_withdraw(files, number) for number in unwanted):
        return None
    if (fresh := _plan(files, manifest, first + needs_placeholder, rest, max_rows)) is None:
        return None
    if needs_placeholder:
        _withdraw(files, first)
    n_withdrawn = sum(planned[n].rows for n in unwanted if not planned[n].is_placeholder)
    if (n_dropped := n_withdrawn - len(rest)) > 0:
        note(f"Withdrew {n_dropped:,} rows that an earlier run planned and this one leaves out.")
    return claimed + fresh


def _fill(shards: dict[int, PlannedShard], rows: pl.DataFrame) -> tuple[list[Shard], pl.DataFrame]:
    """Return the planned shards that the leading rows still match, and the remaining rows."""
    filled = []
    for number, shard in shards.items():
        if rows_digest(rows[: shard.rows]) == shard.digest:
            filled.append(Shard(number, rows[: shard.rows]))
            rows = rows[shard.rows :]
    return filled, rows


def plan_placeholder(files: Files, manifest: Manifest, number: int, n_rows: int) -> bool:
    """Plan a shard that no rows match, which keeps the store unfinished until it is withdrawn."""
    plan = Plan(shards=(PlannedShard.placeholder(n_rows),), manifest=manifest)
    return plan.create(files, plan_path(number))


def _withdraw(files: Files, number: int) -> bool:
    return ShardCommit.withdrawal().create(files, record_path(shard_stem(number)))


def _plan(
    files: Files, manifest: Manifest, first: int, rows: pl.DataFrame, max_rows: int
) -> list[Shard] | None:
    fresh, start = [], 0
    # The long answers of a group have one source, which a shard reads once for them all.
    shares_sources = manifest.recipe.prompt.task == LONG_FORM
    sizes = (
        shards_by_group(rows["group"], max_rows)
        if shares_sources
        else even_shards(len(rows), max_rows)
    )
    for number, size in enumerate(sizes, first):
        fresh.append(Shard(number, rows[start : start + size]))
        start += size
    shards = [PlannedShard(rows=len(each.rows), digest=rows_digest(each.rows)) for each in fresh]
    plan = Plan(shards=tuple(shards), manifest=manifest)
    return fresh if not fresh or plan.create(files, plan_path(first)) else None

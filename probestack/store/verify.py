"""Find every damaged file in a store, and un-commit the units that they belong to."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from probestack.errors import DamagedStoreError, StoreError
from probestack.progress import progress_bar
from probestack.store.commits import ATTEMPT_FOLDER, COMMITTED_MARK, Commit, record_path
from probestack.store.files import Files
from probestack.store.manifest import MANIFEST, Manifest, find_manifest
from probestack.store.plans import Plan, PlannedShard, hold_open, plan_path, planned_shards
from probestack.store.records import numbered_records
from probestack.store.shards import read_commits
from probestack.store.snapshot import no_store

_COMMIT_RECORD = re.compile(r"(commits|(derived|labels|probes)/[^/]+)/(\d+|spec)\.json")
_CHECKING_THREADS = 4
_REMEDIES = {
    MANIFEST: "Restored {} from its copy.",
    "plans": "Rebuilt {} from the commits: extract again, to add any rows that were still missing.",
    "commits": "Un-committed {}: extract again to redo that shard.",
    "labels": "Un-committed {}: label again; until then an earlier version, if any, stands.",
    "derived": "Un-committed {}: its rows are computed again when they are needed.",
    "probes": "Un-committed {}: train again to redo it.",
}


@dataclass(frozen=True)
class Fault:
    path: str
    problem: str
    record: str
    """The record of the unit that the file belongs to."""


def find_faults(files: Files) -> list[Fault]:
    """Check every committed byte, and return all the faults found."""
    faults = list(_check_manifest(files))
    records = sorted(_commit_records(files.walk()))
    with (
        ThreadPoolExecutor(_CHECKING_THREADS) as pool,
        progress_bar("Verifying", len(records), "commits") as advance,
    ):
        for found in pool.map(partial(_check_unit, files), records):
            faults += found
            advance(1)
    return faults + list(_check_plans(files))


def _fault(error: DamagedStoreError, record: str) -> Fault:
    return Fault(error.path, error.fault, record)


def _check_manifest(files: Files) -> Iterator[Fault]:
    try:
        if find_manifest(files) is None:
            raise no_store(files)
    except DamagedStoreError as error:
        yield _fault(error, MANIFEST)


def _commit_records(paths: list[str]) -> set[str]:
    """Return the commit records that exist, and those that other files show to have existed."""
    records = set(filter(_COMMIT_RECORD.fullmatch, paths))
    specs = {
        re.sub(r"\d+\.json$", "spec.json", path) for path in records if path.startswith("probes/")
    }
    return records | specs | {record for record, _ in _winning_attempts(paths)}


def _winning_attempts(paths: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the record path and the folder of each attempt that is marked as committed."""
    for folder, _, name in (path.rpartition("/") for path in paths):
        if name == COMMITTED_MARK and (attempt := ATTEMPT_FOLDER.fullmatch(folder)):
            yield record_path(attempt["stem"]), folder


def _check_unit(files: Files, record: str) -> list[Fault]:
    try:
        commit = Commit.read(files, record)
    except DamagedStoreError as error:
        return [_fault(error, record)]
    faults = []
    for name in commit.files:
        try:
            commit.read_file(files, name)
        except DamagedStoreError as error:
            faults.append(_fault(error, record))
    return faults


def _check_plans(files: Files) -> Iterator[Fault]:
    # The commits are listed first, so that one that lands meanwhile does not seem unplanned.
    unplanned = set(numbered_records(files, "commits"))
    unreadable = False
    for first in numbered_records(files, "plans"):
        try:
            unplanned -= set(range(first, first + len(Plan.read(files, plan_path(first)).shards)))
        except DamagedStoreError as error:
            unreadable = True
            yield _fault(error, error.path)
    if unplanned and not unreadable:
        yield Fault(plan_path(min(unplanned)), "is missing", plan_path(min(unplanned)))


def repair(files: Files, faults: list[Fault]) -> list[str]:
    """Un-commit each damaged unit, so that the command that made it redoes just that.

    The manifest is restored from its copy in a plan, and plans from the commits.
    Return a line of text for each action.
    """
    if not faults:
        return []
    records = {fault.record for fault in faults}
    if MANIFEST in records:
        _restore_manifest(files, records)
    attempts = list(_winning_attempts(files.walk()))
    for record in sorted(records - {MANIFEST}):
        if record.endswith("/spec.json"):
            # Without their rows, a run's predictions mean nothing.
            files.remove(record.removesuffix("/spec.json"))
        files.remove(record)
        for folder in (folder for owner, folder in attempts if owner == record):
            files.remove(folder)
    if any(record.startswith("plans/") for record in records):
        _restore_plans(files)
    return [_REMEDIES[record.split("/")[0]].format(record) for record in sorted(records)]


def _restore_manifest(files: Files, damaged_records: set[str]) -> None:
    plans = [plan_path(first) for first in numbered_records(files, "plans")]
    intact = [path for path in plans if path not in damaged_records]
    if not intact:
        raise StoreError(
            f"The {MANIFEST} of {files.location} is damaged, and so is each copy of it under "
            "plans/; restore it from a backup."
        )
    manifest = Plan.read(files, intact[0]).manifest
    files.remove(MANIFEST)
    manifest.create(files, MANIFEST)


def _restore_plans(files: Files) -> None:
    manifest, planned = Manifest.read(files, MANIFEST), planned_shards(files)
    for number, commit in read_commits(files).items():
        if number not in planned:
            shard = PlannedShard(rows=commit.rows, digest=commit.digest)
            Plan(shards=(shard,), manifest=manifest).create(files, plan_path(number))
    # Whether the lost plan had more shards is not known until the input is read again.
    hold_open(files, manifest, max(planned_shards(files), default=-1) + 1, n_rows=0)

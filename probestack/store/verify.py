"""Find everything in a store that is damaged or foreign."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import polars as pl

from probestack.errors import DamagedStoreError
from probestack.progress import progress_bar
from probestack.store.captures import (
    CAPTURES,
    PART_RECORD,
    AddedCapture,
    PartCommit,
    foreign_parts,
    foreign_specs,
    shard_of,
    shard_record,
)
from probestack.store.commits import (
    ATTEMPT_FOLDER,
    COMMITTED_MARK,
    Commit,
    record_path,
)
from probestack.store.consistency import foreign_records, repeating_shards
from probestack.store.files import Files
from probestack.store.manifest import Manifest, find_manifest
from probestack.store.plans import (
    Plan,
    plan_path,
    shards_of,
)
from probestack.store.records import Record, numbered_records
from probestack.store.run_specs import RunSpec
from probestack.store.schema import KEY
from probestack.store.shards import SAMPLES_FILE, ShardCommit, shard_stem
from probestack.store.snapshot import no_store
from probestack.store.strays import find_strays

LOST_MARK = "lost"
"""The name of an empty file in a label set's folder, by which a repair acknowledges its loss."""

COMMIT_RECORD = re.compile(r"(commits|(captures|derived|labels|probes)/[^/]+)/(\d+|spec)\.json")
_COMMITTED_FOLDERS = "captures", "commits", "derived", "labels", "probes", "shards"
_CHECKING_THREADS = 4

_R = TypeVar("_R", bound=Record)


@dataclass(frozen=True)
class Fault:
    path: str
    problem: str
    record: str | None = None
    """The record of the unit that the file belongs to. It is None for a fault of a whole folder."""


def find_faults(files: Files) -> list[Fault]:
    """Check every committed byte, and that the parts belong together. Return all the faults."""
    manifest, faults = _check_manifest(files)
    strays = find_strays(files)
    paths = [path for path in stored_paths(files) if "/".join(path.split("/")[:2]) not in strays]
    records = sorted(commit_records(paths))
    faults += _check_units(files, records)
    faults += _check_shards(files, manifest, {fault.record for fault in faults})
    faults += _check_captures(files, manifest, records, {fault.record for fault in faults})
    faults += _check_attempts(files, paths)
    faults += check_runs(files, records, {fault.record for fault in faults}, paths)
    return faults + [Fault(path, problem) for path, problem in strays.items()]


def stored_paths(files: Files) -> list[str]:
    """List every file in the folders that hold commits. Users may keep others beside those."""
    return [path for folder in _COMMITTED_FOLDERS for path in files.walk(folder)]


def _fault(error: DamagedStoreError, record: str | None = None) -> Fault:
    return Fault(error.path, error.fault, record or error.path)


def read_intact(files: Files, kind: type[_R], paths: Iterable[str]) -> dict[str, _R]:
    records = {}
    for path in paths:
        with suppress(DamagedStoreError):
            records[path] = kind.read(files, path)
    return records


def _check_manifest(files: Files) -> tuple[Manifest | None, list[Fault]]:
    """Return the manifest, or the copy that will replace it, and its fault if it has one."""
    try:
        if (manifest := find_manifest(files)) is None:
            raise no_store(files)
    except DamagedStoreError as error:
        return manifest_copy(files), [_fault(error)]
    return manifest, []


def manifest_copy(files: Files) -> Manifest | None:
    plans = read_intact(files, Plan, map(plan_path, numbered_records(files, "plans")))
    return next((plan.manifest for plan in plans.values()), None)


def commit_records(paths: list[str]) -> set[str]:
    """Return the commit records that exist, and those that other files show to have existed."""
    records = set(filter(COMMIT_RECORD.fullmatch, paths))
    with_specs = (path for path in records if path.startswith((f"{CAPTURES}/", "probes/")))
    specs = {re.sub(r"\d+\.json$", "spec.json", path) for path in with_specs}
    return records | specs | {record for record, _ in winning_attempts(paths)}


def winning_attempts(paths: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the record path and the folder of each attempt that is marked as committed."""
    for folder, _, name in (path.rpartition("/") for path in paths):
        attempt = name == COMMITTED_MARK and ATTEMPT_FOLDER.fullmatch(folder)
        # An attempt anywhere else, such as in a backup inside the store, is not the store's.
        if attempt and COMMIT_RECORD.fullmatch(record := record_path(attempt["stem"])):
            yield record, folder


def _check_units(files: Files, records: list[str]) -> list[Fault]:
    faults = []
    with (
        ThreadPoolExecutor(_CHECKING_THREADS) as pool,
        progress_bar("Verifying", len(records), "commits") as advance,
    ):
        for found in pool.map(partial(_check_unit, files), records):
            faults += found
            advance(1)
    return faults


def _check_unit(files: Files, record: str) -> list[Fault]:
    try:
        commit = Commit.read(files, record)
    except DamagedStoreError as error:
        return [_fault(error)]
    faults = []
    for name in commit.files:
        try:
            commit.read_file(files, name)
        except DamagedStoreError as error:
            faults.append(_fault(error, record))
    return faults


def _check_shards(files: Files, manifest: Manifest | None, faulty: set[str | None]) -> list[Fault]:
    """Check the plans, and check the shards against them and against each other."""
    # The commits are listed first, so that one that lands meanwhile does not seem unplanned.
    paths = {record_path(shard_stem(n)): n for n in numbered_records(files, "commits")}
    commits = read_intact(files, ShardCommit, paths)
    plans, unreadable = {}, []
    for first in numbered_records(files, "plans"):
        try:
            plans[first] = Plan.read(files, plan_path(first))
        except DamagedStoreError as error:
            unreadable.append(_fault(error))
    numbered = {paths[path]: commit for path, commit in commits.items()}
    faults = [*map(_fault, foreign_records(files, manifest, plans, numbered) if manifest else ())]
    foreign = {fault.record for fault in faults}
    keys = [
        commit.scan_table(files, SAMPLES_FILE).select(*KEY, shard=paths[path]).collect()
        for path, commit in commits.items()
        if not (commit.is_withdrawal or path in faulty or path in foreign)
    ]
    faults += map(_fault, repeating_shards(files, pl.concat(keys)) if keys else ())
    unplanned = {n for path, n in paths.items() if path not in foreign} - shards_of(plans).keys()
    if unplanned and not unreadable:
        faults.append(Fault(plan_path(min(unplanned)), "is missing", plan_path(min(unplanned))))
    return unreadable + faults


def _check_captures(
    files: Files, manifest: Manifest | None, records: list[str], faulty: set[str | None]
) -> list[Fault]:
    """Find the captures of other stores, and the parts whose shard is no longer the store's."""
    spec_paths = (path for path in records if re.fullmatch(rf"{CAPTURES}/.+/spec\.json", path))
    specs = read_intact(files, AddedCapture, spec_paths).values()
    paths = [path for path in records if PART_RECORD.fullmatch(path) and path not in faulty]
    # The parts of a faulty shard are not faults of their own. A repair sets them aside with it.
    paths = [path for path in paths if shard_record(path) not in faulty]
    commits = read_intact(files, ShardCommit, set(map(shard_record, paths)))
    shards = {shard_of(p): commits[shard_record(p)] for p in paths if shard_record(p) in commits}
    errors = [*(foreign_specs(files, manifest, specs) if manifest else ())]
    errors += foreign_parts(files, read_intact(files, PartCommit, paths), shards)
    return [*map(_fault, errors)]


def _check_attempts(files: Files, paths: list[str]) -> Iterator[Fault]:
    """Find the attempts that were committed once, and whose record now names another."""
    attempts = list(winning_attempts(paths))
    commits = read_intact(files, Commit, {record for record, _ in attempts})
    for record, folder in attempts:
        if record in commits and commits[record].folder != folder:
            problem = f"was committed once, but {record} now names another folder"
            yield Fault(folder, f"{problem}, as it does after one store is copied over another")


def check_runs(
    files: Files, records: list[str], faulty: set[str | None], paths: list[str]
) -> list[Fault]:
    """Find the blocks that their run does not list, and the label sets that runs have lost."""
    spec_paths = [path for path in records if re.fullmatch(r"probes/.+/spec\.json", path)]
    faults = {}
    for path, spec in read_intact(files, RunSpec, spec_paths).items():
        run, labels = path.removesuffix("/spec.json"), f"labels/{spec.labels}"
        for number in numbered_records(files, run):
            block = record_path(f"{run}/{number:05d}")
            if number >= len(spec.blocks) and block not in faulty:
                faults[block] = Fault(block, "is not one of its run's blocks", block)
        has_version = any(record.startswith(f"{labels}/") for record in records)
        if spec.labels and not has_version and f"{labels}/{LOST_MARK}" not in paths:
            faults.setdefault(labels, Fault(labels, f"is missing, and {run} was trained on it"))
    return list(faults.values())

"""Find everything in a store that is damaged or foreign, and set it aside."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from probestack.errors import DamagedStoreError, StoreError
from probestack.progress import progress_bar
from probestack.store.commits import (
    ATTEMPT_FOLDER,
    COMMITTED_MARK,
    Commit,
    new_set_aside_folder,
    record_path,
)
from probestack.store.consistency import foreign_records, repeating_shards
from probestack.store.files import Files
from probestack.store.manifest import MANIFEST, Manifest, find_manifest
from probestack.store.plans import (
    Plan,
    PlannedShard,
    hold_open,
    plan_path,
    planned_shards,
    shards_of,
)
from probestack.store.records import Record, numbered_records
from probestack.store.runs import RunSpec
from probestack.store.schema import KEY
from probestack.store.shards import SAMPLES_FILE, ShardCommit, read_commits, shard_stem
from probestack.store.snapshot import no_store
from probestack.store.strays import find_strays

_LOST_MARK = "lost"
"""The name of an empty file in a label set's folder, by which a repair acknowledges its loss."""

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
    paths = [path for path in files.walk() if "/".join(path.split("/")[:2]) not in strays]
    records = sorted(_commit_records(paths))
    faults += _check_units(files, records)
    faults += _check_shards(files, manifest, {fault.record for fault in faults})
    faults += _check_attempts(files, paths)
    faults += _check_runs(files, records, {fault.record for fault in faults}, paths)
    return faults + [Fault(path, problem) for path, problem in strays.items()]


def _fault(error: DamagedStoreError, record: str | None = None) -> Fault:
    return Fault(error.path, error.fault, record or error.path)


def _read_intact(files: Files, kind: type[_R], paths: Iterable[str]) -> dict[str, _R]:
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
        return _manifest_copy(files), [_fault(error)]
    return manifest, []


def _manifest_copy(files: Files) -> Manifest | None:
    plans = _read_intact(files, Plan, map(plan_path, numbered_records(files, "plans")))
    return next((plan.manifest for plan in plans.values()), None)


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
        attempt = name == COMMITTED_MARK and ATTEMPT_FOLDER.fullmatch(folder)
        # An attempt anywhere else, such as in a backup inside the store, is not the store's.
        if attempt and _COMMIT_RECORD.fullmatch(record := record_path(attempt["stem"])):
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
    commits = _read_intact(files, ShardCommit, paths)
    plans, unreadable = {}, []
    for first in numbered_records(files, "plans"):
        try:
            plans[first] = Plan.read(files, plan_path(first))
        except DamagedStoreError as error:
            unreadable.append(_fault(error))
    numbered = {paths[path]: commit for path, commit in commits.items()}
    faults = [*map(_fault, foreign_records(files, manifest, plans, numbered) if manifest else ())]
    foreign = {fault.record for fault in faults}
    keys = {
        paths[path]: commit.scan_table(files, SAMPLES_FILE).select(KEY).collect().lazy()
        for path, commit in commits.items()
        if not (commit.is_withdrawal or path in faulty or path in foreign)
    }
    faults += map(_fault, repeating_shards(files, keys))
    unplanned = {n for path, n in paths.items() if path not in foreign} - shards_of(plans).keys()
    if unplanned and not unreadable:
        faults.append(Fault(plan_path(min(unplanned)), "is missing", plan_path(min(unplanned))))
    return unreadable + faults


def _check_attempts(files: Files, paths: list[str]) -> Iterator[Fault]:
    """Find the attempts that were committed once, and whose record now names another."""
    attempts = list(_winning_attempts(paths))
    commits = _read_intact(files, Commit, {record for record, _ in attempts})
    for record, folder in attempts:
        if record in commits and commits[record].folder != folder:
            yield Fault(folder, f"was committed once, but {record} now names another folder")


def _check_runs(
    files: Files, records: list[str], faulty: set[str | None], paths: list[str]
) -> list[Fault]:
    """Find the blocks that their run does not list, and the label sets that runs have lost."""
    spec_paths = [path for path in records if re.fullmatch(r"probes/.+/spec\.json", path)]
    faults = {}
    for path, spec in _read_intact(files, RunSpec, spec_paths).items():
        run, labels = path.removesuffix("/spec.json"), f"labels/{spec.labels}"
        for number in numbered_records(files, run):
            block = record_path(f"{run}/{number:05d}")
            if number >= len(spec.blocks) and block not in faulty:
                faults[block] = Fault(block, "is not one of its run's blocks", block)
        has_version = any(record.startswith(f"{labels}/") for record in records)
        if not has_version and f"{labels}/{_LOST_MARK}" not in paths:
            faults.setdefault(labels, Fault(labels, f"is missing, and {run} was trained on it"))
    return list(faults.values())


def repair(files: Files, faults: list[Fault]) -> list[str]:
    """Set aside each damaged or foreign unit, so that the command that made it redoes just that.

    Nothing is deleted. The manifest is restored from its copy in a plan, and plans from the
    commits. Return a line of text for each action.
    """
    if not faults:
        return []
    records = sorted({fault.record for fault in faults if fault.record})
    folders = sorted({fault.path for fault in faults if not fault.record})
    aside = new_set_aside_folder()
    if MANIFEST in records:
        _restore_manifest(files, aside)
    lines = [_REMEDIES[record.split("/")[0]].format(record) for record in records]
    for path in _paths_to_set_aside(files, [r for r in records if r != MANIFEST]):
        files.move(path, f"{aside}/{path}")
    for folder in filter(files.names, folders):
        files.move(folder, f"{aside}/{folder}")
        lines.append(f"Set aside {folder}.")
    if any(record.startswith("plans/") for record in records) or _has_gaps(files, records):
        _restore_plans(files)
    lines += _acknowledge_lost_labels(files)
    if files.names(aside):
        lines.append(f"Nothing was deleted: what was taken out is in {files.location}/{aside}.")
    return lines


def _paths_to_set_aside(files: Files, records: list[str]) -> list[str]:
    """List the records before their attempts, so that an interrupted repair can be run again."""
    # Without their rows, a run's predictions mean nothing.
    runs = [
        record.removesuffix("/spec.json") for record in records if record.endswith("/spec.json")
    ]
    attempts = {folder for owner, folder in _winning_attempts(files.walk()) if owner in records}
    commits = _read_intact(files, Commit, filter(_COMMIT_RECORD.fullmatch, records))
    attempts.update(commit.folder for commit in commits.values() if commit.folder)
    return [*runs, *records, *sorted(attempts)]


def _has_gaps(files: Files, records: list[str]) -> bool:
    """Return whether a shard was set aside that no plan would ask for again."""
    planned = {record_path(shard_stem(number)) for number in planned_shards(files)}
    return any(record.startswith("commits/") and record not in planned for record in records)


def _restore_manifest(files: Files, aside: str) -> None:
    if (manifest := _manifest_copy(files)) is None:
        raise StoreError(
            f"The {MANIFEST} of {files.location} is damaged, and so is each copy of it under "
            "plans/; restore it from a backup."
        )
    files.move(MANIFEST, f"{aside}/{MANIFEST}")
    manifest.create(files, MANIFEST)


def _restore_plans(files: Files) -> None:
    manifest, planned = Manifest.read(files, MANIFEST), planned_shards(files)
    for number, commit in read_commits(files).items():
        if number not in planned:
            shard = PlannedShard(rows=commit.rows, digest=commit.digest)
            Plan(shards=(shard,), manifest=manifest).create(files, plan_path(number))
    # Whether the lost plan had more shards is not known until the input is read again.
    hold_open(files, manifest, max(planned_shards(files), default=-1) + 1, n_rows=0)


def _acknowledge_lost_labels(files: Files) -> Iterator[str]:
    """Mark the lost label sets, which only labelling can bring back, so each is reported once."""
    paths = files.walk()
    for fault in _check_runs(files, sorted(_commit_records(paths)), set(), paths):
        files.write(f"{fault.path}/{_LOST_MARK}", b"")
        yield f"Noted that {fault.path} is lost: label again; until then its runs count as stale."

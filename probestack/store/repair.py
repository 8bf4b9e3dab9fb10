"""Set aside what `verify` found, and restore the records that can be rebuilt."""

from collections.abc import Iterator

from probestack.errors import StoreError
from probestack.store.captures import (
    CAPTURES,
    PART_RECORD,
    AddedCapture,
    PartCommit,
    shard_record,
    spec_path,
)
from probestack.store.commits import (
    Commit,
    new_set_aside_folder,
    record_path,
)
from probestack.store.files import Files
from probestack.store.manifest import MANIFEST, Manifest
from probestack.store.plans import (
    Plan,
    PlannedShard,
    plan_path,
    plan_placeholder,
    planned_shards,
)
from probestack.store.shards import read_commits, shard_stem
from probestack.store.verify import (
    COMMIT_RECORD,
    LOST_MARK,
    Fault,
    check_runs,
    commit_records,
    manifest_copy,
    read_intact,
    stored_paths,
    winning_attempts,
)

_RESTORED = "Restored {} from its copy."
_REMEDIES = {
    MANIFEST: _RESTORED,
    "plans": "Rebuilt {} from the commits: extract again, to add any rows that were still missing.",
    "commits": "Set aside {}: extract again to redo that shard.",
    CAPTURES: "Set aside {}: capture or extract again to redo it.",
    "labels": "Set aside {}: label again; until then an earlier version, if any, stands.",
    "derived": "Set aside {}: its rows are computed again when they are needed.",
    "probes": "Set aside {}: train again to redo it.",
}


def repair(files: Files, faults: list[Fault]) -> list[str]:
    """Set aside each damaged or foreign unit, so that the command that made it redoes just that.

    Nothing is deleted. The manifest is restored from its copy in a plan, a capture's spec from its
    copy in a part, and plans from the commits. Return a line of text for each action.
    """
    if not faults:
        return []
    records = sorted({fault.record for fault in faults if fault.record})
    folders = {fault.path: fault.problem for fault in faults if not fault.record}
    aside = new_set_aside_folder()
    if MANIFEST in records:
        _restore_manifest(files, aside)
    restored = _restore_specs(files, records, aside)
    records = [record for record in records if record not in restored]
    lines = [_RESTORED.format(record) for record in restored]
    lines += [_REMEDIES[record.split("/")[0]].format(record) for record in records]
    for path in _paths_to_set_aside(files, [r for r in records if r != MANIFEST]):
        files.move(path, f"{aside}/{path}")
    for folder, problem in folders.items():
        if files.names(folder):
            files.move(folder, f"{aside}/{folder}")
            lines.append(f"Set aside {folder}. It {problem}.")
    if any(record.startswith("plans/") for record in records) or _has_gaps(files, records):
        _restore_plans(files)
    lines += _acknowledge_lost_labels(files)
    if files.names(aside):
        lines.append(f"Nothing was deleted: what was taken out is in {files.location}/{aside}.")
    return lines


def _paths_to_set_aside(files: Files, records: list[str]) -> list[str]:
    """List the records before their attempts, so that an interrupted repair can be run again."""
    paths = stored_paths(files)
    # What was captured from a shard goes with it, since its answers may differ when it is redone.
    parts = filter(PART_RECORD.fullmatch, sorted(commit_records(paths)))
    records = [*(part for part in parts if shard_record(part) in records), *records]
    # Without its spec, the rest of a run or a capture means nothing.
    wholes = [
        record.removesuffix("/spec.json") for record in records if record.endswith("/spec.json")
    ]
    attempts = {folder for owner, folder in winning_attempts(paths) if owner in records}
    commits = read_intact(files, Commit, filter(COMMIT_RECORD.fullmatch, records))
    attempts.update(commit.folder for commit in commits.values() if commit.folder)
    return [*wholes, *records, *sorted(attempts)]


def _has_gaps(files: Files, records: list[str]) -> bool:
    """Return whether a shard was set aside that no plan would ask for again."""
    planned = {record_path(shard_stem(number)) for number in planned_shards(files)}
    return any(record.startswith("commits/") and record not in planned for record in records)


def _restore_manifest(files: Files, aside: str) -> None:
    if (manifest := manifest_copy(files)) is None:
        raise StoreError(
            f"The {MANIFEST} of {files.location} is damaged, and so is each copy of it under "
            "plans/; restore it from a backup."
        )
    files.move(MANIFEST, f"{aside}/{MANIFEST}")
    manifest.create(files, MANIFEST)


def _restore_specs(files: Files, records: list[str], aside: str) -> list[str]:
    """Restore the specs of captures from their intact parts, and return the paths of those."""
    parts = filter(PART_RECORD.fullmatch, stored_paths(files))
    fingerprint = Manifest.read(files, MANIFEST).fingerprint
    copies: dict[str, AddedCapture] = {
        path: part.capture
        for part in read_intact(files, PartCommit, parts).values()
        if (path := spec_path(part.capture.folder)) in records
        and part.capture.fingerprint == fingerprint
    }
    for path, spec in copies.items():
        files.move(path, f"{aside}/{path}")
        spec.create(files, path)
    return list(copies)


def _restore_plans(files: Files) -> None:
    manifest, planned = Manifest.read(files, MANIFEST), planned_shards(files)
    for number, commit in read_commits(files).items():
        if number not in planned:
            shard = PlannedShard(rows=commit.rows, digest=commit.digest)
            Plan(shards=(shard,), manifest=manifest).create(files, plan_path(number))
    # Whether the lost plan had more shards is not known until the input is read again.
    plan_placeholder(files, manifest, max(planned_shards(files), default=-1) + 1, n_rows=0)


def _acknowledge_lost_labels(files: Files) -> Iterator[str]:
    """Mark the lost label sets, which only labelling can bring back, so each is reported once."""
    paths = stored_paths(files)
    for fault in check_runs(files, sorted(commit_records(paths)), set(), paths):
        files.write(f"{fault.path}/{LOST_MARK}", b"")
        yield f"Noted that {fault.path} is lost: label again; until then its runs count as stale."

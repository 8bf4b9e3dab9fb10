"""Delete a probe run, a label set or a capture, unless something else needs it.

Units are un-committed one at a time, in the reverse of the order in which they were written. So
after a kill the store is one that an interrupted writer could have left, and `verify` passes.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from probestack.errors import StoreError, listed
from probestack.sites import ArrayName
from probestack.store.captures import CAPTURES, Sites
from probestack.store.catalogue import united, without
from probestack.store.commits import (
    COMMITTED_MARK,
    check_name,
    marked_attempts,
    record_path,
)
from probestack.store.files import Files
from probestack.store.heartbeat import heartbeat
from probestack.store.labels import LabelsCommit, label_set_names
from probestack.store.neighbours import guide_digest, stores_beside
from probestack.store.records import digest_of, numbered_records
from probestack.store.run_choice import main_runs
from probestack.store.runs import ProbeRun, all_runs, find_run
from probestack.store.snapshot import Snapshot
from probestack.store.strays import own_names, require_own


def remove_run(snapshot: Snapshot, name: str) -> list[str]:
    """Delete a run with its repeats and shuffles, and return the folders that are gone."""
    files = snapshot.files
    with _removing(files, "probes", name, "probe run", (run.name for run in main_runs(files))):
        if run := find_run(files, name):
            _require_unneeded_run(snapshot, run)
        companions = [f"probes/{each}" for each in _companions(files, name)]
        # The run is unfinished from the first step, so it is never used without its companions.
        _uncommit(files, folder := f"probes/{name}", reversed(numbered_records(files, folder)))
        return _delete(files, [*companions, folder])


def remove_labels(snapshot: Snapshot, name: str) -> list[str]:
    """Delete a label set and its labeller's saved verdicts. Return the folders that are gone."""
    files = snapshot.files
    with _removing(files, "labels", name, "label set", label_set_names(files)):
        if name == snapshot.manifest.default_labels:
            raise StoreError(
                f"The label set '{name}' is the default of {files.location}, and cannot be "
                f"removed; `probestack label --name {name}` replaces its verdicts."
            )
        runs = (run for run in all_runs(files) if run.spec.labels == name)
        _refuse_for_runs(f"The label set '{name}'", runs)
        others = (_saved_verdicts(files, each) for each in label_set_names(files) if each != name)
        saved = _delete(files, sorted(_saved_verdicts(files, name).difference(*others)))
        # The newest version goes last, so that an older one never stands in its place.
        _uncommit(files, folder := f"labels/{name}", numbered_records(files, folder))
        return [*saved, *_delete(files, [folder])]


def remove_capture(snapshot: Snapshot, name: str) -> list[str]:
    """Delete the sites that a capture added or began to add, and return its folder."""
    files, name = snapshot.files, name.removeprefix(f"{CAPTURES}/")
    with _removing(files, CAPTURES, name, "capture", own_names(files, CAPTURES)):
        folder = f"{CAPTURES}/{name}"
        others = (each for each in snapshot.catalogue.captures if each.spec.folder != folder)
        left = united(snapshot.manifest.arrays, *(c.spec.sites for c in others if not c.missing))
        own = united(
            *(c.spec.sites for c in snapshot.catalogue.captures if c.spec.folder == folder)
        )
        runs = (run for run in all_runs(files) if _reads_any(run, without(own, left)))
        _refuse_for_runs(f"The capture '{name}'", runs)
        return _delete(files, [folder])


@contextmanager
def _removing(
    files: Files, parent: str, name: str, what: str, known: Iterable[str]
) -> Iterator[None]:
    """Refuse a name that the store lacks, and a store that another command is writing to."""
    if check_name(name, what) not in files.names(parent):
        raise StoreError(
            f"The store {files.location} has no {what} '{name}' (it has: {listed(known)})."
        )
    require_own(files, parent, name)
    with heartbeat([files]) as busy:
        if busy:
            raise StoreError(
                f"Another command is writing to {files.location}; remove the {what} when that has "
                "ended. One that died on another machine counts for five minutes."
            )
        yield


def _require_unneeded_run(snapshot: Snapshot, run: ProbeRun) -> None:
    subject, runs = f"The probe run '{run.name}'", all_runs(snapshot.files)
    if any(other.name == run.spec.companion_of for other in runs):
        _refuse(subject, f"the probe run '{run.spec.companion_of}'", "it is removed with that")
    if not run.open_blocks():
        _refuse_for_runs(subject, (other for other in runs if _will_copy_from(other, run)))
    guide = guide_digest(snapshot, run)
    for other in stores_beside(snapshot.files.location):
        if other.manifest.recipe.decoding.guide == guide:
            user = f"the store {other.files.location}, whose decoder it steers"
            _refuse(subject, user, "delete or move that store first")


def _will_copy_from(later: ProbeRun, run: ProbeRun) -> bool:
    """Return whether an unfinished run on more sites has yet to copy some blocks of this run."""
    same = {"labels", "source_digest", "settings"}
    if later.spec.model_dump(include=same) != run.spec.model_dump(include=same):
        return False
    own, theirs = set(run.spec.probe_blocks.values()), later.spec.probe_blocks
    lacking = {theirs[number] for number in later.open_blocks() if number in theirs}
    has_more = later.spec.created > run.spec.created and bool(set(theirs.values()) - own)
    return has_more and bool(lacking & own)


def _reads_any(run: ProbeRun, sites: Sites) -> bool:
    return any(
        layer in sites.get(ArrayName(block.component, position), ())
        for block in run.spec.probe_blocks.values()
        for position in block.array.stored_positions
        for layer in block.layers
    )


def _refuse_for_runs(subject: str, runs: Iterable[ProbeRun]) -> None:
    if names := dict.fromkeys(f"'{run.spec.companion_of or run.name}'" for run in runs):
        users = f"the probe run{'s' * (len(names) > 1)} {listed(names)}"
        _refuse(subject, users, f"remove {'those' if len(names) > 1 else 'that'} first, with --run")


def _refuse(subject: str, user: str, remedy: str) -> NoReturn:
    raise StoreError(f"{subject} is needed by {user}; {remedy}.")


def _companions(files: Files, name: str) -> Iterator[str]:
    """Yield a run's repeats and shuffles, with those that have lost their spec to a removal."""
    for other in own_names(files, "probes"):
        if re.fullmatch(rf"{re.escape(name)}\+(split|shuffle)\d+", other):
            run = find_run(files, other)
            if run is None or run.spec.companion_of == name:
                yield other


def _saved_verdicts(files: Files, name: str) -> set[str]:
    """Return the derived tables in which the labellers of a label set saved their verdicts."""
    paths = (f"labels/{name}/{n:05d}.json" for n in numbered_records(files, f"labels/{name}"))
    tables = {f"verdicts-{digest_of(LabelsCommit.read(files, path).labeller)}" for path in paths}
    return {f"derived/{table}" for table in tables.intersection(files.names("derived"))}


def _uncommit(files: Files, folder: str, units: Iterable[int | str]) -> None:
    """Remove the records of some numbered units or of a spec, which leaves their attempts idle."""
    # An attempt that is marked as committed and has no record would be damage.
    marked = dict(marked_attempts(files, folder))
    for unit in units:
        stem = f"{folder}/{unit:05d}" if isinstance(unit, int) else f"{folder}/{unit}"
        if stem in marked:
            files.remove(f"{marked[stem]}/{COMMITTED_MARK}")
        files.remove(record_path(stem))


def _delete(files: Files, folders: list[str]) -> list[str]:
    for folder in folders:
        _uncommit(files, folder, [*reversed(numbered_records(files, folder)), "spec"])
        files.remove(folder)
        if left := files.walk(folder):
            raise StoreError(
                f"Cannot delete {left[0]} in {files.location}; check its permissions, and run the "
                "same command again."
            )
    return folders

"""Choose the probe run that a command uses, by its name or by default."""

from probestack.errors import StoreError, listed
from probestack.store.files import Files
from probestack.store.runs import ProbeRun, all_runs, find_run
from probestack.store.strays import require_own


def main_runs(files: Files) -> list[ProbeRun]:
    """Return the runs that are not repeats or shuffles of another, oldest first."""
    return [run for run in all_runs(files) if run.spec.companion_of is None]


def detection_runs(files: Files) -> list[ProbeRun]:
    """Return the main runs that have no target, oldest first. Only these are ever a default."""
    return [run for run in main_runs(files) if run.spec.target is None]


def require_detection_run(run: ProbeRun, user: str) -> ProbeRun:
    """Return the run, unless it has a target. `user` names what needs the run."""
    if run.spec.target:
        raise StoreError(
            f"The probe run '{run.name}' predicts {run.spec.target.describe()}, and {user} needs "
            "one that was trained without --target, to detect hallucinations; name such a run. "
            "`Store.probe_weights` returns this run's linear probes."
        )
    return run


def finished_run(files: Files, name: str | None) -> ProbeRun:
    """Return the named run, or by default the newest finished one. Refuse an unfinished run."""
    if name is None:
        runs = detection_runs(files)
        run = next((run for run in reversed(runs) if not run.open_blocks()), None)
        run = run or next(reversed(runs), None)
    else:
        run = find_run(files, name)
    if run is None and name is None:
        # The store's only run may have been renamed, and training again is not the remedy then.
        for folder in files.names("probes"):
            require_own(files, "probes", folder)
        if targeted := main_runs(files):
            raise StoreError(
                f"The store {files.location} has only probe runs with a target, which are never "
                f"the default; name one of {listed(run.name for run in targeted)} with --run, or "
                "train one without --target."
            )
    if run is None:
        wanted = "probe runs" if name is None else f"probe run '{name}'"
        others = f" (it has: {listed(run.name for run in main_runs(files))})" if name else ""
        raise StoreError(
            f"The store {files.location} has no {wanted}{others}; `probestack train` makes one."
        )
    if n_open := len(run.open_blocks()):
        raise StoreError(
            f"The probe run '{run.name}' lacks {n_open} of its {len(run.spec.blocks)} blocks; "
            "run the same training command again to finish it."
        )
    return run

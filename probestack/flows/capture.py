"""Add sites to a store, by replaying the tokens of each shard."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

from probestack.cluster.factory import open_cluster
from probestack.cluster.workers import Cluster
from probestack.config.capture import CaptureConfig
from probestack.config.cluster import ClusterConfig
from probestack.errors import ProbestackWarning, StoreError
from probestack.extract.capture_plan import (
    disk_bytes,
    lacking_lengths,
    open_captures,
    replay_job,
    replay_sizes,
    require_replayable,
    require_room_for_contrast,
    wanted_sites,
)
from probestack.extract.replay import ReplayTask
from probestack.extract.worker import ExtractionJob
from probestack.flows.shards import ShardWork, run_shards
from probestack.flows.tasks import prefect_if_watched, run_flow
from probestack.progress import note, size_text
from probestack.store.captures import Sites, StoredCapture, capture_folders
from probestack.store.catalogue import describe_sites, united
from probestack.store.commits import remove_losing_attempts
from probestack.store.heartbeat import heartbeat
from probestack.store.reader import warn_if_unfinished
from probestack.store.snapshot import Snapshot

_MAX_LOGPROB_DRIFT = 0.2
"""The mean change of a token's log-probability beyond which rounding is an unlikely cause."""


def run_capture(
    store: str, config: CaptureConfig, workers: ClusterConfig, dry_run: bool = False
) -> None:
    """Add the sites that the settings name. If they name none, finish the unfinished captures."""
    snapshot = Snapshot.open(store)
    require_replayable(snapshot)
    warn_if_unfinished(snapshot)
    wanted, show = wanted_sites(snapshot, config), print if dry_run else note
    if not (captures := open_captures(snapshot, wanted)):
        show(
            f"The store {store} has those sites already."
            if wanted
            else f"The store {store} has no capture to finish; name the sites to add with "
            "--components, --positions or --layers."
        )
        if not dry_run:
            remove_losing_attempts(snapshot.files, capture_folders(snapshot.files))
        return
    job = replay_job(snapshot, config)
    require_room_for_contrast(snapshot, captures, job.source)
    _preview(snapshot, captures, job, show)
    if dry_run:
        return
    snapshot.files.require_atomic_create()

    def body() -> None:
        with heartbeat([snapshot.files]):
            filled = fill_captures(snapshot, job, cluster, wanted)
        for sentence in filled.catalogue.unfinished:
            note(sentence)

    with prefect_if_watched(), open_cluster(workers) as cluster:
        run_flow("probestack-capture", store, body)


def _preview(
    snapshot: Snapshot,
    captures: Sequence[StoredCapture],
    job: ExtractionJob,
    show: Callable[[str], None],
) -> None:
    """Describe the work, then refuse it if the disk cannot hold it."""
    manifest, disk = snapshot.manifest, disk_bytes(snapshot, captures)
    n_rows = sum(len(lacking_lengths(snapshot, each)) for each in captures)
    n_shards = sum(len(each.missing) for each in captures)
    sizes = (replay_sizes(snapshot, each.spec, job.batch_size) for each in captures)
    fields = {
        "model": f"{manifest.recipe.model.name}, {manifest.recipe.model.dtype}",
        "to add": describe_sites(united(*(each.spec.sites for each in captures))),
        "to read": f"{n_rows:,} row{'s' * (n_rows > 1)}, "
        f"in {n_shards:,} shard{'s' * (n_shards > 1)}",
        "disk": f"about {size_text(disk)}",
        "memory": f"about {size_text(max(each.worker_bytes for each in sizes))} a worker",
    }
    show("\n".join([f"Store {job.location}", *(f"  {k:<11}{text}" for k, text in fields.items())]))
    _require_disk(snapshot, disk)


def _require_disk(snapshot: Snapshot, needed: int) -> None:
    free = snapshot.files.free_bytes()
    if free is not None and needed > free:
        raise StoreError(
            f"The added sites need about {size_text(needed)} of disk, and only {size_text(free)} "
            f"is free at {snapshot.files.location}; free some, or capture fewer sites."
        )


def fill_captures(
    snapshot: Snapshot, job: ExtractionJob, cluster: Cluster, wanted: Sites | None = None
) -> Snapshot:
    """Give every shard the wanted sites, or else those of every capture. Return the result.

    The store is read again after each capture, since an extraction may have added shards meanwhile.
    """
    while captures := open_captures(snapshot, wanted):
        _replay(snapshot, capture := captures[0], job, cluster)
        snapshot = snapshot.reopened()
        _check_replay(snapshot, capture)
    remove_losing_attempts(snapshot.files, capture_folders(snapshot.files))
    return snapshot


def _replay(
    snapshot: Snapshot, capture: StoredCapture, job: ExtractionJob, cluster: Cluster
) -> None:
    manifest, spec = snapshot.manifest, capture.spec
    note(f"Capturing {describe_sites(spec.sites)} into {spec.folder}")
    _require_disk(snapshot, disk_bytes(snapshot, [capture]))
    task = partial(ReplayTask, manifest=manifest, capture=spec)
    tasks = {n: partial(task, number=n, shard=snapshot.commits[n]) for n in capture.missing}
    n_rows = len(lacking_lengths(snapshot, capture))
    worker_bytes = replay_sizes(snapshot, spec, job.batch_size).worker_bytes
    run_shards(ShardWork("capture", "Capturing", job, tasks, n_rows, worker_bytes), cluster)


def _check_replay(snapshot: Snapshot, replayed: StoredCapture) -> None:
    """Check that the new parts are seen, and that the model still scores the tokens as it did."""
    folder = replayed.spec.folder
    parts = next((c.parts for c in snapshot.catalogue.captures if c.spec.folder == folder), {})
    if not parts.keys() >= set(replayed.missing):
        raise StoreError(
            f"In {snapshot.files.location}, {folder} does not hold what was just captured; run "
            "`probestack verify` on the store."
        )
    drifts = (parts[number].logprob_drift for number in replayed.missing)
    if (drift := max(drifts)) > _MAX_LOGPROB_DRIFT:
        warnings.warn(
            f"On replay, a shard's log-probabilities differ from the stored ones by {drift:.2g} on "
            f"average, so the sites in {folder} may not match the store's others. The "
            "model may compute differently with these libraries or on this device.",
            ProbestackWarning,
            stacklevel=2,
        )

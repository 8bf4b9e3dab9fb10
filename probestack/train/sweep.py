"""A probe run: every block as a Dask task. Only names travel; workers read the store themselves."""

from collections.abc import Sequence
from datetime import UTC, datetime
from math import prod
from typing import Any
from uuid import uuid4

from distributed import as_completed

from probestack.cluster import RUNTIME_BYTES, open_cluster
from probestack.config.cluster import ClusterConfig
from probestack.config.train import TrainConfig
from probestack.errors import StoreError
from probestack.progress import note, progress_bar
from probestack.store.commits import sweep
from probestack.store.reader import StoreLike, snapshot_of
from probestack.store.records import digest_of
from probestack.store.runs import ProbeRun, RunSpec, begin_run
from probestack.store.shards import table_digest
from probestack.store.snapshot import Snapshot
from probestack.train.rows import select_rows
from probestack.train.sites import count_probes, plan_blocks

# The layer as read, its training rows, their standardised copy, and temporaries.
_COPIES_OF_A_LAYER = 4


def train_probes(
    store: StoreLike, *, workers: int | None = None, scheduler: str | None = None, **settings: Any
) -> str:
    """Train a probe at each site of a store. An interrupted run resumes; a finished one is kept.

    Args:
        store: A store, or its path or URL.
        workers: Local worker processes; by default one per GPU or core.
        scheduler: Address of a running Dask scheduler, in place of local workers.
        settings: The keys of an experiment file's `[train]` table, such as `name`, `labels`,
            `components`, `positions`, `probe` and `where`.

    Returns:
        The run's name.
    """
    cluster = ClusterConfig.parse({"workers": workers, "scheduler": scheduler}, "train_probes")
    return train_run(snapshot_of(store), TrainConfig.parse(settings, "train_probes"), cluster)


def train_run(snapshot: Snapshot, config: TrainConfig, cluster: ClusterConfig) -> str:
    if snapshot.unfinished and not config.allow_unfinished:
        raise StoreError(
            f"{snapshot.unfinished}; finish the extraction, or pass --allow-unfinished."
        )
    run = _begin(snapshot, config)
    if numbers := run.open_blocks():
        _train_blocks(snapshot, run, numbers, cluster)
    else:
        note(f"The probe run '{run.name}' is already trained.")
    if n_short := len(run.metrics().filter(converged=False)):
        note(f"{n_short:,} probes did not converge; `converged` in the table `probes` says which.")
    sweep(snapshot.files, [run.folder])
    return run.name


def _begin(snapshot: Snapshot, config: TrainConfig) -> ProbeRun:
    labels = config.labels or snapshot.manifest.default_labels
    blocks = plan_blocks(snapshot.manifest, config)
    rows = select_rows(snapshot, labels, config)
    # The sites are in the blocks, however they were asked for.
    settings = config.model_dump(
        mode="json", include={"probe", "where", "c_values", "resplit_seed", "seed"}
    )
    source_digest = snapshot.source_digest(labels)
    work = [labels, settings, [b.model_dump() for b in blocks], source_digest, table_digest(rows)]
    spec = RunSpec(
        digest=digest_of(work),
        created=datetime.now(UTC),
        labels=labels,
        source_digest=source_digest,
        settings=settings,
        blocks=blocks,
    )
    return begin_run(snapshot.files, config.name or f"{labels[:80]}-{spec.digest[:8]}", spec, rows)


def _train_blocks(
    snapshot: Snapshot, run: ProbeRun, numbers: Sequence[int], cluster: ClusterConfig
) -> None:
    manifest, sweep_id = snapshot.manifest, uuid4().hex
    sizes = {number: count_probes(manifest, [run.spec.blocks[number]]) for number in numbers}
    layer_bytes = 4 * len(run.rows) * max(map(prod, manifest.model.shapes.values()))
    worker_bytes = RUNTIME_BYTES + _COPIES_OF_A_LAYER * layer_bytes
    with (
        open_cluster(cluster, len(numbers), worker_bytes) as client,
        progress_bar(f"Training '{run.name}'", sum(sizes.values()), "probes") as advance,
    ):
        where = snapshot.files.location, run.name, sweep_id
        futures = {
            client.submit(_train_block, *where, number, key=f"block-{number}-{sweep_id}"): number
            for number in numbers
        }
        for future in as_completed(futures, loop=client.loop):
            future.result()
            advance(sizes[futures[future]])


def _train_block(location: str, name: str, sweep_id: str, number: int) -> None:
    # Imported on the worker: the driver has no use for the solvers.
    from probestack.train.blocks import train_block

    train_block(location, name, sweep_id, number)

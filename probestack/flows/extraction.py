"""The extraction stage: a Prefect task for each shard, which a Dask worker carries out.

The tasks wait in the driver, so workers need neither Prefect nor a route to its server.
"""

from functools import partial
from typing import Any
from uuid import uuid4

import polars as pl
from distributed import Client

from probestack.cluster import open_cluster, report_event
from probestack.config.cluster import ClusterConfig
from probestack.config.experiment import Cell
from probestack.errors import StoreError
from probestack.extract.own_labels import label_extraction
from probestack.extract.plan import ExtractionPlan, plan_extraction
from probestack.extract.recipe import native_dtype_here
from probestack.extract.worker import SHARDS_AT_ONCE, ExtractionJob, extract_shard
from probestack.flows.preview import preview
from probestack.flows.server import as_task, prefect_server, run_flow
from probestack.progress import note, progress_bar
from probestack.store.commits import sweep
from probestack.store.labels import describe_labels
from probestack.store.shards import read_commits
from probestack.store.snapshot import Snapshot


def run_extraction(cell: Cell, cluster: ClusterConfig, dry_run: bool = False) -> None:
    """Extract and label one store."""
    if dry_run:
        preview([plan_for(cell, cluster)], show=print)
        return
    with prefect_server():
        plan = plan_for(cell, cluster)
        preview([plan], show=note)
        run_flow("probestack-extract", cell.out, lambda: extract_and_label(plan, cluster))


def plan_for(cell: Cell, cluster: ClusterConfig) -> ExtractionPlan:
    """The default dtype is the workers': a login node may lack the GPUs that they have."""

    def ask_a_worker() -> str:
        with open_cluster(cluster, n_tasks=1, bytes_per_worker=1) as client:
            return client.submit(native_dtype_here, pure=False).result()

    return plan_extraction(cell, ask_a_worker if cluster.scheduler else native_dtype_here)


def extract_and_label(plan: ExtractionPlan, cluster: ClusterConfig) -> Snapshot:
    if shards := plan.claim():
        _extract_shards(plan, shards, cluster)
    sweep(plan.files, ["", "plans", "commits", "shards"])
    snapshot = Snapshot(plan.files, plan.manifest, read_commits(plan.files))
    if n_lacking := len(plan.lacking(snapshot.commits)):
        raise StoreError(
            f"Another run on {plan.files.location} withdrew {n_lacking:,} of this run's rows; "
            "run this command again when it has ended."
        )
    for name in plan.label_sets:
        label = partial(label_extraction, snapshot, name, plan.cell.data, plan.rows)
        note(describe_labels(as_task("label", f"label {name}", label)(), snapshot.samples))
    return snapshot


def _extract_shards(
    plan: ExtractionPlan, shards: dict[int, pl.DataFrame], cluster: ClusterConfig
) -> None:
    from prefect.futures import as_completed
    from prefect.task_runners import ThreadPoolTaskRunner

    # Once, here, and not by every worker at the same time.
    plan.source.weights_folder()
    topic = f"rows-{uuid4().hex}"
    with (
        open_cluster(cluster, len(shards), plan.sizing.worker_bytes, SHARDS_AT_ONCE) as client,
        progress_bar("Extracting", sum(map(len, shards.values())), "rows") as advance,
        # No more shards on their way than the workers can hold.
        ThreadPoolTaskRunner[Any](max_workers=max(2, sum(client.nthreads().values()))) as runner,
    ):
        client.subscribe_topic(topic, lambda event: advance(event[1]))
        waits = {
            f"shard {number:05d}": partial(_run_on_dask, client, plan.job, number, rows, topic)
            for number, rows in shards.items()
        }
        try:
            runs = [runner.submit(as_task("extract", name, waits[name]), {}) for name in waits]
            for run in as_completed(list(runs)):
                run.result()
        finally:
            # Frees the tasks that still wait on Dask, which the runner in turn waits for.
            client.close()


def _run_on_dask(
    client: Client, job: ExtractionJob, number: int, rows: pl.DataFrame, topic: str
) -> None:
    key = f"shard-{number:05d}-{uuid4().hex}"
    client.submit(extract_shard, job, number, rows, partial(report_event, topic), key=key).result()

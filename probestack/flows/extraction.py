"""The extraction stage: a Prefect task for each shard, which a Dask worker carries out.

The tasks wait in the driver, so workers need neither Prefect nor a route to its server.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any
from uuid import uuid4

import polars as pl

from probestack.cluster.demand import Demand
from probestack.cluster.factory import Cluster, Workers, is_up
from probestack.cluster.on_worker import with_progress
from probestack.config.cluster import SLURM, ClusterConfig
from probestack.config.experiment import Cell
from probestack.detector.guides import guide_for
from probestack.errors import StoreError, UnfinishedError, describe, listed, may_pass
from probestack.extract.plan import ExtractionPlan, plan_extraction
from probestack.extract.recipe import native_dtype_here
from probestack.extract.worker import ExtractionJob, extract_shard, import_engine
from probestack.flows.labelling import label
from probestack.flows.preview import preview
from probestack.flows.server import prefect_server
from probestack.flows.tasks import as_task, run_flow
from probestack.progress import note, progress_bar
from probestack.store.commits import sweep
from probestack.store.plans import even_shards, plan_path
from probestack.store.presence import at_work_on
from probestack.store.records import numbered_records
from probestack.store.shards import read_commits
from probestack.store.snapshot import Snapshot

# So many shards in a row that fail for good say more about the workers than about the shards.
_FAILURES_IN_A_ROW = 16


def run_extraction(cell: Cell, config: ClusterConfig, dry_run: bool = False) -> None:
    """Extract and label one store."""
    if dry_run:
        preview(plan_cells([cell], config), show=print)
        return

    def body() -> None:
        with at_work_on([plan.files]):
            snapshot = extract(plan, cluster)
            cluster.close()
            label(plan, snapshot, config.retries)

    with prefect_server(), Cluster(config) as cluster:
        (plan,) = plan_cells([cell], config)
        preview([plan], show=note)
        start_workers([plan], cluster)
        run_flow("probestack-extract", cell.out, body)


def plan_cells(cells: Sequence[Cell], config: ClusterConfig) -> list[ExtractionPlan]:
    """The default dtype is the workers': a login node may lack the GPUs that they have."""

    @cache
    def default_dtype() -> str:
        if config.scheduler == SLURM:
            # Asking would mean waiting in the queue.
            return "bfloat16" if config.job_for("extract").gpus else "float32"
        if config.address is None:
            return native_dtype_here()
        with Cluster(config) as cluster, cluster.workers(Demand("extract", 1, 1)) as workers:
            return workers.submit(native_dtype_here).result()

    return [plan_extraction(cell, default_dtype, guide_for(cell)) for cell in cells]


def start_workers(plans: Sequence[ExtractionPlan], cluster: Cluster) -> None:
    """They import torch while a private Prefect server is still starting."""
    if plan := next((plan for plan in plans if plan.n_lacking), None):
        n_shards = len(even_shards(plan.n_lacking, plan.sizing.shard_rows))
        cluster.start_early(Demand("extract", n_shards, plan.sizing.worker_bytes), import_engine)


def extract(plan: ExtractionPlan, cluster: Cluster) -> Snapshot:
    if shards := plan.claim():
        _extract_shards(plan, shards, cluster)
    sweep(plan.files, ["", "plans", "commits", "shards"])
    snapshot = Snapshot(plan.files, plan.manifest, read_commits(plan.files))
    if n_lacking := len(plan.lacking(snapshot.commits)):
        raise StoreError(
            f"Another run on {plan.files.location} withdrew {n_lacking:,} of this run's rows; "
            "run this command again when it has ended."
        )
    return snapshot


def _extract_shards(
    plan: ExtractionPlan, shards: dict[int, pl.DataFrame], cluster: Cluster
) -> None:
    from prefect.task_runners import ThreadPoolTaskRunner

    # Once, here, and not by every worker at the same time.
    job = replace(plan.job, source=plan.source.fetched(), n_gpus=cluster.config.extraction_gpus)
    reading = [(job.location, plan_path(max(numbered_records(plan.files, "plans"))))]
    reading += [(job.source.path, "config.json")] if job.source.is_folder else []
    n_answers = sum(map(len, shards.values())) * (1 + job.recipe.decoding.samples)
    topic, retries = f"rows-{uuid4().hex}", cluster.config.retries
    with (
        cluster.workers(
            Demand("extract", len(shards), plan.sizing.worker_bytes), reading
        ) as workers,
        progress_bar("Extracting", n_answers, "rows") as advance,
        ThreadPoolTaskRunner[Any](max_workers=workers.capacity) as runner,
    ):
        workers.client.subscribe_topic(topic, lambda event: advance(event[1]))
        runs = {}
        try:
            for number, rows in shards.items():
                body = partial(_run_on_dask, workers, job, number, rows, topic)
                subject = f"{plan.title} shard {number:05d}"
                task = as_task("extract", subject, body, retries, lambda: workers.stopped)
                runs[runner.submit(task, {})] = number
            _wait_for(runs, job.location)
        finally:
            # Frees the tasks that still wait on Dask, which the runner in turn waits for.
            workers.stop()
            if is_up(workers.client):
                workers.client.unsubscribe_topic(topic)


def _run_on_dask(
    workers: Workers, job: ExtractionJob, number: int, rows: pl.DataFrame, topic: str
) -> None:
    key = f"shard-{number:05d}-{uuid4().hex}"
    workers.submit(with_progress, topic, extract_shard, job, number, rows, key=key).result()


def _wait_for(runs: dict[Any, int], location: str) -> None:
    """A mistake ends the wait at once. A shard that keeps failing lets the others go on."""
    from prefect.futures import as_completed

    failed, in_a_row = dict[int, Exception](), 0
    for run in as_completed(list(runs)):
        try:
            run.result()
            in_a_row = 0
        except Exception as error:
            if not may_pass(error):
                raise
            failed[runs[run]] = error
            if (in_a_row := in_a_row + 1) == _FAILURES_IN_A_ROW:
                break
    if failed:
        numbers, first = listed(f"{number:05d}" for number in sorted(failed)), failed[min(failed)]
        raise UnfinishedError(
            f"In {location}, the shard{'s' * (len(failed) > 1)} {numbers} kept failing: "
            f"{describe(first)}."
        ) from first

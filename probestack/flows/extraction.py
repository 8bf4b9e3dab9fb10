"""Run the extraction stage, with a Prefect task for each shard, which a worker carries out.

The tasks wait in the driver, so workers need neither Prefect nor a route to its server.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

from probestack.cluster.factory import open_cluster
from probestack.cluster.resources import ResourceRequest
from probestack.cluster.slurm_gpus import gpus_per_model, job_gpus
from probestack.cluster.workers import Cluster, ReportProgress, SharedFile, Task
from probestack.config.cluster import SLURM, ClusterConfig
from probestack.config.experiment import StoreConfig
from probestack.errors import (
    StoreError,
    UnfinishedError,
    describe,
    is_transient,
    listed,
)
from probestack.extract.answer_check import warn_of_unusable_answers
from probestack.extract.plan import ExtractionPlan, plan_extraction
from probestack.extract.recipe import native_dtype_here
from probestack.extract.worker import ShardTask
from probestack.flows.labelling import label, labelling_stage
from probestack.flows.preview import check_before_extraction, preview
from probestack.flows.server import prefect_server
from probestack.flows.tasks import as_task, run_flow, run_tasks
from probestack.progress import note, progress_bar
from probestack.store.commits import remove_losing_attempts
from probestack.store.heartbeat import heartbeat
from probestack.store.plans import even_shards, plan_path
from probestack.store.records import numbered_records
from probestack.store.shards import Shard, read_commits
from probestack.store.snapshot import Snapshot

# When this many shards in a row use up their retries, the workers are the likely cause.
_MAX_CONSECUTIVE_FAILURES = 16


def run_extraction(store: StoreConfig, config: ClusterConfig, dry_run: bool = False) -> None:
    """Extract and label one store."""
    if dry_run:
        preview(plan_stores([store], config), show=print)
        return

    def body() -> None:
        with heartbeat([plan.files]):
            snapshot = extract(plan, cluster)
            with labelling_stage([plan], cluster):
                label(plan, snapshot, config.retries, cluster=cluster)

    with prefect_server(), open_cluster(config) as cluster:
        (plan,) = plan_stores([store], config)
        preview([plan], show=note)
        check_before_extraction([plan])
        start_workers([plan], cluster)
        run_flow("probestack-extract", store.out, body)


class _NativeDtypeTask(Task[str]):
    def run(self, report: ReportProgress) -> str:
        return native_dtype_here()


def plan_stores(stores: Sequence[StoreConfig], config: ClusterConfig) -> list[ExtractionPlan]:
    """Plan each store's extraction.

    The default dtype is that of the workers, since a login node may not have their GPUs.
    """

    @cache
    def default_dtype() -> str:
        if config.scheduler == SLURM:
            # Asking a worker would mean waiting in the queue.
            return job_gpus(config.job_for("extract")).default_dtype
        if config.address is None:
            return native_dtype_here()
        with (
            open_cluster(config) as cluster,
            cluster.workers(ResourceRequest("extract", 1, 1)) as workers,
        ):
            return workers.run(_NativeDtypeTask())

    return [plan_extraction(store, default_dtype) for store in stores]


def start_workers(plans: Sequence[ExtractionPlan], cluster: Cluster) -> None:
    """Start the workers now, so that they import torch while a private Prefect server starts."""
    if plan := next((plan for plan in plans if plan.n_missing), None):
        n_shards = len(even_shards(plan.n_missing, plan.sizing.shard_rows))
        cluster.start_early(
            ResourceRequest("extract", n_shards, plan.sizing.worker_bytes), ShardTask.slow_import
        )


def extract(plan: ExtractionPlan, cluster: Cluster) -> Snapshot:
    """Extract the rows that are missing from a store, and return a snapshot that has them all."""
    if shards := plan.claim():
        _extract_shards(plan, shards, cluster)
    remove_losing_attempts(plan.files, ["", "plans", "commits", "shards"])
    snapshot = _snapshot(plan)
    if n_missing := len(plan.missing_rows(snapshot.commits)):
        raise StoreError(
            f"Another run on {plan.files.location} withdrew {n_missing:,} of this run's rows; "
            "run this command again when it has ended."
        )
    return snapshot


def _extract_shards(plan: ExtractionPlan, shards: Sequence[Shard], cluster: Cluster) -> None:
    config = cluster.config
    # The model is downloaded once, here, and not by every worker at the same time.
    job = replace(plan.job, source=plan.source.fetched(), n_gpus=gpus_per_model(config))
    shared = [SharedFile(job.location, plan_path(max(numbered_records(plan.files, "plans"))))]
    shared += [SharedFile(str(path.parent), path.name) for path in job.source.local_files()]
    request = ResourceRequest("extract", len(shards), plan.sizing.worker_bytes)
    n_answers = sum(len(shard.rows) for shard in shards) * (1 + job.recipe.decoding.samples)
    with (
        cluster.workers(request, shared) as workers,
        progress_bar("Extracting", n_answers, "rows") as workers.on_progress,
    ):
        tasks = (
            as_task(
                "extract",
                f"{plan.title} shard {shard.number:05d}",
                partial(workers.run, ShardTask(job, shard)),
                config.retries,
                is_stopped=lambda: workers.stopped,
            )
            for shard in shards
        )
        with closing(run_tasks(tasks, workers)) as outcomes:
            _wait_for_shards(plan, ((shards[index], error) for index, error in outcomes))


def _wait_for_shards(
    plan: ExtractionPlan, outcomes: Iterable[tuple[Shard, Exception | None]]
) -> None:
    """Wait for the shards. A permanent error is raised at once, and transient ones at the end."""
    failed, n_consecutive, answers_checked = dict[int, Exception](), 0, False
    for shard, error in outcomes:
        if error is None:
            n_consecutive = 0
            if not answers_checked and shard.rows["response"].has_nulls():
                answers_checked = True
                warn_of_unusable_answers(_snapshot(plan))
            continue
        if not is_transient(error):
            raise error
        failed[shard.number] = error
        if (n_consecutive := n_consecutive + 1) == _MAX_CONSECUTIVE_FAILURES:
            break
    if failed:
        numbers, first = listed(f"{number:05d}" for number in sorted(failed)), failed[min(failed)]
        raise UnfinishedError(
            f"In {plan.files.location}, the shard{'s' * (len(failed) > 1)} {numbers} kept failing: "
            f"{describe(first)}."
        ) from first


def _snapshot(plan: ExtractionPlan) -> Snapshot:
    return Snapshot(plan.files, plan.manifest, read_commits(plan.files))

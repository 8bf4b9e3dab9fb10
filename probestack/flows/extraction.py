"""Run the extraction stage, which gives a store its missing rows, with all of its sites."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from probestack.cluster.factory import open_cluster
from probestack.cluster.resources import ResourceRequest
from probestack.cluster.slurm_gpus import job_gpus
from probestack.cluster.workers import Cluster, ReportProgress, Task
from probestack.config.cluster import SLURM, ClusterConfig
from probestack.config.experiment import StoreConfig
from probestack.errors import StoreError
from probestack.extract.answer_check import warn_of_unusable_answers
from probestack.extract.capture_plan import with_added_sites
from probestack.extract.plan import ExtractionPlan, plan_extraction
from probestack.extract.recipe import native_dtype_here
from probestack.extract.worker import LoadingTask, ShardTask
from probestack.flows.capture import fill_captures
from probestack.flows.labelling import label, labelling_stage
from probestack.flows.preview import check_before_extraction, preview
from probestack.flows.shards import ShardWork, complete_job, run_shards
from probestack.flows.tasks import prefect_if_watched, run_flow
from probestack.progress import note
from probestack.store.commits import remove_losing_attempts
from probestack.store.heartbeat import heartbeat
from probestack.store.plans import even_shards
from probestack.store.shards import Shard, read_commits
from probestack.store.snapshot import Snapshot


def run_extraction(
    store: StoreConfig, config: ClusterConfig, dry_run: bool = False
) -> ExtractionPlan:
    """Extract and label one store, and return what was planned."""
    if dry_run:
        preview(plans := plan_stores([store], config), show=print)
        return plans[0]
    with prefect_if_watched(), open_cluster(config) as cluster:
        (plan,) = plan_stores([store], config)
        preview([plan], show=note)
        check_before_extraction([plan])
        run_flow("probestack-extract", store.out, partial(extract_and_label, plan, cluster))
    return plan


def extract_and_label(plan: ExtractionPlan, cluster: Cluster) -> None:
    with heartbeat([plan.files]):
        snapshot = extract(plan, cluster)
        with labelling_stage([plan], cluster):
            label(plan, snapshot, cluster.config.retries, cluster=cluster)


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

    return [with_added_sites(plan_extraction(store, default_dtype)) for store in stores]


def load_model_early(plan: ExtractionPlan, cluster: Cluster) -> None:
    """Start the workers of a store's extraction, and have them begin to load its model."""
    n_shards = len(even_shards(plan.n_missing, plan.sizing.shard_rows))
    request = ResourceRequest("extract", n_shards, plan.sizing.worker_bytes)
    # A model that cannot be fetched fails again within the flow, where the other stores go on.
    with suppress(Exception):
        cluster.start_early(request, lambda: LoadingTask(complete_job(plan.job, cluster.config)))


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
    return fill_captures(snapshot, replace(plan.job, answers=None), cluster)


def _extract_shards(plan: ExtractionPlan, shards: Sequence[Shard], cluster: Cluster) -> None:
    unchecked = {shard.number for shard in shards if shard.rows["response"].has_nulls()}

    def check_first_answers(number: int) -> None:
        if number in unchecked:
            unchecked.clear()
            warn_of_unusable_answers(_snapshot(plan))

    tasks = {shard.number: partial(ShardTask, shard=shard) for shard in shards}
    n_rows = sum(len(shard.rows) for shard in shards) * (1 + plan.manifest.recipe.decoding.samples)
    work = ShardWork("extract", "Extracting", plan.job, tasks, n_rows, plan.sizing.worker_bytes)
    run_shards(work, cluster, check_first_answers)


def _snapshot(plan: ExtractionPlan) -> Snapshot:
    return Snapshot(plan.files, plan.manifest, read_commits(plan.files))

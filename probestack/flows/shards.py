"""Run a model over shards, with a Prefect task for each shard, which a worker carries out.

The tasks wait in the driver, so workers need neither Prefect nor a route to its server.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath

from probestack.cluster.resources import ResourceRequest
from probestack.cluster.slurm_gpus import gpus_per_model
from probestack.cluster.workers import Cluster, SharedFile, Task
from probestack.config.cluster import ClusterConfig
from probestack.errors import UnfinishedError, describe, is_transient, listed
from probestack.extract.worker import ExtractionJob
from probestack.flows.tasks import as_task, run_tasks
from probestack.progress import progress_bar
from probestack.store.files import files_at
from probestack.store.plans import plan_path
from probestack.store.records import numbered_records

# When this many shards in a row use up their retries, the workers are the likely cause.
_MAX_CONSECUTIVE_FAILURES = 16


@dataclass(frozen=True)
class ShardWork:
    """One pass of a model over some shards of a store."""

    verb: str
    """What a task does, such as `extract`. It names the tasks."""
    heading: str
    """The title of the progress bar."""
    job: ExtractionJob
    tasks: Mapping[int, Callable[[ExtractionJob], Task[None]]]
    """For each shard's number, the function that makes its task once the job is complete."""
    n_rows: int
    worker_bytes: int


def complete_job(job: ExtractionJob, config: ClusterConfig) -> ExtractionJob:
    """Download the model once, so that not every worker does, and say how many GPUs it gets."""
    return replace(job, source=job.source.fetched(), n_gpus=gpus_per_model(config))


def run_shards(work: ShardWork, cluster: Cluster, on_done: Callable[[int], object] = int) -> None:
    """Carry out the tasks on the cluster, and call `on_done` with each finished shard's number."""
    config, source, numbers = cluster.config, work.job.source, list(work.tasks)
    job = complete_job(work.job, config)
    newest_plan = plan_path(max(numbered_records(files_at(job.location), "plans"), default=0))
    shared = [SharedFile(job.location, newest_plan)]
    shared += [SharedFile(str(path.parent), path.name) for path in job.source.local_files()]
    title = f"{PurePosixPath(source.name).name}/{PurePosixPath(job.location).name}"
    with (
        cluster.workers(
            ResourceRequest("extract", len(numbers), work.worker_bytes), shared
        ) as workers,
        progress_bar(work.heading, work.n_rows, "rows") as workers.on_progress,
    ):
        tasks = (
            as_task(
                work.verb,
                f"{title} shard {number:05d}",
                partial(workers.run, make_task(job)),
                config.retries,
                is_stopped=lambda: workers.stopped,
            )
            for number, make_task in work.tasks.items()
        )
        with closing(run_tasks(tasks, workers)) as outcomes:
            _wait(job.location, ((numbers[index], error) for index, error in outcomes), on_done)


def _wait(
    location: str,
    outcomes: Iterable[tuple[int, Exception | None]],
    on_done: Callable[[int], object],
) -> None:
    """Wait for the shards. A permanent error is raised at once, and transient ones at the end."""
    failed, n_consecutive = dict[int, Exception](), 0
    for number, error in outcomes:
        if error is None:
            n_consecutive = 0
            on_done(number)
            continue
        if not is_transient(error):
            raise error
        failed[number] = error
        if (n_consecutive := n_consecutive + 1) == _MAX_CONSECUTIVE_FAILURES:
            break
    if failed:
        numbers, first = listed(f"{number:05d}" for number in sorted(failed)), failed[min(failed)]
        raise UnfinishedError(
            f"In {location}, the shard{'s' * (len(failed) > 1)} {numbers} kept failing: "
            f"{describe(first)}."
        ) from first

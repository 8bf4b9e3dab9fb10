"""Run a helper model's batches on the workers that extract, since those have the GPUs.

The outputs come back to the driver, which saves them. They are tiny beside the work.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import ClassVar, Generic

from probestack.cluster.helper_job import HelperJob, Inputs, Outputs
from probestack.cluster.resources import ResourceRequest
from probestack.cluster.slurm_gpus import gpus_per_model
from probestack.cluster.worker_state import cached_model, compute
from probestack.cluster.workers import (
    Cluster,
    InProcessCluster,
    ReportProgress,
    SharedFile,
    Task,
    Workers,
)
from probestack.config.cluster import IN_PROCESS, ClusterConfig


@dataclass(frozen=True)
class _HelperTask(Task[Outputs], Generic[Inputs, Outputs]):
    job: HelperJob[Inputs, Outputs]
    n_gpus: int
    inputs: Inputs

    slow_import: ClassVar[str] = "probestack.models.loading"

    @property
    def name(self) -> str:
        return "helper"

    def run(self, report: ReportProgress) -> Outputs:
        return compute(self._predict)

    def _predict(self) -> Outputs:
        job, n_gpus = self.job, self.n_gpus
        return cached_model((job.key, n_gpus), partial(job.load, n_gpus))(self.inputs)


@contextmanager
def running_helper(
    cluster: Cluster | None, prepare: Callable[[], HelperJob[Inputs, Outputs]], n_batches: int
) -> Iterator[Callable[[Iterable[Inputs]], Iterator[Outputs]]]:
    """Yield a function that maps batches to their outputs, in order.

    Nothing is downloaded and no worker starts until the first batch comes. `n_batches` is about
    how many will come in all. Without a cluster, the model runs here and is freed afterwards.
    """
    with ExitStack() as stack:
        place = cluster or stack.enter_context(
            InProcessCluster(ClusterConfig(scheduler=IN_PROCESS))
        )

        @cache
        def start() -> tuple[HelperJob[Inputs, Outputs], "_OrderedTasks"]:
            job = prepare()
            shared = [SharedFile(str(path.parent), path.name) for path in job.local_files]
            request = ResourceRequest("extract", n_batches, job.worker_bytes)
            workers = stack.enter_context(place.workers(request, shared))
            threads = stack.enter_context(ThreadPoolExecutor(workers.capacity))
            # The pool waits for its threads, and those may still be waiting for the workers.
            stack.callback(workers.stop)
            return job, _OrderedTasks(workers, threads)

        def run(batches: Iterable[Inputs]) -> Iterator[Outputs]:
            for first in islice(batches := iter(batches), 1):
                (job, tasks), n_gpus = start(), gpus_per_model(place.config)
                yield from tasks.run(_HelperTask(job, n_gpus, b) for b in chain([first], batches))

        yield run


@dataclass(frozen=True)
class _OrderedTasks:
    """Keeps all workers busy, and takes no more tasks ahead than that needs."""

    workers: Workers
    threads: ThreadPoolExecutor

    def run(self, tasks: Iterable[Task[Outputs]]) -> Iterator[Outputs]:
        if self.workers.capacity == 1:
            # On the calling thread, Ctrl-C interrupts a task at once.
            yield from map(self.workers.run, tasks)
            return
        waiting = deque[Future[Outputs]]()
        for task in tasks:
            waiting.append(self.threads.submit(self.workers.run, task))
            if len(waiting) == self.workers.capacity:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

"""The one place that starts or joins a Dask cluster."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any
from uuid import uuid4
from weakref import WeakSet

from distributed import Client, Future, Security, as_completed, get_worker

from probestack.build import build_name
from probestack.cluster import local
from probestack.cluster.checks import (
    FileHashes,
    check_memory,
    check_this_worker,
    check_workers,
    hash_files,
)
from probestack.cluster.resources import (
    ALL_CORES,
    WORKER_THREADS,
    ResourceRequest,
    available_memory,
)
from probestack.cluster.slurm import SlurmJobs, job_memory, slurm_jobs
from probestack.cluster.worker_state import compute, import_without_gc, release
from probestack.cluster.workers import Cluster, Result, SharedFile, Task, Workers
from probestack.config.cluster import LOCAL, SLURM, ClusterConfig
from probestack.errors import ClusterError, first_line
from probestack.progress import note

_CONNECT_SECONDS = 15
_HANDSHAKES = 4
_SECONDS_BETWEEN_LOOKS = 5
_ROOM_TO_GROW = 64
"""Workers that a user's cluster is given tasks for, however few it has at the start."""


class DaskWorkers(Workers):
    """Runs tasks through a Dask client."""

    def __init__(
        self, client: Client, seen: FileHashes, capacity: int, resources: dict[str, int] | None
    ) -> None:
        super().__init__(capacity)
        self.client = client
        self._seen, self._resources = seen, resources
        self._futures: WeakSet[Future[Any]] = WeakSet()
        self._lock = threading.Lock()
        self._topic = f"progress-{uuid4().hex}"
        client.subscribe_topic(self._topic, lambda event: self.on_progress(event[1]))

    def run(self, task: Task[Result]) -> Result:
        return self._submit(task).result()

    def run_all(self, tasks: Sequence[Task[None]]) -> Iterator[Exception]:
        futures = [self._submit(task, priority=-index) for index, task in enumerate(tasks)]
        for future in as_completed(futures, loop=self.client.loop):
            try:
                future.result()
            except Exception as error:
                yield error

    def _submit(self, task: Task[Result], priority: int = 0) -> "Future[Result]":
        with self._lock:
            if self.stopped:
                raise CancelledError
            future = self.client.submit(
                _run_on_worker,
                *(task, build_name(), self._seen, self._topic),
                key=f"{task.name}-{uuid4().hex}",
                priority=priority,
                resources=self._resources,
            )
            self._futures.add(future)
            return future

    def stop(self) -> None:
        with self._lock:
            if not self.stopped and is_up(self.client):
                self.client.unsubscribe_topic(self._topic)
            super().stop()
            if (open_ones := [f for f in self._futures if not f.done()]) and is_up(self.client):
                self.client.cancel(open_ones)


def _run_on_worker(task: Task[Result], build: str, seen: FileHashes, topic: str) -> Result:
    check_this_worker(build, seen)
    if task.slow_import:
        # In a call of its own, because libraries keep the frames that imported them alive.
        compute(import_without_gc, task.slow_import)
    return task.run(partial(get_worker().log_event, topic))


def is_up(client: Client) -> bool:
    return client.status == "running"


class DaskCluster(Cluster):
    """Local worker processes, Slurm jobs, or the workers of the user's own Dask scheduler."""

    def __init__(self, config: ClusterConfig) -> None:
        super().__init__(config)
        self._stack = ExitStack()
        self._client: Client | None = None
        self._jobs: SlurmJobs | None = None
        self._shape: Any = None

    def close(self) -> None:
        self._client = self._jobs = None
        self._stack.close()

    def start_early(self, request: ResourceRequest, module: str) -> None:
        """Local workers only: others are running already, or would hold nodes meanwhile."""
        if self.config.scheduler in (None, LOCAL):
            with self.workers(request) as workers:
                workers.client.run(import_without_gc, module, on_error="ignore")

    def end_extraction(self) -> None:
        """Free the model: Slurm's nodes with it, and the memory of workers that stay."""
        if self._jobs:
            self.close()
        elif self._client and is_up(self._client):
            self._client.run(release, on_error="ignore")

    @contextmanager
    def workers(
        self, request: ResourceRequest, shared: Iterable[SharedFile] = ()
    ) -> Iterator[DaskWorkers]:
        """Once one has joined, and all that have can read these files, each (location, path)."""
        client, n_workers = self._start(request)
        self._wait_for_one(client)
        check_workers(client, seen := hash_files(shared))
        check_memory(client, request)
        n_threads = sum(client.nthreads().values())
        capacity = WORKER_THREADS * (n_workers or max(n_threads, _ROOM_TO_GROW))
        alone = request.stage == "train" and self.config.address is None
        workers = DaskWorkers(client, seen, capacity, ALL_CORES if alone else None)
        try:
            with self._jobs.watching(client, workers.stop) if self._jobs else nullcontext():
                yield workers
        finally:
            workers.stop()

    def _start(self, request: ResourceRequest) -> tuple[Client, int | None]:
        """A client, and how many workers were asked for."""
        config = self.config
        if address := config.address:
            return self._running(address) or self._connect(address, self._security()), None
        if config.scheduler == SLURM:
            return self._start_jobs(request)
        shape = local.worker_environments(config, request, local.visible_gpus(), self._memory)
        if not (client := self._running(shape)):
            client = self._connect(self._stack.enter_context(local.local_cluster(shape)))
        return client, len(shape)

    def _start_jobs(self, request: ResourceRequest) -> tuple[Client, int]:
        job = self.config.job_for(request.stage)
        # A new job may wait for hours, so one with enough memory is kept.
        memory = job_memory(job, request)
        request.require_room(memory, "a Slurm job", "raise its 'memory'")
        if self._jobs and self._shape[0] == request.stage:
            memory = max(memory, self._shape[1])
        if not (client := self._running((request.stage, memory))):
            self._jobs = self._stack.enter_context(slurm_jobs(self.config.slurm, job, request))
            client = self._connect(self._jobs.cluster)
        assert self._jobs
        self._jobs.keep(n_jobs := min(request.n_tasks, job.jobs or self.config.workers or 1))
        return client, n_jobs

    def _running(self, shape: object) -> Client | None:
        """The client of workers of this shape. Any others are closed."""
        if not (self._client and is_up(self._client) and shape == self._shape):
            self.close()
            self._shape = shape
        return self._client

    @cached_property
    def _memory(self) -> int:
        """Before any of our workers takes some."""
        return available_memory()

    def _security(self) -> Security | None:
        """Without files of ours, Dask's own configuration holds."""
        config = self.config
        files = {
            "tls_ca_file": config.tls_ca,
            "tls_client_cert": config.tls_cert,
            "tls_client_key": config.tls_key,
        }
        given: dict[str, Any] = {name: path for name, path in files.items() if path}
        return Security(require_encryption=True, **given) if given else None

    def _connect(self, target: Any, security: Security | None = None) -> Client:
        try:
            client = _client_of(target, security)
        except (OSError, ValueError, TypeError, AssertionError) as error:
            raise ClusterError(
                f"No Dask scheduler answers at {target} ({first_line(error)}); start one there, "
                "check any TLS files, or use local workers."
            ) from None
        self._client = self._stack.enter_context(_closing(client))
        return client

    def _wait_for_one(self, client: Client) -> None:
        if client.nthreads():
            return
        place = f"the Slurm jobs {self._jobs.name}" if self._jobs else self.config.scheduler
        note(f"Waiting for a worker of {place}.")
        while not client.nthreads():
            if self._jobs:
                self._jobs.require_some()
            with suppress(TimeoutError):
                client.wait_for_workers(1, timeout=_SECONDS_BETWEEN_LOOKS)


def _client_of(target: Any, security: Security | None) -> Client:
    """Dask's handshake fails an assertion if news for all clients comes with the greeting."""
    connect = partial(
        Client, target, timeout=_CONNECT_SECONDS, security=security, set_as_default=False
    )
    for _ in range(_HANDSHAKES - 1):
        with suppress(AssertionError):
            return connect()
    return connect()


@contextmanager
def _closing(client: Client) -> Iterator[Client]:
    """`with client` would also make it the default for the user's own Dask calls."""
    try:
        yield client
    finally:
        client.close()

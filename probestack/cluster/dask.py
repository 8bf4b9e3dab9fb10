"""Start or join a Dask cluster, and run tasks on its workers."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any
from uuid import uuid4
from weakref import WeakSet

from distributed import Client, Future, Security, as_completed, get_worker
from distributed.protocol import pickle

from probestack.build import build_name
from probestack.cluster import gpus, local
from probestack.cluster.checks import (
    FileHashes,
    check_memory,
    check_this_worker,
    check_workers,
    hash_files,
)
from probestack.cluster.process import limit_spinning
from probestack.cluster.resources import (
    ALL_CORES,
    WORKER_THREADS,
    ResourceRequest,
    available_memory,
)
from probestack.cluster.slurm import SlurmJobs, job_memory, slurm_jobs
from probestack.cluster.template import Template
from probestack.cluster.worker_state import compute, import_without_gc, release
from probestack.cluster.workers import Cluster, Result, SharedFile, Task, Workers
from probestack.config.base import expand_home
from probestack.config.cluster import LOCAL, SLURM, ClusterConfig
from probestack.errors import ClusterError, first_line
from probestack.progress import note

_CONNECT_SECONDS = 15
_HANDSHAKE_ATTEMPTS = 4
_POLL_SECONDS = 5
_ASSUMED_WORKERS = 64
"""A user's cluster may grow, so it gets tasks for this many workers even if it has fewer."""

_loading = threading.Lock()
"""Unpickling imports libraries, and two threads that import at once may see them half made."""

_is_extracting = threading.Event()
"""On a worker, this is set from the start of a warm-up until extraction has ended."""


class DaskWorkers(Workers):
    """Runs tasks through a Dask client.

    Tasks and results are handed to Dask as bytes. Dask would convert them in its event loop, and
    on Ctrl-C polars raises in whichever thread it is working, which would end that loop.
    """

    def __init__(
        self,
        client: Client,
        file_hashes: FileHashes,
        capacity: int,
        resources: dict[str, int] | None,
    ) -> None:
        super().__init__(capacity)
        self.client = client
        self._file_hashes, self._resources = file_hashes, resources
        self._futures: WeakSet[Future[bytes]] = WeakSet()
        self._lock = threading.Lock()
        self._topic = f"progress-{uuid4().hex}"
        client.subscribe_topic(self._topic, lambda event: self._receive(event[1]))

    def run(self, task: Task[Result]) -> Result:
        result: Result = pickle.loads(self._submit(task).result())
        return result

    def run_all(self, tasks: Sequence[Task[None]]) -> Iterator[Exception]:
        futures = [self._submit(task, priority=-index) for index, task in enumerate(tasks)]
        for future in as_completed(futures, loop=self.client.loop):
            try:
                future.result()
            except Exception as error:
                yield error

    def _submit(self, task: Task[Any], priority: int = 0) -> "Future[bytes]":
        pickled_task = pickle.dumps(task)
        with self._lock:
            if self.stopped:
                raise CancelledError
            future = self.client.submit(
                _run_on_worker,
                *(pickled_task, build_name(), self._file_hashes, self._topic),
                key=f"{task.name}-{uuid4().hex}",
                priority=priority,
                resources=self._resources,
            )
            self._futures.add(future)
            return future

    def stop(self) -> None:
        with self._lock:
            if not self.stopped and _is_connected(self.client):
                self.client.unsubscribe_topic(self._topic)
            super().stop()
            if (pending := [f for f in self._futures if not f.done()]) and _is_connected(
                self.client
            ):
                self.client.cancel(pending)


def _run_on_worker(pickled_task: bytes, build: str, file_hashes: FileHashes, topic: str) -> bytes:
    check_this_worker(build, file_hashes)
    send = partial(get_worker().log_event, topic)
    return pickle.dumps(_load_task(pickled_task).run(lambda reported: reported and send(reported)))


def _begin_on_worker(pickled_task: bytes) -> None:
    """Run a task on a thread of its own. Dask would give fewer tasks to a worker that had it."""

    def run() -> None:
        with suppress(Exception):
            _load_task(pickled_task).run(lambda _: None)
        # The other workers may have done all the work while this one was loading the model.
        if not _is_extracting.is_set():
            compute(release)

    _is_extracting.set()
    threading.Thread(target=run, daemon=True).start()


def _end_extraction_on_worker() -> None:
    _is_extracting.clear()
    release()


def _load_task(pickled_task: bytes) -> Task[Any]:
    limit_spinning()
    with _loading:
        task: Task[Any] = pickle.loads(pickled_task)
    if task.slow_import:
        # This is a separate call, because libraries keep alive the frames that imported them.
        compute(import_without_gc, task.slow_import)
    return task


def _is_connected(client: Client) -> bool:
    return client.status == "running"


class DaskCluster(Cluster):
    """Provides local worker processes, Slurm jobs, or the workers of the user's Dask scheduler."""

    def __init__(self, config: ClusterConfig) -> None:
        super().__init__(config)
        self._stack = ExitStack()
        self._template = Template()
        self._client: Client | None = None
        self._jobs: SlurmJobs | None = None
        self._spec: Any = None
        """What the running workers were started for: an address, environments, or a job's size."""

    def close(self) -> None:
        with closing(self._template):
            self._close_workers()

    def _close_workers(self) -> None:
        self._client = self._jobs = None
        self._template.wake()
        self._stack.close()

    def prepare(self) -> None:
        if self._starts_ahead:
            self._template.start("extract")

    def start_early(self, request: ResourceRequest, make_warm_up: Callable[[], Task[None]]) -> None:
        if self._starts_ahead:
            pickled_task = pickle.dumps(make_warm_up())
            with self.workers(request) as workers:
                workers.client.run(_begin_on_worker, pickled_task, on_error="ignore")

    @property
    def _starts_ahead(self) -> bool:
        """Only local workers do. A user's are up, and Slurm's would hold idle nodes."""
        return self.config.scheduler in (None, LOCAL)

    def end_extraction(self) -> None:
        """End any Slurm jobs, or else have the workers free the model's memory."""
        if self._jobs:
            self.close()
        elif self._client and _is_connected(self._client):
            self._client.run(_end_extraction_on_worker, on_error="ignore")

    @contextmanager
    def workers(
        self, request: ResourceRequest, shared: Iterable[SharedFile] = ()
    ) -> Iterator[DaskWorkers]:
        """Wait until a worker has joined, and check all that have before providing them."""
        client, n_workers = self._start(request)
        self._wait_for_worker(client)
        check_workers(client, file_hashes := hash_files(shared))
        check_memory(client, request)
        n_threads = sum(client.nthreads().values())
        capacity = WORKER_THREADS * (n_workers or max(n_threads, _ASSUMED_WORKERS))
        exclusive = request.stage == "train" and self.config.address is None
        workers = DaskWorkers(client, file_hashes, capacity, ALL_CORES if exclusive else None)
        try:
            with self._jobs.watching(client, workers.stop) if self._jobs else nullcontext():
                yield workers
        finally:
            workers.stop()

    def _start(self, request: ResourceRequest) -> tuple[Client, int | None]:
        """Return a client and the number of workers requested, which is None at an address."""
        config = self.config
        if address := config.address:
            return self._reuse_client(address) or self._connect(address, self._security()), None
        if config.scheduler == SLURM:
            return self._start_jobs(request)
        spec = local.worker_environments(config, request, gpus.visible_gpus(), self._initial_memory)
        if not (client := self._reuse_client(spec)):
            self._template.start(request.stage)
            client = self._connect(self._stack.enter_context(local.local_cluster(spec)))
        return client, len(spec)

    def _start_jobs(self, request: ResourceRequest) -> tuple[Client, int]:
        job = self.config.job_for(request.stage)
        # A new job may wait for hours, so one with enough memory is kept.
        memory = job_memory(job, request)
        request.require_memory(memory, "a Slurm job", "raise its 'memory'")
        if self._jobs and self._spec[0] == request.stage:
            memory = max(memory, self._spec[1])
        if not (client := self._reuse_client((request.stage, memory))):
            self._jobs = self._stack.enter_context(slurm_jobs(self.config.slurm, job, request))
            client = self._connect(self._jobs.cluster)
        assert self._jobs
        self._jobs.scale_to(n_jobs := min(request.n_tasks, job.jobs or self.config.workers or 1))
        return client, n_jobs

    def _reuse_client(self, spec: object) -> Client | None:
        """Return the client if its workers were started for `spec`, and otherwise close them."""
        if not (self._client and _is_connected(self._client) and spec == self._spec):
            self._close_workers()
            self._spec = spec
        return self._client

    @cached_property
    def _initial_memory(self) -> int:
        """Return the memory that was available before any of our workers started."""
        return available_memory()

    def _security(self) -> Security | None:
        """Return the TLS settings, or None if no file is given, so that Dask's own apply."""
        config = self.config
        files = {
            "tls_ca_file": config.tls_ca,
            "tls_client_cert": config.tls_cert,
            "tls_client_key": config.tls_key,
        }
        given: dict[str, Any] = {
            name: str(expand_home(path)) for name, path in files.items() if path
        }
        return Security(require_encryption=True, **given) if given else None

    def _connect(self, target: Any, security: Security | None = None) -> Client:
        try:
            client = _open_client(target, security)
        except (OSError, ValueError, TypeError, AssertionError) as error:
            raise ClusterError(
                f"No Dask scheduler answers at {target} ({first_line(error)}); start one there, "
                "check any TLS files, or use local workers."
            ) from None
        self._client = self._stack.enter_context(_closing(client))
        return client

    def _wait_for_worker(self, client: Client) -> None:
        if client.nthreads():
            return
        place = f"the Slurm jobs {self._jobs.name}" if self._jobs else self.config.scheduler
        note(f"Waiting for a worker of {place}.")
        while not client.nthreads():
            if self._jobs:
                self._jobs.require_queued()
            with suppress(TimeoutError):
                client.wait_for_workers(1, timeout=_POLL_SECONDS)


def _open_client(target: Any, security: Security | None) -> Client:
    """Connect to a scheduler, repeating a failed handshake.

    Dask's handshake fails an assertion if a broadcast to all clients arrives with its reply.
    """
    connect = partial(
        Client, target, timeout=_CONNECT_SECONDS, security=security, set_as_default=False
    )
    for _ in range(_HANDSHAKE_ATTEMPTS - 1):
        with suppress(AssertionError):
            return connect()
    return connect()


@contextmanager
def _closing(client: Client) -> Iterator[Client]:
    """Close the client on exit. `with client` would also make it the user's default client."""
    try:
        yield client
    finally:
        client.close()

"""The one place that starts or joins a Dask cluster."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, Self
from weakref import WeakSet

from distributed import Client, Future, Security

from probestack.build import build_name
from probestack.cluster import local
from probestack.cluster.checks import Witnesses, check_memory, check_workers, checked, witnesses
from probestack.cluster.demand import ALL_CORES, WORKER_THREADS, Demand
from probestack.cluster.on_worker import release
from probestack.cluster.slurm import SlurmJobs, job_memory, slurm_jobs
from probestack.config.cluster import LOCAL, SLURM, ClusterConfig
from probestack.errors import ClusterError, first_line
from probestack.progress import note

_CONNECT_SECONDS = 15
_HANDSHAKES = 4
_SECONDS_BETWEEN_LOOKS = 5
_ROOM_TO_GROW = 64
"""Workers that a user's cluster is given tasks for, however few it has at the start."""


class Workers:
    """The workers, for the length of one stage on one store."""

    def __init__(
        self, client: Client, seen: Witnesses, capacity: int, resources: dict[str, int] | None
    ) -> None:
        self.client = client
        self.capacity = capacity
        """How many tasks are worth having on their way."""
        self._seen, self._resources = seen, resources
        self._futures: WeakSet[Future[Any]] = WeakSet()
        self._lock = threading.Lock()
        self.stopped = False

    def submit(self, task: Callable[..., Any], *arguments: Any, **options: Any) -> "Future[Any]":
        with self._lock:
            if self.stopped:
                raise CancelledError
            call = build_name(), self._seen, task, *arguments
            future = self.client.submit(
                checked, *call, resources=self._resources, pure=False, **options
            )
            self._futures.add(future)
            return future

    def stop(self) -> None:
        """Withdraw what is not done, which wakes whoever waits for it."""
        with self._lock:
            self.stopped = True
            if (open_ones := [f for f in self._futures if not f.done()]) and is_up(self.client):
                self.client.cancel(open_ones)


def is_up(client: Client) -> bool:
    return client.status == "running"


class Cluster:
    """It starts workers at the first need, and keeps them for as long as they suit the next."""

    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self._stack = ExitStack()
        self._client: Client | None = None
        self._jobs: SlurmJobs | None = None
        self._shape: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client = self._jobs = None
        self._stack.close()

    def start_early(self, demand: Demand, prepare: Callable[[], None]) -> None:
        """Local workers only: others are running already, or would hold nodes meanwhile."""
        if self.config.scheduler in (None, LOCAL):
            with self.workers(demand) as workers:
                workers.client.run(prepare, on_error="ignore")

    def end_extraction(self) -> None:
        """Free the model: Slurm's nodes with it, and the memory of workers that stay."""
        if self._jobs:
            self.close()
        elif self._client and is_up(self._client):
            self._client.run(release, on_error="ignore")

    @contextmanager
    def workers(self, demand: Demand, reading: Iterable[tuple[str, str]] = ()) -> Iterator[Workers]:
        """Once one has joined, and all that have can read these files, each (location, path)."""
        client, n_workers = self._start(demand)
        self._wait_for_one(client)
        check_workers(client, seen := witnesses(reading))
        check_memory(client, demand)
        n_threads = sum(client.nthreads().values())
        capacity = WORKER_THREADS * (n_workers or max(n_threads, _ROOM_TO_GROW))
        alone = demand.stage == "train" and self.config.address is None
        workers = Workers(client, seen, capacity, ALL_CORES if alone else None)
        try:
            with self._jobs.watching(client, workers.stop) if self._jobs else nullcontext():
                yield workers
        finally:
            workers.stop()

    def _start(self, demand: Demand) -> tuple[Client, int | None]:
        """A client, and how many workers were asked for."""
        config = self.config
        if address := config.address:
            return self._running(address) or self._connect(address, self._security()), None
        if config.scheduler == SLURM:
            return self._start_jobs(demand)
        shape = local.worker_environments(config, demand, local.visible_gpus(), self._memory)
        if not (client := self._running(shape)):
            client = self._connect(self._stack.enter_context(local.local_cluster(shape)))
        return client, len(shape)

    def _start_jobs(self, demand: Demand) -> tuple[Client, int]:
        job = self.config.job_for(demand.stage)
        # A new job may wait for hours, so one with enough memory is kept.
        memory = job_memory(job, demand)
        demand.require_room(memory, "a Slurm job", "raise its 'memory'")
        if self._jobs and self._shape[0] == demand.stage:
            memory = max(memory, self._shape[1])
        if not (client := self._running((demand.stage, memory))):
            self._jobs = self._stack.enter_context(slurm_jobs(self.config.slurm, job, demand))
            client = self._connect(self._jobs.cluster)
        assert self._jobs
        self._jobs.keep(n_jobs := min(demand.n_tasks, job.jobs or self.config.workers or 1))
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
        return local.available_memory()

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

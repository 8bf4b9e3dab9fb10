"""Define the interface to workers, and the simplest workers: the calling process itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

from probestack.cluster import gpus
from probestack.cluster.resources import WORKER_THREADS, ResourceRequest, available_memory
from probestack.cluster.worker_state import release
from probestack.config.cluster import ClusterConfig
from probestack.progress import note

Result = TypeVar("Result")
ReportProgress = Callable[[int | str], object]
"""Takes the amount of work, such as rows or probes, that was done since the last call, or a note
for the user. A note is shown once, however many tasks send it."""


class Task(ABC, Generic[Result]):
    """A piece of work for one worker. It must be small enough to be sent over a network."""

    slow_import: ClassVar[str | None] = None
    """A module that the task will import, which a worker process can load ahead of it."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def run(self, report: ReportProgress) -> Result: ...


class SharedFile(NamedTuple):
    """A file that every worker must be able to read, just as the driver reads it."""

    location: str
    path: str


class Workers(ABC):
    """The workers of one stage on one store."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """How many tasks are worth having under way at once."""
        self.on_progress: Callable[[int], object] = lambda amount: None
        """Receives the amounts of work that the tasks report."""
        self.stopped = False
        self._note_once = cache(note)

    @abstractmethod
    def run(self, task: Task[Result]) -> Result:
        """Run a task and wait for its result. Several threads may call this at once."""

    @abstractmethod
    def run_all(self, tasks: Sequence[Task[None]]) -> Iterator[Exception]:
        """Run the tasks, earlier ones first, and yield the error of each one that fails."""

    def _receive(self, reported: int | str) -> None:
        if isinstance(reported, str):
            self._note_once(reported)
        else:
            self.on_progress(reported)

    def stop(self) -> None:
        """Cancel the tasks that are not done, which wakes whoever waits for them."""
        self.stopped = True


class Cluster(ABC):
    """Starts workers when they are first needed, and keeps them while they suit the next stage."""

    def __init__(self, config: ClusterConfig) -> None:
        self.config = config

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def workers(
        self, request: ResourceRequest, shared: Iterable[SharedFile] = ()
    ) -> AbstractContextManager[Workers]:
        """Provide workers that can read the shared files, waiting until at least one is ready."""

    def prepare(self) -> None:  # noqa: B027
        """Begin in the background whatever makes workers start sooner, should they be needed."""

    def start_early(  # noqa: B027
        self, request: ResourceRequest, make_warm_up: Callable[[], Task[None]]
    ) -> None:
        """Start workers ahead of their stage if that saves time, and have each begin a warm-up.

        Nobody waits for that task or sees its errors, so the stage must not rely on it.
        """

    @abstractmethod
    def end_extraction(self) -> None:
        """Free the memory of the model, or of the helper model that ran after it."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers. The cluster starts new ones if it is used again."""


class InProcessWorkers(Workers):
    """Runs each task in the calling process, where a debugger or a profiler can follow it."""

    def run(self, task: Task[Result]) -> Result:
        self._report(0)
        return task.run(self._report)

    def run_all(self, tasks: Sequence[Task[None]]) -> Iterator[Exception]:
        for task in tasks:
            try:
                self.run(task)
            except Exception as error:
                yield error

    def _report(self, reported: int | str) -> None:
        # A thread cannot be killed, so a stopped task ends when it next reports progress.
        if self.stopped:
            raise CancelledError
        self._receive(reported)


class InProcessCluster(Cluster):
    """A cluster whose only worker is the calling process."""

    @contextmanager
    def workers(
        self, request: ResourceRequest, shared: Iterable[SharedFile] = ()
    ) -> Iterator[Workers]:
        request.require_memory(available_memory(), "this machine", "free some")
        if request.stage == "extract" and self.config.gpus_per_worker > 1:
            # This refuses too few GPUs. The model is spread over the first of the sets.
            gpus.gpu_sets(gpus.visible_gpus(), self.config.gpus_per_worker)
        # A second shard keeps the engine's batch full. Whoever asks for this process by name may
        # be debugging, and gets one task at a time on their own thread.
        overlaps = request.stage == "extract" and request.n_tasks > 1 and not self.config.scheduler
        workers = InProcessWorkers(capacity=WORKER_THREADS if overlaps else 1)
        try:
            yield workers
        finally:
            workers.stop()

    def end_extraction(self) -> None:
        release()

    def close(self) -> None:
        release()

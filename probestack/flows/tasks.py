"""Wrap closures as Prefect flows and tasks, so that Prefect has no arguments to hash or send."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar
from uuid import UUID

from probestack.cluster.workers import Workers
from probestack.errors import describe, is_transient
from probestack.flows.server import (
    has_own_server,
    prefect_server,
    require_server,
    without_telemetry,
)
from probestack.progress import NOTES, note

T = TypeVar("T")

_FIRST_DELAY_SECONDS = 2
_MAX_DELAY_SECONDS = 120
_POLL_SECONDS = 3
_STOP_POLL_SECONDS = 0.1

_uses_prefect = ContextVar("uses_prefect", default=True)


def run_flow(name: str, run_name: str, body: Callable[[], T]) -> T:
    """Run `body` as a flow on the enclosing `prefect_server`, or plainly `without_prefect`."""
    # Polars' handler restarts interrupted system calls, which would delay Ctrl-C by a whole shard.
    signal.siginterrupt(signal.SIGINT, True)
    if not _uses_prefect.get():
        return body()
    from prefect import flow, get_client
    from prefect.states import Cancelled

    cancelled: list[UUID] = []

    def run() -> T:
        with logging_notes(), _watching_for_cancellation(cancelled.append):
            return body()

    require_server()
    try:
        # The tasks retry what is transient, so the user's default for flows would only repeat bugs.
        as_flow = flow(name=name, flow_run_name=lambda: run_name, retries=0, persist_result=False)
        return as_flow(run)()
    finally:
        # Prefect has recorded the interruption as a crash, so the state is corrected here.
        for run_id in cancelled:
            get_client(sync_client=True).set_flow_run_state(run_id, Cancelled(), force=True)


@contextmanager
def without_prefect() -> Iterator[None]:
    """Make tasks plain calls, which are retried alike but need no server and are not recorded."""
    token = _uses_prefect.set(False)
    try:
        with without_telemetry():
            yield
    finally:
        _uses_prefect.reset(token)


def prefect_if_watched() -> AbstractContextManager[None]:
    """Report to the user's own server. Without one nobody could see a record, so none is kept."""
    return prefect_server() if has_own_server() else without_prefect()


def as_task(
    name: str,
    subject: str,
    body: Callable[[], T],
    retries: int,
    is_stopped: Callable[[], bool] = bool,
) -> Any:
    """Wrap `body` as a task that is retried after a transient error, with exponential backoff."""
    title, errors = f"{name} {subject}", list[Exception]()
    delays = [float(min(_MAX_DELAY_SECONDS, _FIRST_DELAY_SECONDS * 3**n)) for n in range(retries)]

    def run() -> T:
        try:
            return body()
        except Exception as error:
            errors.append(error)
            raise

    def should_retry(*_: object, **__: object) -> bool:
        if is_stopped() or not errors or not is_transient(errors[-1]) or len(errors) > retries:
            return False
        note(f"Trying to {title} again in {delays[len(errors) - 1]:g} s: {describe(errors[-1])}.")
        return True

    def run_until_done() -> T:
        while True:
            try:
                return run()
            except Exception:
                if not should_retry():
                    raise
            _sleep(delays[len(errors) - 1], is_stopped)

    if not _uses_prefect.get():
        return run_until_done
    from prefect import task
    from prefect.cache_policies import NO_CACHE

    return task(
        name=name,
        task_run_name=lambda: title,
        retries=retries,
        retry_delay_seconds=delays or None,
        retry_condition_fn=should_retry,
        cache_policy=NO_CACHE,
        persist_result=False,
    )(run)


def _sleep(seconds: float, is_stopped: Callable[[], bool]) -> None:
    """Sleep, but not past a stop. Ctrl-C interrupts only the main thread."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        if is_stopped():
            raise CancelledError
        time.sleep(_STOP_POLL_SECONDS)


def run_tasks(
    tasks: Iterable[Any], workers: Workers
) -> Generator[tuple[int, Exception | None], None, None]:
    """Run tasks that wait for the workers, and yield each one's index and any error.

    Tasks that must take turns run on the calling thread, where Ctrl-C interrupts them at once.
    Closing the generator early cancels the tasks that are not done.
    """
    if workers.capacity == 1:
        yield from enumerate(map(_error_of, tasks))
        return
    threads = ThreadPoolExecutor(workers.capacity)
    try:
        # The context tells Prefect which flow run a task belongs to.
        futures = [threads.submit(copy_context().run, _error_of, task) for task in tasks]
        indices = {future: index for index, future in enumerate(futures)}
        for future in as_completed(futures):
            yield indices[future], future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        # The tasks that have begun may still be waiting for the workers.
        workers.stop()
        threads.shutdown()


def _error_of(call: Callable[[], object]) -> Exception | None:
    try:
        call()
    except Exception as error:
        return error
    return None


@contextmanager
def logging_notes() -> Iterator[None]:
    """Copy every note, from any thread, to the log of the current flow run."""
    from prefect.logging.handlers import APILogHandler
    from prefect.runtime import flow_run
    from prefect.settings import get_current_settings

    handler, run_id = APILogHandler(), flow_run.id
    handler.addFilter(lambda record: vars(record).setdefault("flow_run_id", run_id))
    if get_current_settings().logging.to_api.enabled:
        NOTES.addHandler(handler)
    NOTES.setLevel(logging.INFO)
    try:
        yield
    finally:
        NOTES.removeHandler(handler)


@contextmanager
def _watching_for_cancellation(on_cancelled: Callable[[UUID], None]) -> Iterator[None]:
    """Interrupt the run, as Ctrl-C would, when it is cancelled on the server.

    Prefect itself stops only the runs that it started, and not those that were started by hand.
    """
    from prefect import get_client
    from prefect.runtime import flow_run

    run_id, client = UUID(flow_run.id), get_client(sync_client=True)
    ended, main_thread = threading.Event(), threading.get_ident()

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            # A server that is away for a while must not end the work.
            with suppress(Exception):
                state = client.read_flow_run(run_id).state
                if state and (state.is_cancelling() or state.is_cancelled()) and not ended.is_set():
                    on_cancelled(run_id)
                    signal.pthread_kill(main_thread, signal.SIGINT)
                    return

    if threading.current_thread() is threading.main_thread():
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()

"""What a worker keeps between tasks, where it computes, and how it reports."""

import gc
import sys
import threading
import traceback
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import cache, partial
from importlib import import_module
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_held: dict[Hashable, Any] = {}
_computing = threading.Lock()


def hold(key: Hashable, load: Callable[[], T]) -> T:
    """A worker holds one model at a time. The last is freed before the next is loaded."""
    if (found := _held.get(key)) is None:
        release()
        found = _held[key] = load()
    return found


def release() -> None:
    if _held:
        _held.clear()
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def import_without_gc(module: str) -> None:
    """The collector would add half to the time that importing torch and transformers takes."""
    if module not in sys.modules:
        gc.disable()
        try:
            import_module(module)
            gc.freeze()
        finally:
            gc.enable()


def compute(work: Callable[..., T], *arguments: Any) -> T:
    """One piece of work at a time, and always on the same thread.

    OpenMP keeps a team for each thread that calls it. With two teams it finds the cores
    oversubscribed, and sleeps between operations, which slows small ones by a fifth.
    """
    if threading.current_thread() is threading.main_thread():
        return work(*arguments)
    try:
        with _computing:
            _work_queue().put((result := Future[T](), partial(work, *arguments)))
            return result.result()
    except Exception as error:
        _forget_locals(error)
        raise


def _forget_locals(error: BaseException | None) -> None:
    """Dask keeps a task's error, whose frames would keep the model and its cache in memory."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


@cache
def _work_queue() -> SimpleQueue[tuple[Future[Any], Callable[[], Any]]]:
    """Start the computing thread, and return the queue that it takes its work from."""
    queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()

    def run_next(result: Future[Any], work: Callable[[], Any]) -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    def serve() -> None:
        while True:
            run_next(*queue.get())

    # A daemon, unlike an executor's thread, so that a worker can end in the middle of a shard.
    threading.Thread(target=serve, daemon=True).start()
    return queue

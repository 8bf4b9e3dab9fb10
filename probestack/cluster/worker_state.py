"""Keep a worker's model between tasks, and run its computations on a single thread."""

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

from probestack.errors import is_bug
from probestack.garbage_collection import frozen_imports

T = TypeVar("T")

_cached: dict[Hashable, Any] = {}
_queue_lock = threading.Lock()
_COMPUTE_THREAD = "probestack-compute"


def cached_model(key: Hashable, load: Callable[[], T]) -> T:
    """Return the model cached under `key`, loading it if needed.

    A worker holds one model at a time, so the previous one is freed before the next is loaded.
    """
    if (model := _cached.get(key)) is None:
        release()
        model = _cached[key] = load()
    return model


def release() -> None:
    """Free the cached model, and return its GPU memory to the device."""
    if _cached:
        _cached.clear()
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def import_without_gc(module: str) -> None:
    """Import a module without the garbage collector, which would slow torch's import by half."""
    if module not in sys.modules:
        with frozen_imports():
            import_module(module)


def compute(work: Callable[..., T], *arguments: Any) -> T:
    """Call `work`, one call at a time, in the order of arrival and always on the same thread.

    OpenMP keeps a thread pool for each thread that calls it. With two pools it finds the cores
    oversubscribed, and sleeps between operations, which slows small ones by a fifth.
    """
    thread = threading.current_thread()
    if thread is threading.main_thread() or thread.name == _COMPUTE_THREAD:
        return call_releasing_locals(work, *arguments)
    with _queue_lock:
        _work_queue().put((result := Future[T](), partial(work, *arguments)))
    return call_releasing_locals(result.result)


def call_releasing_locals(work: Callable[..., T], *arguments: Any) -> T:
    """Call `work`, and keep any error from pinning the model through its frames."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    try:
        return work(*arguments)
    except KeyboardInterrupt as interrupt:
        # A notebook keeps the last traceback, whose frames would pin the model.
        raise interrupt.with_traceback(None) from None
    except Exception as error:
        # The locals of a bug in the calling process are kept for a debugger.
        if not (on_main_thread and is_bug(error)):
            clear_locals(error)
        raise


def clear_locals(error: BaseException | None) -> None:
    """Clear the locals of a traceback, since they pin the model while the error is kept."""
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

    # Unlike an executor's thread, a daemon lets a worker exit in the middle of a shard.
    threading.Thread(target=serve, name=_COMPUTE_THREAD, daemon=True).start()
    return queue

"""What a worker keeps between tasks, and how it reports."""

import gc
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_held: dict[Hashable, Any] = {}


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


def report_event(topic: str, value: int) -> None:
    """From inside a task, to the clients that subscribe to `topic`."""
    from distributed import get_worker

    get_worker().log_event(topic, value)

"""Keep the garbage collector away from work that makes many lasting objects.

Importing torch, transformers and Prefect makes millions of objects that live for ever. The
collector would visit each of them many times, which takes nearly as long as the imports do. Imports
are frozen only in the processes that probestack owns.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def collection_paused() -> Iterator[None]:
    """Pause the collector, which would go through all objects many times while a list grows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def freeze_imports() -> None:
    """From now on, freeze all objects whenever a collection falls within an import.

    At any other time the collector works as usual.
    """
    if _freeze_if_importing not in gc.callbacks:
        gc.callbacks.append(_freeze_if_importing)


def stop_freezing_imports() -> None:
    """Call this before loading weights, since a frozen object in a cycle is never freed."""
    if _freeze_if_importing in gc.callbacks:
        gc.callbacks.remove(_freeze_if_importing)


@contextmanager
def frozen_imports() -> Iterator[None]:
    was_freezing = _freeze_if_importing in gc.callbacks
    freeze_imports()
    try:
        yield
    finally:
        if not was_freezing:
            stop_freezing_imports()


def _freeze_if_importing(phase: str, _: object) -> None:
    frame: FrameType | None = sys._getframe() if phase == "start" else None
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    if frame:
        gc.freeze()

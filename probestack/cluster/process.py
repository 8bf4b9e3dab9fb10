"""Set up a process that probestack owns, a command's or a worker's, for computing."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from probestack.cluster.resources import MALLOC_SETTINGS
from probestack.garbage_collection import frozen_imports

SPIN_SETTINGS = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "1"}
"""How long a waiting thread spins before it sleeps: in turns for GNU's OpenMP, and in milliseconds
for Intel's and LLVM's. Their defaults are 300,000 and 200. Where another process shares the cores,
a thread then spins through its whole time slice, waiting for one that has no core."""

_WAIT_VARIABLES = *SPIN_SETTINGS, "OMP_WAIT_POLICY", "KMP_LIBRARY"
_MALLOPT_PARAMETERS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}

_is_command = ContextVar("is_command", default=False)


def limit_spinning() -> None:
    """Make OpenMP's threads soon give up their cores, unless the user has said how they wait.

    This must come before torch is imported.
    """
    if not any(name in os.environ for name in _WAIT_VARIABLES):
        os.environ.update(SPIN_SETTINGS)


@contextmanager
def as_command() -> Iterator[None]:
    """Make a command's process compute like a worker's. The Python interface never does this."""
    before, token = set(os.environ), _is_command.set(True)
    _tune_malloc()
    limit_spinning()
    added = set(os.environ) - before
    try:
        with frozen_imports():
            yield
    finally:
        _is_command.reset(token)
        for name in added:
            os.environ.pop(name, None)


def is_command() -> bool:
    return _is_command.get()


def _tune_malloc() -> None:
    """Apply those `MALLOC_SETTINGS` that the user has not set."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    for name in MALLOC_SETTINGS.keys() - os.environ.keys():
        os.environ[name] = MALLOC_SETTINGS[name]
        # glibc reads its own variables only as a process starts.
        if mallopt and name in _MALLOPT_PARAMETERS:
            mallopt(_MALLOPT_PARAMETERS[name], int(MALLOC_SETTINGS[name]))

"""Give a benchmark, and so the peers in it too, the allocator settings of a worker."""

import os
import sys

from probestack.cluster.resources import MALLOC_SETTINGS


def restart_like_a_worker() -> None:
    """Restart this process, because malloc reads its settings only when a process starts."""
    if not MALLOC_SETTINGS.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | MALLOC_SETTINGS)

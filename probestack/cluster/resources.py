"""Describe what a stage needs from its workers. Planning uses this, so it does not import Dask."""

from dataclasses import dataclass

import psutil

from probestack.config.cluster import Stage
from probestack.errors import ClusterError
from probestack.progress import size_text

RUNTIME_BYTES = 2**30
"""The memory that a worker takes before it holds any data: Python, torch and their buffers."""

WORKER_THREADS = 2
"""The number of tasks that a worker runs at once. It writes one shard while it decodes the next."""

ALL_CORES = {"cores": 1}
"""A Dask resource that each of our workers has one unit of, for tasks that fill its cores."""

_THREAD_POOLS = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"

MALLOC_SETTINGS = {"MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
"""Without these, malloc returns each freed tensor to the kernel, and faults the next one in."""

DASK_SETTINGS = {
    # Each time that Dask wakes to monitor itself, it stalls the OpenMP threads that fill the cores.
    "distributed.worker.profile.enabled": False,
    "distributed.worker.memory.monitor-interval": "2s",
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


@dataclass(frozen=True)
class ResourceRequest:
    """Says how many tasks a stage has, and how much memory each of its workers needs."""

    stage: Stage
    n_tasks: int
    worker_bytes: int

    def require_memory(self, n_bytes: int, owner: str, remedy: str) -> None:
        """Refuse a training stage that needs more than `n_bytes` of memory for each worker.

        Extraction is never refused, since it can shrink its batches. A layer cannot be divided.
        """
        if self.stage == "train" and self.worker_bytes > n_bytes:
            raise ClusterError(
                f"Training on this many rows takes about {size_text(self.worker_bytes)} of memory "
                f"a worker, and {owner} has {size_text(n_bytes)}; {remedy}, or train on fewer rows "
                "with --where."
            )


def thread_settings(n_cores: int) -> dict[str, str]:
    """Return the environment variables that limit each numerical library to `n_cores` threads."""
    return dict.fromkeys(_THREAD_POOLS, str(n_cores))


def available_memory() -> int:
    """Return the bytes that are free on this machine, within the limits of its container or job."""
    from distributed.system import MEMORY_LIMIT

    return min(psutil.virtual_memory().available, MEMORY_LIMIT)

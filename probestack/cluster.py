"""The one place that starts or joins a Dask cluster."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from multiprocessing import resource_tracker
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import dask
import psutil
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, Nanny, Scheduler, SpecCluster, get_worker
from distributed.system import MEMORY_LIMIT

from probestack.config.cluster import ClusterConfig
from probestack.errors import ClusterError

RUNTIME_BYTES = 2**30
"""What a worker takes before it holds any data: Python, torch and their buffers."""

MALLOC_SETTINGS = {"MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
"""Otherwise malloc returns each freed tensor to the kernel, and faults the next one in."""

_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 15


def available_memory() -> int:
    return min(psutil.virtual_memory().available, MEMORY_LIMIT)


def visible_gpus() -> list[str]:
    """Each GPU as CUDA_VISIBLE_DEVICES would name it."""
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        [name.strip() for name in named.split(",")][:count] if named else [*map(str, range(count))]
    )


def worker_environments(
    config: ClusterConfig, n_tasks: int, bytes_per_worker: int, gpus: list[str]
) -> list[dict[str, str]]:
    """One entry a local worker. The cores are shared out among them, never oversubscribed."""
    affordable = max(1, available_memory() // bytes_per_worker)
    count = min(n_tasks, config.workers or len(gpus) or min(CPU_COUNT, affordable))
    threads = str(max(1, CPU_COUNT // count))
    pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS")
    return [
        dict.fromkeys(pools, threads)
        | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {})
        for index in range(count)
    ]


def report_event(topic: str, value: int) -> None:
    """From inside a task, to the clients that subscribe to `topic`."""
    get_worker().log_event(topic, value)


@contextmanager
def open_cluster(
    config: ClusterConfig, n_tasks: int, bytes_per_worker: int, tasks_per_worker: int = 1
) -> Iterator[Client]:
    """A client of the user's scheduler, or of local workers that end with this block."""
    with ExitStack() as stack:
        if config.scheduler is None:
            environments = worker_environments(config, n_tasks, bytes_per_worker, visible_gpus())
            address = stack.enter_context(_local_cluster(environments, tasks_per_worker))
        else:
            address = config.scheduler
        try:
            client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError):
            raise ClusterError(
                f"No Dask scheduler answers at {address}; start one there, or use local workers."
            ) from None
        stack.callback(client.close)
        try:
            yield client
        except KilledWorker as error:
            raise ClusterError(
                f"Workers died again and again on {error.task}, most likely for lack of memory; "
                "use fewer workers or a smaller batch, and run the same command again."
            ) from None


@contextmanager
def _local_cluster(environments: list[dict[str, str]], tasks_per_worker: int) -> Iterator[str]:
    settings = {
        "distributed.nanny.pre-spawn-environ": {
            **MALLOC_SETTINGS,
            **{name: value for name, value in environments[0].items() if "THREADS" in name},
        },
        "distributed.worker.profile.enabled": False,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
    }
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(settings))
        # Dask hands the workers their environment through ours.
        stack.enter_context(patch.dict(os.environ))
        # Workers then do not import the caller's script, so it needs no `__main__` guard.
        main = sys.modules["__main__"]
        stack.enter_context(
            patch.object(main, "__spec__", ModuleSpec("__main__", None), create=True)
        )
        local: dict[str, Any] = {"host": _LOOPBACK, "dashboard_address": f"{_LOOPBACK}:0"}
        nanny = local | {
            "nthreads": tasks_per_worker,
            # Tasks return next to nothing, so Dask has nothing to spill: a limit could only kill.
            "memory_limit": 0,
            "local_directory": stack.enter_context(TemporaryDirectory(prefix="probestack-")),
            "silence_logs": logging.CRITICAL,
        }
        with _interrupts_held():
            cluster = SpecCluster(
                scheduler={"cls": Scheduler, "options": local | {"port": 0}},
                workers={
                    index: {"cls": Nanny, "options": nanny | {"env": environment}}
                    for index, environment in enumerate(environments)
                },
                silence_logs=logging.CRITICAL,
            )
            stack.callback(cluster.close)
        yield cluster.scheduler_address


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Processes started meanwhile never see Ctrl-C: the driver alone does, and closes them."""
    # Started later, multiprocessing's helper process would lift the block.
    resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

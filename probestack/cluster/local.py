"""Start worker processes on this machine. They listen on loopback only."""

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
from dask.system import CPU_COUNT
from distributed import Nanny, Scheduler, SpecCluster

from probestack.cluster.gpus import gpu_sets, gpu_settings
from probestack.cluster.resources import (
    ALL_CORES,
    DASK_SETTINGS,
    MALLOC_SETTINGS,
    WORKER_THREADS,
    ResourceRequest,
    thread_settings,
)
from probestack.config.cluster import WorkerConfig

LOOPBACK = "127.0.0.1"


def worker_environments(
    config: WorkerConfig, request: ResourceRequest, gpus: list[str], memory: int
) -> list[dict[str, str]]:
    """Return each worker's environment variables, which divide the cores and GPUs among them."""
    devices = gpu_sets(gpus, config.gpus_per_worker if request.stage == "extract" else 1)
    n_in_memory = max(1, memory // request.worker_bytes)
    # A model on a GPU leaves host memory free, but training reads each layer through it.
    n_on_gpus = len(devices) if request.stage == "extract" else min(len(devices), n_in_memory)
    count = min(request.n_tasks, config.workers or n_on_gpus or min(CPU_COUNT, n_in_memory))
    request.require_memory(memory, "this machine", "free some")
    request.require_memory(memory // count, f"each of {count}", f"lower --workers to {n_in_memory}")
    return [
        thread_settings(max(1, CPU_COUNT // count))
        | (gpu_settings(devices[index % len(devices)]) if devices else {})
        for index in range(count)
    ]


@contextmanager
def local_cluster(environments: list[dict[str, str]]) -> Iterator[str]:
    """Start a scheduler and a worker for each environment, and yield the scheduler's address."""
    settings = {
        "distributed.nanny.pre-spawn-environ": {
            **MALLOC_SETTINGS,
            **{name: value for name, value in environments[0].items() if "THREADS" in name},
        },
        **DASK_SETTINGS,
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
        local: dict[str, Any] = {"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0"}
        nanny = local | {
            "nthreads": WORKER_THREADS,
            "resources": ALL_CORES,
            # Tasks return next to nothing, so Dask has nothing to spill: a limit could only kill.
            "memory_limit": 0,
            "local_directory": stack.enter_context(TemporaryDirectory(prefix="probestack-")),
            "silence_logs": logging.CRITICAL,
        }
        with sigint_blocked():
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
def sigint_blocked() -> Iterator[None]:
    """Block Ctrl-C for good in the processes started here. The driver receives it and ends them."""
    # If multiprocessing started its resource tracker later, that would lift the block.
    resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

"""Make the cluster that the settings ask for. Every stage gets its workers from here."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from probestack.cluster import gpus
from probestack.cluster.process import is_command
from probestack.cluster.resources import ResourceRequest, available_memory
from probestack.cluster.workers import Cluster, InProcessCluster, SharedFile, Task, Workers
from probestack.config.cluster import ClusterConfig

# A task that could exhaust the memory gets a process of its own, whose death is reported.
_MEMORY_MARGIN = 2


def open_cluster(config: ClusterConfig) -> Cluster:
    """Make the cluster that the settings describe. No worker starts until one is needed."""
    if config.runs_in_process:
        return InProcessCluster(config)
    if is_command() and not (config.scheduler or config.workers or gpus.may_have_gpus()):
        return _WorkersIfNeeded(config)
    return _dask_cluster(config)


def _dask_cluster(config: ClusterConfig) -> Cluster:
    from probestack.cluster.dask import DaskCluster

    return DaskCluster(config)


class _WorkersIfNeeded(Cluster):
    """Runs a stage of one small task in the command's process, and any other on local workers.

    A worker would take longer to start than most such tasks take to run.
    """

    def __init__(self, config: ClusterConfig) -> None:
        super().__init__(config)
        self._here = InProcessCluster(config)
        self._dask: Cluster | None = None
        self._last_used: Cluster = self._here

    def workers(
        self, request: ResourceRequest, shared: Iterable[SharedFile] = ()
    ) -> AbstractContextManager[Workers]:
        return self._cluster_for(request).workers(request, shared)

    def start_early(self, request: ResourceRequest, make_warm_up: Callable[[], Task[None]]) -> None:
        self._cluster_for(request).start_early(request, make_warm_up)

    def _cluster_for(self, request: ResourceRequest) -> Cluster:
        is_small = _MEMORY_MARGIN * request.worker_bytes <= available_memory()
        # Workers that have started are kept busy, since they may hold the model already.
        if self._last_used is self._here and request.n_tasks == 1 and is_small:
            _keep_to_cpu_quota()
        else:
            self._here.close()
            self._last_used = self._local_workers()
        return self._last_used

    def _local_workers(self) -> Cluster:
        self._dask = self._dask or _dask_cluster(self.config)
        return self._dask

    def prepare(self) -> None:
        self._local_workers().prepare()

    def end_extraction(self) -> None:
        self._last_used.end_extraction()

    def close(self) -> None:
        self._last_used = self._here
        if self._dask:
            self._dask.close()
        self._here.close()


def _keep_to_cpu_quota() -> None:
    """Use no more threads than a worker would. Torch counts cores that a container may not use."""
    import torch

    if (n_threads := torch.get_num_threads()) > 1:
        from dask.system import CPU_COUNT

        if n_threads > CPU_COUNT:
            torch.set_num_threads(CPU_COUNT)

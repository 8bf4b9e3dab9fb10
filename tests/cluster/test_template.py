"""Local workers that are forked from a template process."""

import os
import signal
import sys
import threading
import weakref
from multiprocessing import forkserver

import psutil
import pytest

from probestack.cluster import gpus, local
from probestack.cluster.factory import open_cluster
from probestack.cluster.process import SPIN_SETTINGS, as_command
from probestack.cluster.resources import ResourceRequest
from probestack.cluster.worker_state import cached_model, compute
from probestack.config.cluster import ClusterConfig
from tests.support.processes import is_alive, wait_until
from tests.support.tasks import call

LOCAL = ClusterConfig(scheduler="local")

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or gpus.may_have_gpus(), reason="workers start afresh here"
)


@pytest.mark.servers
def test_forked_workers_have_their_own_threads_and_are_replaced_when_they_die(monkeypatch):
    def thread_counts():
        import polars
        import threadpoolctl
        import torch

        counts = {torch.get_num_threads(), polars.thread_pool_size()}
        return counts | {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    monkeypatch.setattr(local, "CPU_COUNT", 2)
    for name in *SPIN_SETTINGS, "OMP_WAIT_POLICY":
        monkeypatch.delenv(name, raising=False)
    connect = forkserver.connect_to_new_process
    with as_command(), open_cluster(LOCAL) as cluster:
        with cluster.workers(ResourceRequest("train", 1, 1)) as workers:
            parent = psutil.Process(workers.run(call(os.getppid)))
            assert workers.run(call(compute, thread_counts)) == {2}
            assert workers.run(call(os.getenv, "GOMP_SPINCOUNT")) == SPIN_SETTINGS["GOMP_SPINCOUNT"]
            os.kill(workers.run(call(os.getpid)), signal.SIGKILL)
            assert workers.run(call(os.getppid)) == parent.pid != os.getpid()
        with cluster.workers(ResourceRequest("train", 2, 1)) as workers:
            assert workers.run(call(compute, thread_counts)) == {1}
            assert workers.run(call(os.getppid)) == parent.pid
    wait_until(lambda: not is_alive(parent), seconds=30)
    assert forkserver.connect_to_new_process == connect


@pytest.mark.servers
def test_workers_that_start_early_warm_up_and_outlive_its_errors(tmp_path):
    def touch_and_fail():
        (tmp_path / str(os.getpid())).touch()
        raise RuntimeError

    request = ResourceRequest("extract", 2, 1)
    with as_command(), open_cluster(ClusterConfig(workers=2)) as cluster:
        cluster.start_early(request, lambda: call(touch_and_fail))
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2, seconds=60)
        with cluster.workers(request) as workers:
            assert (tmp_path / str(workers.run(call(os.getpid)))).exists()
            parent = psutil.Process(workers.run(call(os.getppid)))
        # A fork copies no threads, and polars would wait for its own for ever.
        assert not any("polars" in region.path for region in parent.memory_maps())


def test_a_template_that_was_never_used_ends_with_its_cluster():
    before = set(psutil.Process().children())
    with as_command(), open_cluster(LOCAL) as cluster:
        cluster.prepare()
        started = set(psutil.Process().children()) - before
    # Multiprocessing's resource tracker stays for as long as this process does.
    assert started - set(psutil.Process().children())


def test_no_worker_is_forked_on_a_machine_with_gpus(monkeypatch):
    monkeypatch.setattr(gpus, "_GPU_DEVICES", ["/dev/null"])
    connect = forkserver.connect_to_new_process
    with as_command(), open_cluster(LOCAL) as cluster:
        cluster.prepare()
        assert forkserver.connect_to_new_process == connect


def test_a_call_from_python_leaves_the_callers_fork_server_alone():
    connect = forkserver.connect_to_new_process
    with open_cluster(LOCAL) as cluster:
        cluster.prepare()
        assert forkserver.connect_to_new_process == connect


@pytest.mark.servers
def test_a_model_that_loads_after_extraction_has_ended_is_freed(tmp_path):
    def load_late():
        wait_until((tmp_path / "ended").exists, seconds=60)
        model = cached_model("late", threading.Event)
        weakref.finalize(model, (tmp_path / "freed").touch)

    with as_command(), open_cluster(LOCAL) as cluster:
        cluster.start_early(ResourceRequest("extract", 1, 1), lambda: call(load_late))
        cluster.end_extraction()
        (tmp_path / "ended").touch()
        wait_until((tmp_path / "freed").exists, seconds=60)

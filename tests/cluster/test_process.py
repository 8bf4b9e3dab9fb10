"""What a command does to its own process, and what it leaves to workers."""

import gc
import os
import resource
import subprocess
import sys
import weakref
from functools import partial
from importlib import import_module

import pytest
from distributed.system import MEMORY_LIMIT

from probestack.cluster import factory, gpus
from probestack.cluster.process import SPIN_SETTINGS, as_command
from probestack.cluster.resources import ResourceRequest, available_memory
from probestack.cluster.workers import InProcessCluster
from probestack.config.cluster import ClusterConfig
from probestack.garbage_collection import frozen_imports

WAIT_VARIABLES = *SPIN_SETTINGS, "OMP_WAIT_POLICY"


@pytest.fixture
def no_wait_settings(monkeypatch):
    for name in WAIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def test_a_command_limits_spinning_and_then_restores_the_environment(no_wait_settings):
    before = dict(os.environ)
    with as_command():
        assert SPIN_SETTINGS.items() <= os.environ.items()
    assert dict(os.environ) == before


@pytest.mark.parametrize("name", WAIT_VARIABLES)
def test_the_users_own_way_of_waiting_is_kept(no_wait_settings, monkeypatch, name):
    monkeypatch.setenv(name, "7")
    with as_command():
        assert {each: os.environ[each] for each in os.environ.keys() & WAIT_VARIABLES} == {
            name: "7"
        }


def test_no_openmp_library_is_loaded_before_a_command_has_set_it_up():
    script = "import probestack.cli, threadpoolctl; print(threadpoolctl.threadpool_info())"
    assert "openmp" not in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_objects_are_frozen_during_imports_and_collected_between_them(tmp_path, monkeypatch):
    class Cycle:
        def __init__(self):
            self.itself = self

    n_lists = 50_000 + gc.get_threshold()[0]
    (tmp_path / "many_objects.py").write_text(f"lists = [[] for _ in range({n_lists})]")
    monkeypatch.syspath_prepend(tmp_path)
    n_frozen, callbacks = gc.get_freeze_count(), list(gc.callbacks)
    with frozen_imports():
        import_module("many_objects")
        cycle = weakref.ref(Cycle())
        gc.collect()
    assert gc.get_freeze_count() > n_frozen + 40_000
    assert cycle() is None
    assert gc.callbacks == callbacks


def test_the_available_memory_is_within_the_limit_that_dask_finds():
    assert 0 < available_memory() <= MEMORY_LIMIT


def test_the_available_memory_is_within_that_of_a_slurm_job():
    code = "from probestack.cluster.resources import available_memory; print(available_memory())"
    limit = partial(resource.setrlimit, resource.RLIMIT_RSS, (2**28, 2**28))
    assert int(subprocess.check_output([sys.executable, "-c", code], preexec_fn=limit)) == 2**28


@pytest.mark.parametrize(
    ("settings", "has_gpus", "stages", "n_on_workers"),
    [
        ({}, False, [(1, 1), (1, 1)], 0),
        ({}, False, [(1, 1), (2, 1), (1, 1)], 2),
        ({}, False, [(1, 2**60)], 1),
        ({}, True, [(1, 1)], 1),
        ({"scheduler": "local"}, False, [(1, 1)], 1),
        ({"workers": 2}, False, [(1, 1)], 1),
    ],
)
def test_a_command_does_one_small_task_itself(
    monkeypatch, settings, has_gpus, stages, n_on_workers
):
    on_workers = []

    class Recording(InProcessCluster):
        def workers(self, request, shared=()):
            on_workers.append(request)

    monkeypatch.setattr(factory, "_dask_cluster", Recording)
    monkeypatch.setattr(gpus, "may_have_gpus", lambda: has_gpus)
    with as_command(), factory.open_cluster(ClusterConfig(**settings)) as cluster:
        for n_tasks, worker_bytes in stages:
            cluster.workers(ResourceRequest("extract", n_tasks, worker_bytes))
    assert len(on_workers) == n_on_workers

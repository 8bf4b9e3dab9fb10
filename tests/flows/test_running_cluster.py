"""Runs on `dask scheduler` and two of `dask worker`, over TLS, while processes are killed."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import probestack
from probestack.cluster.factory import open_cluster
from probestack.cluster.resources import ResourceRequest
from probestack.config.cluster import ClusterConfig
from probestack.config.train import TrainConfig
from probestack.errors import ClusterError
from probestack.flows import run_experiment
from probestack.store.snapshot import Snapshot
from probestack.train.sweep import train_run
from tests.support.processes import finish, fork, wait_until
from tests.support.runs import STORE, assert_as_undisturbed, wait_for_work, with_cluster
from tests.support.tasks import call


@pytest.fixture
def run(experiment_file, dask, prefect_url, tmp_path):
    path = with_cluster(experiment_file, dask.settings)
    return lambda: fork("run", path, "--out", tmp_path, PREFECT_API_URL=prefect_url)


def kill_a_worker_at(dask, process, prefix):
    """It is frozen first, so that it is known to be at such a task when it dies."""
    pids, killed = dask.client.run(os.getpid), []

    def busy():
        tasks = dask.client.processing()
        return [name for name in pids if any(key.startswith(prefix) for key in tasks.get(name, ()))]

    def kill():
        for name in busy()[:1]:
            os.kill(pids[name], signal.SIGSTOP)
            caught = name in busy()
            os.kill(pids[name], signal.SIGKILL if caught else signal.SIGCONT)
            killed.extend([name] * caught)
        return killed

    wait_until(kill, process)
    assert killed
    wait_until(lambda: killed[0] not in dask.client.nthreads(), pause=0.05)


def test_workers_killed_mid_shard_and_mid_training(run, dask, undisturbed, tmp_path):
    process = run()
    for folder, prefix in ("commits", "shard"), ("probes/*", "block"):
        wait_for_work(process, tmp_path / STORE, folder, 1)
        kill_a_worker_at(dask, process, prefix)
    finish(process)
    assert_as_undisturbed(tmp_path / STORE, undisturbed)


def test_a_driver_killed_and_started_again(run, undisturbed, tmp_path):
    for folder in "commits", "probes/*":
        process = run()
        wait_for_work(process, tmp_path / STORE, folder, 1)
        process.kill()
        finish(process, -signal.SIGKILL)
    finish(run())
    assert_as_undisturbed(tmp_path / STORE, undisturbed)
    assert not list((tmp_path / STORE).glob(".running*"))


def test_a_client_without_the_keys_is_refused(experiment, dask, monkeypatch):
    monkeypatch.setattr("probestack.cluster.dask._CONNECT_SECONDS", 0.5)
    with pytest.raises(ClusterError, match="check any TLS files"):
        run_experiment(experiment | {"cluster": {"scheduler": dask.settings["scheduler"]}})


def test_news_that_comes_with_the_schedulers_greeting_does_not_stop_a_run(dask):
    def interrupt_once(dask_scheduler):
        class Once(dict):
            def __setitem__(self, client, stream):
                super().__setitem__(client, stream)
                dask_scheduler.client_comms = dict(self)
                stream.send({"op": "cancelled-keys", "keys": [], "reason": None, "msg": None})

        dask_scheduler.client_comms = Once(dask_scheduler.client_comms)

    dask.client.run_on_scheduler(interrupt_once)
    config = ClusterConfig.parse(dask.settings)
    with (
        open_cluster(config) as cluster,
        cluster.workers(ResourceRequest("extract", 1, 1)) as workers,
    ):
        assert workers.run(call(abs, -3)) == 3


def test_a_worker_of_another_probestack_is_found_first(experiment, dask, tmp_path):
    other = shutil.copytree(Path(probestack.__file__).parent, tmp_path / "other/probestack")
    (other / "new.py").write_text("NEW = True\n")
    dask.client.wait_for_workers(2)
    with dask.worker("--no-nanny", PYTHONPATH=str(other.parent)):
        dask.client.wait_for_workers(3, timeout=120)
        with pytest.raises(
            ClusterError, match=r"The probestack of the worker tls://.* and this one"
        ):
            run_experiment(experiment | {"cluster": dask.settings})
    assert not list(tmp_path.glob("out/*/*/shards"))
    wait_until(lambda: len(dask.client.nthreads()) == 2, pause=0.05)


def test_a_worker_too_small_for_a_layer_is_found_before_training(store_copy, dask):
    config = ClusterConfig.parse(dask.settings)
    dask.client.wait_for_workers(2)
    with dask.worker("--no-nanny", "--memory-limit", "900MB"), open_cluster(config) as cluster:
        dask.client.wait_for_workers(3, timeout=120)
        with pytest.raises(ClusterError, match=r"the worker tls://\S+ has 900 MB; give it more"):
            train_run([Snapshot.open(str(store_copy))], TrainConfig(name="second"), cluster)
    assert not list(store_copy.glob("probes/second/0*"))
    wait_until(lambda: len(dask.client.nthreads()) == 2, pause=0.05)


def test_a_worker_that_cannot_see_the_store_is_found_first(dask_experiment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Like a folder on a node's own disk, this path means another place to each process.
    with pytest.raises(ClusterError, match="cannot see /proc/self/cwd/out/tiny-llama/sums"):
        run_experiment(dask_experiment | {"out": "/proc/self/cwd/out"})
    assert not list(tmp_path.glob("out/*/*/shards"))

"""The calling process as the only worker, behind the same interface as Dask's workers."""

import os
import threading
from concurrent.futures import CancelledError

import pytest
from sklearn.linear_model import LogisticRegression

from probestack import open_store
from probestack.cluster.factory import open_cluster
from probestack.cluster.resources import ResourceRequest
from probestack.cluster.workers import InProcessCluster, Task
from probestack.config.cluster import ClusterConfig
from probestack.errors import ClusterError
from probestack.train import train_probes
from tests.support.processes import wait_until
from tests.support.tasks import call

REQUEST = ResourceRequest("train", 3, 1)


@pytest.fixture(params=["in-process", "dask"])
def workers(request):
    scheduler = request.getfixturevalue("scheduler") if request.param == "dask" else "in-process"
    with (
        open_cluster(ClusterConfig(scheduler=scheduler)) as cluster,
        cluster.workers(REQUEST) as up,
    ):
        yield up


@pytest.mark.servers
def test_results_errors_and_progress_come_back_alike(workers):
    class Report(Task):
        def run(self, report):
            report(7)

    reported = []
    workers.on_progress = reported.append
    assert workers.run(call(abs, -3)) == 3
    errors = list(workers.run_all([call(int, "x"), Report(), call(int, "y")]))
    assert [type(error) for error in errors] == [ValueError, ValueError]
    wait_until(lambda: sum(reported) == 7, seconds=30)
    workers.stop()
    with pytest.raises(CancelledError):
        workers.run(call(abs, -3))


@pytest.mark.servers
def test_no_task_or_result_is_converted_in_the_thread_of_dasks_event_loop(workers):
    """On Ctrl-C, polars raises in whichever thread it is working, which would end that loop."""

    class Traced:
        def __init__(self, threads=()):
            self.threads = threads

        def __getstate__(self):
            return [*self.threads, threading.current_thread().name]

        def __setstate__(self, threads):
            self.threads = [*threads, threading.current_thread().name]

    threads = workers.run(call(lambda traced: traced, Traced())).threads
    assert set(threads[:1] + threads[-1:]) <= {threading.current_thread().name}
    assert "IO loop" not in threads


@pytest.mark.parametrize(
    ("settings", "in_process"),
    [
        ({"workers": 1}, True),
        ({"scheduler": "In-Process", "workers": 8}, True),
        ({"scheduler": "local", "workers": 1}, False),
        ({"scheduler": "slurm", "workers": 1}, False),
        ({}, False),
    ],
)
def test_one_worker_is_this_process_unless_a_scheduler_is_named(settings, in_process):
    assert isinstance(open_cluster(ClusterConfig(**settings)), InProcessCluster) == in_process


def test_a_running_task_ends_at_its_next_report_once_stopped():
    class Stopping(Task):
        def run(self, report):
            workers.stop()
            report(1)

    cluster = open_cluster(ClusterConfig(workers=1))
    with cluster.workers(REQUEST) as workers, pytest.raises(CancelledError):
        workers.run(Stopping())


def test_too_little_memory_is_refused():
    cluster = open_cluster(ClusterConfig(workers=1))
    with (
        pytest.raises(ClusterError, match="this machine has"),
        cluster.workers(ResourceRequest("train", 1, 2**60)),
    ):
        pass


def test_training_runs_in_the_callers_process(store_copy):
    processes = []

    class Watched(LogisticRegression):
        def fit(self, *arguments):
            processes.append(os.getpid())
            return super().fit(*arguments)

    name = train_probes(store_copy, probe=Watched(), components="mlp", positions="last", workers=1)
    assert processes == [os.getpid()] * 3
    assert len(open_store(store_copy).sql(f"from probes where run = '{name}'")) == 3

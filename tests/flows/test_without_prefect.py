"""Tasks of a command that has no Prefect server to report to."""

import time
from concurrent.futures import CancelledError
from contextlib import closing

import pytest

from probestack.cluster.workers import InProcessWorkers
from probestack.errors import TransientError
from probestack.flows import tasks
from probestack.flows.tasks import as_task, run_flow, run_tasks, without_prefect


def fail():
    raise TransientError("Not now.")


@pytest.mark.parametrize("capacity", [1, 2])
def test_tasks_are_retried_and_their_errors_come_back(monkeypatch, capacity):
    def succeed_at_last():
        attempts.append(1)
        return len(attempts) == 3 or fail()

    def body():
        made = [as_task("test", "it", each, 2) for each in (succeed_at_last, fail, int)]
        return dict(run_tasks(made, InProcessWorkers(capacity)))

    attempts = []
    monkeypatch.setattr(tasks, "_FIRST_DELAY_SECONDS", 0.01)
    with without_prefect():
        errors = run_flow("test", "test", body)
    assert (errors[0], type(errors[1]), errors[2]) == (None, TransientError, None)


def test_a_stop_ends_the_wait_for_a_retry(monkeypatch):
    workers = InProcessWorkers(2)
    monkeypatch.setattr(time, "sleep", lambda _: workers.stop())
    with without_prefect():
        task = as_task("test", "it", fail, 3, lambda: workers.stopped)
    with closing(run_tasks([task], workers)) as outcomes:
        assert isinstance(next(outcomes)[1], CancelledError)

"""Checks that come before any worker starts, and before anything is written."""

import errno
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from probestack.config.cluster import ClusterConfig
from probestack.config.experiment import Experiment
from probestack.errors import ModelError, StoreError
from probestack.extract.plan import ExtractionPlan
from probestack.flows import run_experiment
from probestack.flows.deployed import experiment_flow
from probestack.flows.extraction import run_extraction
from tests.support.stores import contents, questions


def as_extraction(experiment):
    run_extraction(Experiment.parse(experiment).stores()[-1], ClusterConfig(workers=1))


def as_deployment(experiment):
    experiment_flow(**experiment)


COMMANDS = pytest.mark.parametrize("run", [run_experiment, as_extraction, as_deployment])


@pytest.fixture
def two_stores(experiment, tmp_path):
    questions(20).write_csv(path := tmp_path / "sums.csv")
    return experiment | {"data": {name: {"path": str(path)} for name in ("first", "last")}}


@pytest.fixture
def wrong_endpoint():
    """A server on loopback that has no such path, and counts its requests."""

    class NotFound(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.n_requests += 1
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), NotFound) as server:
        server.url, server.n_requests = f"http://127.0.0.1:{server.server_port}/v1", 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@COMMANDS
def test_a_wrong_url_of_a_judge_shows_before_anything_is_written(
    two_stores, wrong_endpoint, tmp_path, run
):
    judge = {"labeller": "judge", "labeller_model": "m", "labeller_endpoint": wrong_endpoint.url}
    two_stores["data"]["last"] |= judge
    run_experiment(two_stores, dry_run=True)
    assert wrong_endpoint.n_requests == 0
    with pytest.raises(ModelError, match="answered 404"):
        run(two_stores)
    assert not contents(tmp_path / "out")


@COMMANDS
def test_a_file_system_without_hard_links_is_refused_before_any_work(
    two_stores, tmp_path, monkeypatch, run
):
    def link(*_):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "link", link)
    monkeypatch.setattr(ExtractionPlan, "claim", lambda _: pytest.fail("The work has begun."))
    with pytest.raises(StoreError, match="has no hard links"):
        run(two_stores)
    assert not contents(tmp_path / "out")

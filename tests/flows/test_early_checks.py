"""Checks that come before any worker starts, and before anything is written."""

import socket

import pytest

from probestack.config.cluster import ClusterConfig
from probestack.config.experiment import Experiment
from probestack.errors import ModelError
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


@COMMANDS
def test_a_wrong_url_of_a_judge_shows_before_anything_is_written(two_stores, tmp_path, run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        judge = {"labeller": "judge", "labeller_model": "m", "labeller_endpoint": url}
        two_stores["data"]["last"] |= judge
        assert run_experiment(two_stores, dry_run=True) == []
        with pytest.raises(ModelError, match="cannot be reached"):
            run(two_stores)
    assert not contents(tmp_path / "out")

import pytest

from probestack.config.experiment import Experiment
from probestack.flows import run_experiment
from tests.support.runs import EXPERIMENT, STORE
from tests.support.servers import dask_with_tls
from tests.support.stores import LABELLED, labelled_questions, write_experiment


@pytest.fixture(scope="session")
def experiment_file(tiny_model, tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("experiment"), tiny_model, EXPERIMENT)


@pytest.fixture(scope="session")
def complete(experiment_file, prefect_url, scheduler):
    """Runs that experiment to its end, on the workers that are already up."""
    cluster = {"scheduler": scheduler}
    return lambda out: run_experiment(Experiment.read(experiment_file, out=out, cluster=cluster))


@pytest.fixture(scope="session")
def undisturbed(complete, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    complete(out)
    return out / STORE


@pytest.fixture(scope="session")
def dask(tmp_path_factory):
    with dask_with_tls(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster


@pytest.fixture
def experiment(tiny_model, tmp_path, prefect_url):
    """A smaller experiment, as a dictionary, which runs in this process."""
    return {
        "out": tmp_path / "out",
        "models": [tiny_model],
        "extract": {"dtype": "float32", "shard_size": 50, "positions": "last"},
        "data": {"sums": {"path": labelled_questions(100), **LABELLED}},
        "cluster": {"scheduler": "in-process"},
    }


@pytest.fixture
def dask_experiment(experiment, scheduler):
    """The smaller experiment, on the workers that are already up."""
    return experiment | {"cluster": {"scheduler": scheduler}}

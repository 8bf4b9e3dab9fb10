"""Job scripts, and runs on the one-node Slurm that `one_node_slurm.sh` starts."""

import os
import signal
import subprocess

import pytest

from probestack.cluster.factory import open_cluster
from probestack.cluster.resources import ResourceRequest
from probestack.cluster.slurm import job_memory, job_options, jobqueue
from probestack.config.cluster import ClusterConfig
from probestack.config.experiment import Experiment
from probestack.errors import ClusterError, ConfigError
from probestack.flows import run_experiment
from tests.support.processes import finish, start, wait_until
from tests.support.runs import EXPERIMENT, STORE, assert_as_undisturbed, wait_for_work, with_cluster
from tests.support.stores import write_experiment
from tests.support.tasks import call

on_slurm = pytest.mark.skipif(
    "PROBESTACK_TEST_SLURM" not in os.environ, reason="run tests/cluster/one_node_slurm.sh"
)
SETTINGS = {
    "partition": "cpu",
    "walltime": "1-00:00:00",
    "setup": "module load cuda",
    "extract": {"partition": "gpu", "gpus": 2, "memory": "64GB", "options": ["--constraint=a100"]},
    "train": {"cores": 16},
}


def script_for(stage):
    job = ClusterConfig(slurm=SETTINGS).job_for(stage)
    options = job_options(job, job_memory(job, ResourceRequest(stage, 1, 3 * 2**30)))
    return jobqueue().SLURMJob("tls://host:1", **options).job_script()


def test_a_model_that_is_spread_asks_for_its_gpus():
    config = ClusterConfig(scheduler="slurm", gpus_per_worker=4)
    assert (config.job_for("extract").gpus, config.job_for("train").gpus) == (4, 0)


def test_each_stage_asks_for_its_own_resources():
    extract, train = (set(script_for(stage).splitlines()) for stage in ("extract", "train"))
    assert {"#SBATCH -t 1-00:00:00", "module load cuda"} <= extract & train
    asked = "-p gpu", "--gres=gpu:2", "--mem=64G", "--constraint=a100", "--cpus-per-task=4"
    assert {f"#SBATCH {option}" for option in asked} <= extract - train
    asked = "-p cpu", "--mem=6G", "--cpus-per-task=16"
    assert {"export OMP_NUM_THREADS=16", *(f"#SBATCH {option}" for option in asked)} <= train
    assert f"--lifetime {24 * 3600 - 300}s --lifetime-stagger 100s" in script_for("train")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"slurm": {"walltime": 90}}, "expected a time such as"),
        ({"slurm": {"memory": "64"}}, "slurm.memory"),
        ({"slurm": {"train": {"gpu": 1}}}, "'slurm.train.gpu' is not a known setting"),
        ({"scheduler": "tcp://host:1", "tls_ca": "ca.pem"}, "must start with tls://"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        ClusterConfig.parse(settings)


def test_a_machine_without_slurm_is_told_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    cluster = open_cluster(ClusterConfig(scheduler="Slurm"))
    with (
        pytest.raises(ClusterError, match="no sbatch here"),
        cluster.workers(ResourceRequest("train", 1, 1)),
    ):
        pass


def queue(states="pending,running,completing"):
    command = ["squeue", "--noheader", "--format=%j %C", f"--states={states}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


@pytest.fixture
def slurm(tmp_path):
    yield {"interface": "lo", "cores": 1, "memory": "2GB", "logs": str(tmp_path / "logs")}
    wait_until(lambda: not queue(), seconds=60)
    assert all(path.suffix in (".out", ".err") for path in (tmp_path / "logs").iterdir())


@pytest.fixture(scope="module")
def experiment_file(tiny_model, tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("experiment"), tiny_model, EXPERIMENT)


@on_slurm
def test_the_same_file_gives_the_same_store(experiment_file, slurm, prefect_url, tmp_path):
    path = with_cluster(experiment_file, {"workers": 2, "slurm": slurm | {"train": {"jobs": 1}}})
    run_experiment(Experiment.read(path, out=tmp_path / "local"))
    flags = "--out", tmp_path / "slurm", "--scheduler", "slurm"
    before = set(queue("all"))
    finish(start("run", path, *flags, PREFECT_API_URL=prefect_url))
    assert_as_undisturbed(tmp_path / "slurm" / STORE, tmp_path / "local" / STORE)
    stages = sorted(line.split("-")[1] for line in queue("all") if line not in before)
    assert stages == ["extract", "extract", "train"]


@on_slurm
def test_a_worker_retires_before_its_walltime_and_is_replaced(slurm):
    def job():
        import time

        time.sleep(1)
        return os.environ["SLURM_JOB_ID"]

    config = ClusterConfig(scheduler="slurm", slurm=slurm | {"walltime": "0:01:00"})
    with (
        open_cluster(config) as cluster,
        cluster.workers(ResourceRequest("train", 1, 1)) as workers,
    ):
        first = workers.run(call(job))
        wait_until(lambda: workers.run(call(job)) != first, seconds=120)
    assert not queue("timeout")


@on_slurm
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_job(experiment_file, slurm, prefect_url, tmp_path, number):
    path = with_cluster(experiment_file, {"scheduler": "slurm", "workers": 12, "slurm": slurm})
    process = start("run", path, "--out", tmp_path, PREFECT_API_URL=prefect_url)
    wait_for_work(process, tmp_path / STORE, "commits")
    assert queue("pending")
    os.killpg(process.pid, number)
    finish(process, 130)
    assert not queue("pending,running")


@on_slurm
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"partition": "absent"}, "Slurm refuses the job to train .*invalid partition"),
        (
            {"setup": "echo No such module >&2; exit 1"},
            "before their workers joined.*No such module",
        ),
    ],
)
def test_a_job_that_cannot_start_is_explained(slurm, change, message):
    config = ClusterConfig(scheduler="slurm", slurm=slurm | change)
    with (
        pytest.raises(ClusterError, match=message),
        open_cluster(config) as cluster,
        cluster.workers(ResourceRequest("train", 1, 1)),
    ):
        pass


@on_slurm
def test_a_replacement_that_cannot_start_ends_the_wait(slurm, tmp_path):
    once = f"mkdir {tmp_path}/first || exit 1"
    config = ClusterConfig(scheduler="slurm", slurm=slurm | {"setup": once})
    with (
        pytest.raises(ClusterError, match=r"before their workers joined.*File exists"),
        open_cluster(config) as cluster,
        cluster.workers(ResourceRequest("train", 1, 1)) as workers,
    ):
        workers.run(call(os._exit, 1))

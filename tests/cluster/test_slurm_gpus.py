"""The GPUs that a Slurm job requests, and the dtype that follows from them."""

import os

import pytest

from probestack.cluster.slurm_gpus import job_directives, job_gpus
from probestack.config.cluster import ClusterConfig
from probestack.errors import ConfigError
from probestack.flows import run_experiment
from tests.support.stores import questions


@pytest.fixture(autouse=True)
def no_sbatch_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SBATCH_")]:
        monkeypatch.delenv(name)


def job(gpus_per_worker=1, **slurm):
    config = {"scheduler": "slurm", "gpus_per_worker": gpus_per_worker, "slurm": slurm}
    return ClusterConfig.parse(config).job_for("extract")


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("--gres=gpu", 1),
        ("--gres gpu:2", 2),
        ("--gres=gpu:a100", 1),
        ("--gres=nvme:100,gpu:a100:2,gpu:h100:1", 3),
        ("--gres='gres/gpu:1g.10gb:2'", 2),
        ("--gres=shard:4", 1),
        ("--gpus=4", 4),
        ("--qos high --gpus a100:4", 4),
        ("-G 2", 2),
        ("-Gh100:2", 2),
        ("--exclusive --gpus-per-node=a100:1,a40:1", 2),
        (["--gpus-per-task", "3"], 3),
        ("--tres-per-task=cpu=4,gres/gpu:a100=2", 2),
        ("--tres-per-task gres/gpu:2", 2),
        (["--gpus=2", "--gpus-per-task=2"], 2),
        (["--gres=gpu:4", "--gres=gpu:2"], 2),
        (["--gres=gpu:4", "--gres=none"], 0),
        ("--gres=gpumem:20g --gres-flags=enforce-binding --mem-per-gpu=8G --gpu-bind=none", 0),
        ("--tres-per-task=cpu=4 # --gpus=2", 0),
        ("--gres=gpu:0", 0),
    ],
)
def test_gpus_in_the_options_are_counted(options, count):
    gpus = job_gpus(job(options=options))
    assert (gpus.count, gpus.default_dtype) == (count, "bfloat16" if count else "float32")


@pytest.mark.parametrize(
    ("name", "value", "count"),
    [
        ("SBATCH_GRES", "gpu:a100:2", 2),
        ("SBATCH_GRES", "none", 0),
        ("SBATCH_GPUS", "4", 4),
        ("SBATCH_GPUS_PER_NODE", "h100:8", 8),
        ("SBATCH_TRES_PER_TASK", "gres/gpu=5", 5),
    ],
)
def test_a_variable_overrides_the_job_script(monkeypatch, name, value, count):
    monkeypatch.setenv(name, value)
    assert job_gpus(job(gpus=3)).count == count


@pytest.mark.parametrize(
    ("settings", "directives"),
    [
        ({"gpus": "a100:2"}, ["--gres=gpu:a100:2"]),
        ({"gpus": "gpu:a100:2"}, ["--gres=gpu:a100:2"]),
        ({"gpus": "2"}, ["--gres=gpu:2"]),
        ({"gpus": "a100:0"}, []),
        ({"gpus": 1, "options": "--gres=nvme:9"}, ["--gres=nvme:9", "--gres=gpu:1,nvme:9"]),
        ({"gpus_per_worker": 2, "options": "--gpus-per-node=2"}, ["--gpus-per-node=2"]),
    ],
)
def test_a_job_requests_its_gpus_once(settings, directives):
    assert job_directives(job(**settings)) == directives


@pytest.mark.parametrize("gpus", [-1, 1.5, "two", "a100:", "a100:2 --exclusive", "a:1\nrm", [2]])
def test_other_gpus_are_refused(gpus):
    with pytest.raises(ConfigError, match=r"slurm\.gpus: expected a number, or a type"):
        job(gpus=gpus)


OLD = "v100 V100S v100-sxm2-32gb tesla_t4 p100 k80 rtx2080ti 1080ti titan_rtx quadro_rtx_6000 volta"
NEW = "a100 a100_80gb a40 a10 l4 l40s h100 gh200 b200 rtx3090 rtx4090 rtxa6000 rtx_6000_ada mi250"


@pytest.mark.parametrize(("names", "dtype"), [(OLD, "float16"), (NEW, "bfloat16")])
def test_gpus_without_bfloat16_get_float16(names, dtype):
    for name in names.split():
        for settings in (
            {"gpus": f"{name}:1", "partition": "v100-and-a100"},
            {"options": f"-G {name}:2"},
            {"gpus": 1, "options": f'--constraint="a100|{name}"'},
            {"gpus": 1, "partition": f"gpu-{name}"},
        ):
            assert job_gpus(job(**settings)).default_dtype == dtype, settings


def test_a_plan_takes_its_dtype_from_the_options(tiny_model, tmp_path, capsys):
    cluster = {"scheduler": "slurm", "slurm": {"options": "--gres=gpu:a100:2"}}
    data = {"sums": {"path": questions(20)}}
    experiment = {"out": tmp_path, "models": [tiny_model], "data": data, "cluster": cluster}
    run_experiment(experiment, dry_run=True)
    assert ", bfloat16" in capsys.readouterr().out

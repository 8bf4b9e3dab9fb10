import os
import subprocess
import sys

import pytest

from probestack.cluster import gpus, local
from probestack.cluster.factory import open_cluster
from probestack.cluster.resources import ResourceRequest
from probestack.config.cluster import ClusterConfig
from probestack.errors import ClusterError, ConfigError


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(local, "CPU_COUNT", 8)


@pytest.fixture
def fake_gpus(monkeypatch):
    """Sets what torch reports, and the variables that select GPUs, such as `CUDA="0,1"`."""

    def fake(count, hip=None, **variables):
        monkeypatch.setattr(gpus, "_GPU_DEVICES", ["/dev/null"])
        monkeypatch.setattr("torch.cuda.device_count", lambda: count)
        monkeypatch.setattr("torch.version.hip", hip)
        for prefix in "CUDA", "HIP", "ROCR":
            monkeypatch.delenv(f"{prefix}_VISIBLE_DEVICES", raising=False)
        for prefix, value in variables.items():
            monkeypatch.setenv(f"{prefix}_VISIBLE_DEVICES", value)

    return fake


@pytest.mark.parametrize(
    ("workers", "n_tasks", "worker_bytes", "threads"),
    [
        (None, 50, 1, [1] * 8),
        (None, 2, 1, [4, 4]),
        (None, 50, 30, [2, 2, 2]),
        (None, 50, 500, [8]),
        (4, 50, 500, [2] * 4),
    ],
)
def test_cpu_workers_share_the_cores_and_fit_in_memory(workers, n_tasks, worker_bytes, threads):
    request = ResourceRequest("extract", n_tasks, worker_bytes)
    found = local.worker_environments(ClusterConfig(workers=workers), request, [], memory=100)
    assert [int(environment["OMP_NUM_THREADS"]) for environment in found] == threads


@pytest.mark.parametrize(
    ("settings", "stage", "expected"),
    [
        ({}, "extract", ["5", "GPU-ab", "1", "0", "7"]),
        ({"workers": 2}, "extract", ["5", "GPU-ab"]),
        ({"workers": 6}, "train", ["5", "GPU-ab", "1", "0", "7", "5"]),
        ({"gpus_per_worker": 2}, "extract", ["5,GPU-ab", "1,0"]),
        ({"gpus_per_worker": 2}, "train", ["5", "GPU-ab", "1", "0", "7"]),
    ],
)
def test_the_visible_gpus_are_dealt_out(fake_gpus, settings, stage, expected):
    fake_gpus(5, CUDA="5, GPU-ab,1,0,7")
    config, request = (
        ClusterConfig(**settings),
        ResourceRequest(stage, 50, 500 if stage == "extract" else 10),
    )
    found = local.worker_environments(config, request, gpus.visible_gpus(), memory=100)
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in found] == expected


def test_training_leaves_gpus_idle_rather_than_run_out_of_host_memory():
    found = local.worker_environments(
        ClusterConfig(), ResourceRequest("train", 9, 40), [*"0123"], 100
    )
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in found] == ["0", "1"]


@pytest.mark.parametrize(
    ("workers", "worker_bytes", "message"),
    [
        (None, 500, "about 500 bytes of memory a worker, and this machine has 100 bytes"),
        (4, 40, "each of 4 has 25 bytes; lower --workers to 2, or train on fewer rows"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused(workers, worker_bytes, message):
    request = ResourceRequest("train", 9, worker_bytes)
    with pytest.raises(ClusterError, match=message):
        local.worker_environments(ClusterConfig(workers=workers), request, [], memory=100)


def test_too_few_gpus_for_one_worker():
    config = ClusterConfig(gpus_per_worker=4)
    with pytest.raises(ConfigError, match="4 GPUs, and 2 can be seen"):
        local.worker_environments(config, ResourceRequest("extract", 9, 1), ["0", "1"], memory=100)


@pytest.mark.servers
def test_real_workers_get_their_gpus_and_stay_for_the_next_stage(monkeypatch):
    monkeypatch.setattr(gpus, "visible_gpus", lambda: ["3", "6"])
    found = []
    with open_cluster(ClusterConfig()) as cluster:
        for stage in "extract", "train":
            with cluster.workers(ResourceRequest(stage, 9, 1)) as workers:
                found.append(workers.client.run(os.getenv, "CUDA_VISIBLE_DEVICES"))
    assert sorted(found[0].values()) == ["3", "6"]
    assert found[1] == found[0]


@pytest.mark.servers
def test_a_script_needs_no_main_guard_and_keeps_its_environment(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os\n"
        "from probestack.cluster.factory import open_cluster\n"
        "from probestack.cluster.resources import ResourceRequest\n"
        "from probestack.config.cluster import ClusterConfig\n"
        "before = os.environ.get('OMP_NUM_THREADS')\n"
        "request = ResourceRequest('train', 1, 1)\n"
        "with open_cluster(ClusterConfig()) as cluster, cluster.workers(request) as workers:\n"
        "    print(workers.client.submit(os.getenv, 'OMP_NUM_THREADS').result())\n"
        "print(os.environ.get('OMP_NUM_THREADS') == before)\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    threads, unchanged = result.stdout.split()
    assert (result.stderr, unchanged) == ("", "True")
    assert 1 <= int(threads) <= os.cpu_count()


@pytest.mark.parametrize(
    ("hip", "variables", "count", "expected"),
    [
        (None, {"CUDA": "MIG-a,MIG-b,MIG-c"}, 1, ["MIG-a", "MIG-b", "MIG-c"]),
        (None, {"CUDA": "MIG-a,MIG-b"}, 0, []),
        (None, {"CUDA": "2,-1,3", "HIP": "5"}, 1, ["2"]),
        ("7.0", {"HIP": "4,6"}, 2, ["4", "6"]),
        ("7.0", {"HIP": "4,6", "CUDA": "0,1,2"}, 2, ["4", "6"]),
        ("7.0", {"ROCR": "4,GPU-ab"}, 2, ["0", "1"]),
        ("7.0", {"ROCR": "4,5,6", "HIP": "2,0"}, 2, ["2", "0"]),
        # Torch counts all three here, but the runtime applies both variables.
        ("7.0", {"ROCR": "4,5,6", "CUDA": "1"}, 3, ["1"]),
    ],
)
def test_each_worker_is_pinned_on_mig_and_rocm(fake_gpus, hip, variables, count, expected):
    fake_gpus(count, hip, **variables)
    request = ResourceRequest("extract", 50, 500)
    found = local.worker_environments(ClusterConfig(), request, gpus.visible_gpus(), memory=100)
    for name in "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES":
        assert [environment[name] for environment in found if name in environment] == expected
    assert not any("ROCR_VISIBLE_DEVICES" in environment for environment in found)


@pytest.mark.parametrize("scheduler", ["local", "in-process"])
@pytest.mark.parametrize(
    ("names", "message"), [("MIG-a,MIG-b", "only 1 of these MIG"), ("0", "2 GPUs, and 1 can")]
)
def test_a_model_is_not_spread_over_gpus_that_a_process_cannot_see(
    fake_gpus, scheduler, names, message
):
    fake_gpus(1, CUDA=names)
    cluster = open_cluster(ClusterConfig(scheduler=scheduler, gpus_per_worker=2))
    with (
        pytest.raises(ConfigError, match=message),
        cluster.workers(ResourceRequest("extract", 1, 1)),
    ):
        pass

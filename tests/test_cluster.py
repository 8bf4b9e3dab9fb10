import os
import subprocess
import sys

import pytest

from probestack import cluster
from probestack.config.cluster import ClusterConfig


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(cluster, "CPU_COUNT", 8)
    monkeypatch.setattr(cluster, "available_memory", lambda: 100)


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
    found = cluster.worker_environments(ClusterConfig(workers=workers), n_tasks, worker_bytes, [])
    assert [int(environment["OMP_NUM_THREADS"]) for environment in found] == threads


def test_each_visible_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-ab,1")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    found = cluster.worker_environments(ClusterConfig(), 50, 500, cluster.visible_gpus())
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in found] == ["5", "GPU-ab", "1"]


def test_a_script_needs_no_main_guard_and_keeps_its_environment(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os\n"
        "from probestack.cluster import open_cluster\n"
        "from probestack.config.cluster import ClusterConfig\n"
        "before = os.environ.get('OMP_NUM_THREADS')\n"
        "with open_cluster(ClusterConfig(workers=1), 1, 1) as client:\n"
        "    print(client.submit(os.getenv, 'OMP_NUM_THREADS').result())\n"
        "print(os.environ.get('OMP_NUM_THREADS') == before)\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    threads, unchanged = result.stdout.split()
    assert (result.stderr, unchanged) == ("", "True")
    assert 1 <= int(threads) <= os.cpu_count()

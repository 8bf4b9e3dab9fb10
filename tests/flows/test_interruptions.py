"""Real runs that are killed, interrupted, doubled and starved of disk end as an undisturbed one.

`pytest tests/flows/test_interruptions.py --run-kills 50` is the long form.
"""

import errno
import os
import random
import signal
import subprocess
import time

import psutil
import pytest

from probestack.errors import StoreError
from probestack.store.files import LocalFiles, files_at
from probestack.store.verify import find_faults
from tests.support.processes import descendants, finish, fork, is_alive, start, wait_until
from tests.support.runs import STORE, assert_as_undisturbed, n_committed, wait_for_work
from tests.support.stores import (
    assert_same_rows,
    contents,
    extract_here,
    questions,
)


@pytest.fixture(scope="module")
def run(experiment_file, prefect_url):
    """Starts `probestack run` as a process, by default with two workers of its own."""
    return lambda out, *flags: fork(
        "run", experiment_file, "--out", out, *flags, PREFECT_API_URL=prefect_url
    )


def committed_contents(store):
    marks = [mark.parent for mark in store.rglob("committed")]
    records = {path: path.read_bytes() for path in store.glob("commits/*.json")}
    return records | {path: data for folder in marks for path, data in contents(folder).items()}


def test_sigkill_at_random_moments(run, complete, undisturbed, tmp_path, request):
    """A moment is a number of commits and then a delay, so that kills fall within the work."""
    draw, n_kills = random.Random(0), request.config.getoption("run_kills")
    stages = [("commits", n_committed(undisturbed, "commits"))]
    stages.append(("probes/*", n_committed(undisturbed, "probes/*")))
    kills, round_number = 0, 0
    while kills < n_kills:
        out = tmp_path / str(round_number := round_number + 1)
        per_stage = min(5, (n_kills - kills + 1) // 2)
        moments = [
            (f, n)
            for f, total in stages
            for n in sorted(draw.choices(range(total - 2), k=per_stage))
        ]
        kept = {}
        for folder, count in moments:
            process = run(out)
            wait_for_work(process, out / STORE, folder, count)
            time.sleep(draw.uniform(0, 0.03))
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            kills += process.returncode == -signal.SIGKILL
            assert find_faults(files_at(out / STORE)) == []
            assert kept.items() <= contents(out).items()
            kept = committed_contents(out / STORE)
        complete(out)
        assert kept.items() <= contents(out).items()
        assert_as_undisturbed(out / STORE, undisturbed)


def test_ctrl_c_then_a_killed_driver_leave_no_process_behind(
    experiment_file, complete, undisturbed, tmp_path
):
    for interrupt, status in ((os.killpg, signal.SIGINT), 130), ((os.kill, signal.SIGKILL), -9):
        # With no address, the run starts a Prefect server of its own.
        process = start("run", experiment_file, "--out", tmp_path, PREFECT_API_URL="")
        wait_for_work(process, tmp_path / STORE, "commits", 1)
        family = descendants(process)
        listening = {
            connection.laddr.ip
            for member in (psutil.Process(process.pid), *family)
            for connection in member.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        interrupt[0](process.pid, interrupt[1])
        assert listening == {"127.0.0.1"}
        _, err = finish(process, status)
        assert status != 130 or err.splitlines()[-1].startswith("Error: Interrupted")
        wait_until(lambda family=family: not any(map(is_alive, family)), seconds=30)
    complete(tmp_path)
    assert_as_undisturbed(tmp_path / STORE, undisturbed)


def test_two_runs_at_once_on_one_store(run, undisturbed, tmp_path):
    processes = [run(tmp_path, "--scheduler", "in-process") for _ in range(2)]
    tables = [finish(process)[0] for process in processes]
    assert tables[0] == tables[1]
    assert_as_undisturbed(tmp_path / STORE, undisturbed)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 8 MB."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "ballast").write_bytes(bytes(psutil.disk_usage(disk).total))


def test_a_disk_that_fills_up(run, complete, undisturbed, small_disk):
    store = small_disk / STORE
    for folder in "commits", "probes/*":
        process = run(small_disk, "--scheduler", "local", "--workers", 1)
        wait_for_work(process, store, folder, 1)
        os.killpg(process.pid, signal.SIGSTOP)
        fill(small_disk)
        os.killpg(process.pid, signal.SIGCONT)
        assert "No space left on device" in finish(process, 1)[1].splitlines()[-1]
        assert find_faults(files_at(store)) == []
        (small_disk / "ballast").unlink()
    complete(small_disk)
    assert_as_undisturbed(store, undisturbed)


def test_a_write_that_fails_at_any_point_loses_nothing(tiny_model, tmp_path, monkeypatch):
    """Each write in turn stops halfway, as on a full disk."""
    settings = {"shots": 0, "components": ["mlp"], "positions": ["last"]}
    write, written = LocalFiles.write, []

    def extract(store, room):
        def write_until_full(files, path, data):
            # An empty file needs no space.
            written.extend([path] if len(data) else [])
            full = len(data) > 0 and len(written) > room
            write(files, path, data[: len(data) // 2] if full else data)
            if full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        written.clear()
        monkeypatch.setattr(LocalFiles, "write", write_until_full)
        extract_here(tiny_model, questions(4), store, 2, **settings)

    extract(tmp_path / "whole", room=1000)
    for room in range(len(written)):
        store = tmp_path / str(room)
        with pytest.raises(StoreError, match="No space"):
            extract(store, room)
        extract(store, room=1000)
        assert find_faults(files_at(store)) == []
        assert_same_rows(store, tmp_path / "whole")

import subprocess
import sys
import time

import pytest

from probestack.store import heartbeat as heartbeat_module
from probestack.store.files import files_at
from probestack.store.heartbeat import heartbeat


def test_only_the_later_of_two_runs_finds_the_store_busy(tmp_path):
    stores = [files_at(tmp_path / name) for name in "ab"]
    with heartbeat(stores[:1]) as first, heartbeat(stores) as second:
        assert (first, second) == ([], [stores[0].location])
    assert not any(files.names("") for files in stores)


def test_the_heartbeat_of_a_killed_run_does_not_count(tmp_path):
    program = (
        "import os, sys; from probestack.store import files, heartbeat\n"
        "with heartbeat.heartbeat([files.files_at(sys.argv[1])]): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert len(list(tmp_path.iterdir())) == 1
    with heartbeat([files_at(tmp_path)]) as busy:
        assert not busy
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("age", "counts"), [(100, True), (400, False)])
def test_the_heartbeat_of_another_machine_expires(tmp_path, age, counts):
    (tmp_path / f".running-1-elsewhere-1-{int(time.time()) - age}").touch()
    with heartbeat([files_at(tmp_path)]) as busy:
        assert bool(busy) == counts


def test_a_heartbeat_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat_module, "_RENEW_SECONDS", 0.05)
    with heartbeat([files := files_at(tmp_path)]):
        (first,) = files.names("")
        while first in files.names(""):
            time.sleep(0.05)
        assert files.names("")[0] > first

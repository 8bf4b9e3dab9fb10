"""A command's work and status do not depend on whether its output can be written."""

import errno
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from probestack.cli import main, pipeline
from probestack.store.files import files_at
from probestack.store.verify import find_faults
from tests.support.processes import COMMAND

SAVED = Path(__file__).parents[1] / "release_1/saved"


@pytest.fixture
def damaged(tmp_path):
    store = shutil.copytree(SAVED / "greedy", tmp_path / "store")
    next(store.glob("shards/*/samples.parquet")).unlink()
    return str(store)


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def full_disk():
    return os.open("/dev/full", os.O_WRONLY)


def status_with(monkeypatch, name, descriptor, arguments, buffering=1):
    """Run a command whose standard stream `name` writes to `descriptor`."""
    with os.fdopen(descriptor, "w", buffering) as stream, monkeypatch.context() as patch:
        patch.setattr(sys, name, stream)
        try:
            main(arguments)
        except SystemExit as ended:
            return ended.code
    return 0


@pytest.mark.parametrize("buffering", [1, io.DEFAULT_BUFFER_SIZE])
def test_a_failure_is_reported_although_the_pipe_closed(monkeypatch, capsys, damaged, buffering):
    assert status_with(monkeypatch, "stdout", closed_pipe(), ["verify", damaged], buffering) == 1
    assert "damaged" in capsys.readouterr().err


@pytest.mark.parametrize(("output", "status"), [(closed_pipe, 0), (full_disk, 1)])
def test_the_work_is_finished_although_the_output_is_lost(
    monkeypatch, capsys, damaged, output, status
):
    assert status_with(monkeypatch, "stdout", output(), ["verify", damaged, "--repair"]) == status
    assert find_faults(files_at(damaged)) == []
    assert (os.strerror(errno.ENOSPC) in capsys.readouterr().err) == bool(status)


@pytest.mark.parametrize("output", [closed_pipe, full_disk])
def test_notes_that_cannot_be_written_change_nothing(monkeypatch, capsys, output):
    questions = ["questions", str(SAVED / "questions.jsonl"), "--limit", "3"]
    assert status_with(monkeypatch, "stderr", output(), questions) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3
    assert status_with(monkeypatch, "stderr", output(), ["info", "nowhere"]) == 1


def test_any_other_broken_pipe_is_a_failure(monkeypatch, capsys):
    def lose_connection(*_):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr(pipeline, "_read", lose_connection)
    with pytest.raises(SystemExit) as ended:
        main(["run", "experiment.toml"])
    assert (ended.value.code, "Broken pipe" in capsys.readouterr().err) == (1, True)


@pytest.mark.parametrize(
    ("line", "status"), [("--version >&- <&-", 0), ("run missing.toml 2>&-", 1)]
)
def test_a_stream_may_be_closed_from_the_start(line, status):
    result = subprocess.run(["bash", "-c", f'"$@" {line}', "-", *COMMAND], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (status, b"", b"")

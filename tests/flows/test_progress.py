"""Notes and progress bars on a stderr that has gone."""

import io
import os
import sys
from contextlib import suppress

import pytest

from probestack.progress import note, progress_bar


def work():
    note("Starting.")
    with progress_bar("Working", 2, "rows") as advance:
        advance(1)
    return "done"


@pytest.mark.parametrize("missing", [True, False])
def test_a_closed_stderr_drops_the_notes(capsys, monkeypatch, missing):
    (closed := io.StringIO()).close()
    monkeypatch.setattr(sys, "stderr", None if missing else closed)
    assert work() == "done"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("connect", [os.pipe, os.openpty])
def test_a_reader_that_leaves_midway_does_not_end_the_work(monkeypatch, connect):
    reader, writer = connect()
    with os.fdopen(writer, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with progress_bar("Working", 2, "rows"):
            os.close(reader)
        assert work() == "done"
        # Python does this at exit, and a failure would change the exit status.
        stream.flush()


def test_a_log_on_a_full_disk_does_not_end_the_work(monkeypatch):
    stream = os.fdopen(os.open("/dev/full", os.O_WRONLY), "w")
    monkeypatch.setattr(sys, "stderr", stream)
    assert work() == "done"
    with suppress(OSError):
        stream.close()

"""Running the real command as a process."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from tests.support.forking import Forked

COMMAND = [sys.executable, "-m", "probestack"]


def start(*arguments, **environment):
    """Start the command in a process group of its own, as a shell would."""
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def fork(*arguments, **environment):
    """Do as `start` does, seconds sooner. This is for where a new interpreter is not the point."""
    return Forked("probestack", *arguments, **environment)


def finish(process, status=0):
    out, err = process.communicate(timeout=600)
    assert process.returncode == status, f"{process.returncode}: {err}"
    assert "Traceback" not in err, err
    return out, err


def wait_until(condition, process=None, seconds=300, pause=0.005):
    """Wait until the condition holds, or the process ends."""
    deadline = time.monotonic() + seconds
    while not condition() and (process is None or process.poll() is None):
        assert time.monotonic() < deadline
        time.sleep(pause)


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

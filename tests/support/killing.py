"""Run a command in this process, and have the system kill the process part of the way through."""

import os
import signal
import sys
import threading

_CHANGES = {"os.link", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}


def run_command(arguments, folder, prefect_url, n_changes, kill_at, delay):
    """Count the changes to files in `folder`, and die `delay` seconds after number `kill_at`."""
    from prefect.settings import temporary_settings

    from probestack.cli import main

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def count(event, details):
        writes = event in _CHANGES or (event == "open" and details[2] & os.O_WRONLY)
        if writes and str(details[0]).startswith(str(folder)):
            n_changes.value += 1
            if n_changes.value == kill_at:
                threading.Timer(delay, kill).start() if delay else kill()

    os.chdir(folder)
    sys.addaudithook(count)
    with temporary_settings({"api.url": prefect_url, "logging.to_api.enabled": False}):
        main(arguments)

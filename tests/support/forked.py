"""Run a command in a new process, which forks from one that has done the slow imports."""

import multiprocessing.forkserver
from contextlib import chdir
from pathlib import Path


def run_forked(arguments, prefect_url):
    """Return the exit status of `probestack` with these arguments, in the working directory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    # The server looks for that module in the folder where it starts.
    with chdir(Path(__file__).parents[2]):
        multiprocessing.forkserver.ensure_running()
    process = context.Process(target=_run, args=(arguments, prefect_url))
    process.start()
    process.join(600)
    process.kill()
    return process.exitcode


def _run(arguments, prefect_url):
    from prefect.settings import temporary_settings

    from probestack.cli import main

    with temporary_settings({"api.url": prefect_url, "logging.to_api.enabled": False}):
        main(arguments)

"""Processes that fork from a server which has done the slow imports, and so start at once."""

import atexit
import multiprocessing.forkserver
import multiprocessing.util
import os
import runpy
import signal
import sys
from concurrent import futures
from contextlib import chdir, suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

_ENVIRONMENT = dict(os.environ)
"""This is how it was before any test had changed it."""


def fork_server():
    """Start the server unless it is running, and return multiprocessing's context for it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    # The server looks for that module in the folder where it starts.
    with chdir(Path(__file__).parents[2]), patch.dict(os.environ, _ENVIRONMENT, clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


class Forked:
    """`python -m MODULE ARGUMENTS` in a session of its own, with the methods of a `Popen`."""

    def __init__(self, module, *arguments, piped=True, **environment):
        context = fork_server()
        (out, its_out), (err, its_err) = context.Pipe(False), context.Pipe(False)
        started, its_start = context.Pipe(False)
        command = [module, *map(str, arguments)], os.environ | environment
        outputs = (its_out, its_err) if piped else (None, None)
        self._process = context.Process(target=_run, args=(*command, outputs, its_start))
        with its_out, its_err, its_start, out, err:
            self._process.start()
            self.stdout, self.stderr = (os.fdopen(os.dup(end.fileno())) for end in (out, err))
        with started:
            self.pid = started.recv()
        # multiprocessing would wait at exit for a process that a failed test has left running.
        atexit.register(self._kill_if_left_running)

    def _kill_if_left_running(self):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=None):
        """Return all that the process and its children write. It is killed if it takes too long."""
        with self.stdout, self.stderr, futures.ThreadPoolExecutor(2) as pool:
            texts = [pool.submit(stream.read) for stream in (self.stdout, self.stderr)]
            # A child that outlives the process keeps the streams open.
            if futures.wait(texts, timeout).not_done or self.wait(timeout) is None:
                os.killpg(self.pid, signal.SIGKILL)
                raise TimeoutError(texts[1].result())
            return tuple(text.result() for text in texts)


def _spawn_or_fork(path, arguments, descriptors, spawn=multiprocessing.util.spawnv_passfds):
    """Fork a command's template for its workers, which would otherwise repeat the slow imports."""
    if "multiprocessing.forkserver" not in arguments[-1]:
        return spawn(path, arguments, descriptors)
    if pid := os.fork():
        return pid
    try:
        for below, above in pairwise([2, *sorted(descriptors), os.sysconf("SC_OPEN_MAX")]):
            os.closerange(below + 1, above)
        exec(arguments[-1])
    finally:
        os._exit(0)


def _run(command, environment, outputs, started):
    import dask.config
    from prefect.context import refresh_global_settings_context

    os.setsid()
    for number, pipe in enumerate(outputs, 1):
        with pipe or Path(os.devnull).open("w") as end:
            os.dup2(end.fileno(), number)
    # The old streams remember that they were opened on other kinds of file.
    sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
    with started:
        started.send(os.getpid())

    # These libraries read the environment when they were imported.
    os.environ.clear()
    os.environ.update(environment)
    dask.config.refresh()
    refresh_global_settings_context()

    multiprocessing.util.spawnv_passfds = _spawn_or_fork
    sys.argv = command
    try:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    finally:
        # Python calls these as it ends, but multiprocessing does not.
        atexit._run_exitfuncs()

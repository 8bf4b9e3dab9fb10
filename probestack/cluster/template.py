"""Fork local workers from a template process, so that their libraries are imported only once.

The template needs to know nothing about the work, so it can start while the driver plans.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import forkserver
from typing import Any
from unittest.mock import patch

import dask

from probestack.cluster.gpus import may_have_gpus
from probestack.cluster.local import sigint_blocked
from probestack.cluster.process import is_command
from probestack.cluster.resources import MALLOC_SETTINGS, thread_settings
from probestack.config.cluster import Stage

_SETUP = "probestack.cluster._forked"
# Polars is left out, because its threads do not survive a fork.
_COMMON_MODULES = ["torch", "distributed", "pandas", "zarr"]
_MODULES: dict[Stage, list[str]] = {
    "train": _COMMON_MODULES,
    "extract": [
        *_COMMON_MODULES,
        "transformers.modeling_layers",
        "transformers.modeling_utils",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
    ],
}


class Template:
    """The process that Dask forks its workers from, between `start` and `close`.

    Workers start afresh where a fork is unsafe: outside Linux, and on a machine with GPUs, since a
    library that asks for them as it is imported would fix their choice for every worker. They
    do so for a call from Python too, because a template changes settings of the whole process.
    """

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._server: Any = None
        self._is_allowed = is_command() and sys.platform == "linux"

    def start(self, stage: Stage) -> None:
        """Begin the imports of a stage and of the later ones, unless the template is running."""
        if self._server or not self._is_allowed or may_have_gpus():
            return
        # The path of the temporary folder may be too long for a socket.
        with suppress(OSError):
            self._server = _start_fork_server(stage)
            self._stack.enter_context(_used_by_dask(self._server))

    def wake(self) -> None:
        """Resume the template if it was suspended, since only it can tell when a worker ends."""
        if self._server:
            os.kill(self._server._forkserver_pid, signal.SIGCONT)

    def close(self) -> None:
        """End the template at once. By itself, it would finish its imports and then undo them."""
        self._stack.close()
        if server := self._server:
            self._server = None
            os.kill(server._forkserver_pid, signal.SIGKILL)
            server._stop()


def _start_fork_server(stage: Stage) -> forkserver.ForkServer:
    server = forkserver.ForkServer()
    server.set_forkserver_preload([_SETUP, *_MODULES[stage]])
    # A fork server would otherwise import from the working directory, and not from our path.
    path = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with patch.dict(os.environ, MALLOC_SETTINGS | thread_settings(1) | path), sigint_blocked():
        server.ensure_running()
    return server


@contextmanager
def _used_by_dask(server: forkserver.ForkServer) -> Iterator[None]:
    preloads = dask.config.get("distributed.worker.preload", [])
    settings = {
        "distributed.worker.multiprocessing-method": "forkserver",
        "distributed.worker.preload": [_SETUP, *preloads],
    }
    # Multiprocessing's own fork server may be the caller's, so this private one stands in.
    stand_in = patch.multiple(
        forkserver,
        connect_to_new_process=server.connect_to_new_process,
        set_forkserver_preload=server.set_forkserver_preload,
    )
    with dask.config.set(settings), stand_in:
        yield

"""Fork local workers from a template process, so that their libraries are imported only once.

The template needs to know nothing about the work, so it can start while the driver plans.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import forkserver
from typing import Any
from unittest.mock import patch

import dask

from probestack.cluster.gpus import may_have_gpus
from probestack.cluster.local import sigint_blocked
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


@contextmanager
def forking_workers(stage: Stage) -> Iterator[None]:
    """Start a template for a stage and the later ones, and have Dask fork its workers from it.

    Workers start afresh where a fork is unsafe: outside Linux, and on a machine with GPUs, since a
    library that asks for them as it is imported would fix their choice for every worker.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and not may_have_gpus() and (template := _start(stage)):
            stack.callback(_stop, template)
            # Multiprocessing's own fork server may be the caller's, so a private one stands in.
            for name in "connect_to_new_process", "set_forkserver_preload":
                stack.enter_context(patch.object(forkserver, name, getattr(template, name)))
            settings = {
                "distributed.worker.multiprocessing-method": "forkserver",
                "distributed.worker.preload": [
                    _SETUP,
                    *dask.config.get("distributed.worker.preload", []),
                ],
            }
            stack.enter_context(dask.config.set(settings))
        yield


def _start(stage: Stage) -> forkserver.ForkServer | None:
    """Start the template's process without waiting for its imports, or return None."""
    template = forkserver.ForkServer()
    template.set_forkserver_preload([_SETUP, *_MODULES[stage]])
    # A fork server would otherwise import from the working directory, and not from our path.
    path = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with patch.dict(os.environ, MALLOC_SETTINGS | thread_settings(1) | path), sigint_blocked():
        try:
            template.ensure_running()
        except OSError:
            return None  # The path of the temporary folder may be too long for a socket.
    return template


def _stop(template: Any) -> None:
    """End the template at once. Left to itself, it would finish its imports and then undo them."""
    os.kill(template._forkserver_pid, signal.SIGKILL)
    template._stop()

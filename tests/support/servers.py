"""The servers that a user would start, by their own commands, on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

from distributed import Client

from probestack.cluster.slurm import fresh_keys
from tests.support.forking import Forked
from tests.support.processes import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _killed_at_the_end(process):
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def running(module, *arguments, **environment):
    return _killed_at_the_end(Forked(module, *arguments, piped=False, **environment))


def running_afresh(module, *arguments, **environment):
    """Run it in a new interpreter, which has imported nothing."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    return _killed_at_the_end(process)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def prefect_server_start(home):
    port = free_port()
    settings = {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "DO_NOT_TRACK": "1",
    }
    # No run depends on these services, which would poll the database for as long as the tests run.
    unused = (
        "EVENT_PERSISTER",
        "FOREMAN",
        "LATE_RUNS",
        "PAUSE_EXPIRATIONS",
        "REPOSSESSOR",
        "TRIGGERS",
    )
    settings |= {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in unused}
    command = "prefect", "server", "start", "--host", "127.0.0.1", "--port", port
    with running(*command, **settings) as process:
        wait_until(lambda: _listens(port), process, pause=0.05)
        yield f"http://127.0.0.1:{port}/api"


@contextmanager
def dask_with_tls(folder):
    """`dask scheduler` and two of `dask worker`, which refuse a client without the keys."""
    security, port = fresh_keys(folder), free_port()
    cert, key, address = security.tls_ca_file, security.tls_client_key, f"tls://127.0.0.1:{port}"
    common = "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key, "--host", "127.0.0.1"
    common += "--no-dashboard", "--dashboard-address", "127.0.0.1:0"

    settings = {
        # A worker that is killed comes back at once, with its nanny's imports.
        "DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD": "fork",
        # By default, each of these processes wakes 150 times a second to monitor itself.
        "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "2s",
        "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    }
    worker = "dask", "worker", address, "--nthreads", 2, *common

    def extra_worker(*options, **environment):
        return running_afresh(*worker, *options, **environment)

    with ExitStack() as stack:
        stack.enter_context(running("dask", "scheduler", "--port", port, *common, **settings))
        for _ in range(2):
            stack.enter_context(running(*worker, **settings))
        client = Client(address, security=security, timeout=120, set_as_default=False)
        stack.callback(client.close)
        client.wait_for_workers(2, timeout=120)
        joining = {"scheduler": address, "tls_ca": cert, "tls_cert": cert, "tls_key": key}
        yield SimpleNamespace(client=client, settings=joining, worker=extra_worker)


@contextmanager
def transformers_serve(model):
    port = free_port()
    options = "--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--device", "cpu"
    command = "transformers.cli.transformers", "serve", model, *options
    # The fork server has turned off the hub's telemetry and its check for updates.
    with running(*command) as process:
        wait_until(lambda: _listens(port), process, pause=0.05)
        yield f"http://127.0.0.1:{port}/v1"

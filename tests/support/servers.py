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
from tests.support.processes import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(module, *arguments, **environment):
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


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
    command = "prefect", "server", "start", "--host", "127.0.0.1", "--port", port
    with running(*command, **settings) as process:
        wait_until(lambda: _listens(port), process)
        yield f"http://127.0.0.1:{port}/api"


@contextmanager
def dask_with_tls(folder):
    """`dask scheduler` and two of `dask worker`, which refuse a client without the keys."""
    security, port = fresh_keys(folder), free_port()
    cert, key, address = security.tls_ca_file, security.tls_client_key, f"tls://127.0.0.1:{port}"
    common = "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key, "--host", "127.0.0.1"
    common += "--no-dashboard", "--dashboard-address", "127.0.0.1:0"

    def worker(*options, **environment):
        return running("dask", "worker", address, "--nthreads", 2, *common, *options, **environment)

    with ExitStack() as stack:
        stack.enter_context(running("dask", "scheduler", "--port", port, *common))
        for _ in range(2):
            stack.enter_context(worker())
        client = Client(address, security=security, timeout=120, set_as_default=False)
        stack.callback(client.close)
        client.wait_for_workers(2, timeout=120)
        settings = {"scheduler": address, "tls_ca": cert, "tls_cert": cert, "tls_key": key}
        yield SimpleNamespace(client=client, settings=settings, worker=worker)


@contextmanager
def transformers_serve(model):
    port = free_port()
    options = "--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--device", "cpu"
    command = "transformers.cli.transformers", "serve", model, *options
    with running(
        *command, HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1"
    ) as process:
        wait_until(lambda: _listens(port), process)
        yield f"http://127.0.0.1:{port}/v1"

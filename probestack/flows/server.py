"""Provide the Prefect server that a run reports to: the user's, or a private one for this run."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from probestack.errors import ClusterError

_STARTUP_SECONDS = 180


def quiet_prefect() -> None:
    """Turn off Prefect's telemetry and console log. Call this before Prefect is imported."""
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


@contextmanager
def prefect_server() -> Iterator[None]:
    """Start a private server, unless the user's settings name a server.

    This yields at once, so that planning can go on while the server starts.
    """
    quiet_prefect()
    from prefect import settings
    from prefect.events.worker import EventsWorker

    if settings.get_current_settings().api.url:
        yield
        return
    with (
        _private_server() as url,
        settings.temporary_settings({"api.url": url, "logging.to_api.enabled": False}),
    ):
        try:
            yield
        finally:
            EventsWorker.drain_all(timeout=5)


@contextmanager
def _private_server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "probestack.flows._serve", str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            # The user's own server settings, their database above all, are not for this one.
            env={name: value for name, value in os.environ.items() if "PREFECT_" not in name},
            # Ctrl-C does not reach a new session, so an interrupted flow can still report its end.
            start_new_session=True,
        )
    with process:
        yield f"http://127.0.0.1:{port}/api"


def require_server() -> None:
    """Wait for the current Prefect server to answer, and raise an error if it does not."""
    from prefect import get_client

    with get_client(sync_client=True, httpx_settings={"timeout": _STARTUP_SECONDS}) as client:
        if error := client.api_healthcheck():
            raise ClusterError(
                f"No Prefect server answers at {client.api_url} ({error}); if that is your "
                "PREFECT_API_URL, start the server, or unset it to use a temporary one."
            )

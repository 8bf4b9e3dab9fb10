"""Provide the Prefect server that a run reports to: the user's, or a private one for this run."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, partialmethod
from pathlib import Path
from tomllib import loads
from typing import TYPE_CHECKING, TypeVar
from unittest.mock import patch

from pydantic import BaseModel, ValidationError

from probestack.config.base import explain
from probestack.environment import environment_defaults
from probestack.errors import ClusterError, ConfigError, first_line

if TYPE_CHECKING:
    from prefect.settings import Settings as PrefectSettings

_Section = TypeVar("_Section", bound=BaseModel)

_STARTUP_SECONDS = 180
_QUIET = {"DO_NOT_TRACK": "1", "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}
_SETTINGS_FILES = "prefect.toml", "~/.prefect/profiles.toml"
_CLIENT_SECTIONS = "api", "client", "cloud", "flows", "results", "tasks"
"""The sections of Prefect's settings that say how to reach a server, or name things on one."""


def quiet_prefect() -> None:
    """Turn off Prefect's telemetry and console log. Call this before Prefect is imported."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def user_settings() -> "PrefectSettings":
    """Return the user's Prefect settings, which Prefect reads when it is first imported."""
    try:
        from prefect.context import get_settings_context
    except ValueError as error:
        reason = explain(error) if isinstance(error, ValidationError) else first_line(error)
        raise ConfigError(
            f"Prefect cannot read its settings ({reason}); check your PREFECT_ variables, your "
            "Prefect profile, and any prefect.toml, pyproject.toml or .env in this folder."
        ) from None
    return get_settings_context().settings


def has_own_server() -> bool:
    """Return whether the user's settings name a Prefect server."""
    if not _may_have_settings():
        return False
    with without_telemetry():
        return bool(user_settings().api.url)


def _may_have_settings() -> bool:
    """Look wherever Prefect does. Asking Prefect itself takes a second, for its import."""
    variables = {name.upper() for name in os.environ} - _QUIET.keys()
    return (
        "prefect" in sys.modules
        or any(name.startswith("PREFECT_") for name in variables)
        or any(os.path.lexists(os.path.expanduser(name)) for name in _SETTINGS_FILES)  # noqa: PTH111
        or _mentions_prefect(Path(".env"), str)
        or _mentions_prefect(Path("pyproject.toml"), lambda text: [*loads(text).get("tool", ())])
    )


def _mentions_prefect(path: Path, part_of: Callable[[str], object]) -> bool:
    """Search a part of a file that other tools use too. If that fails, Prefect must judge it."""
    try:
        return path.is_file() and "prefect" in str(part_of(path.read_text())).lower()
    except (OSError, ValueError, TypeError):
        return True


def without_telemetry() -> AbstractContextManager[None]:
    """Hold the settings of `quiet_prefect`. They stop the model hub's telemetry too."""
    return environment_defaults(_QUIET)


@contextmanager
def prefect_server() -> Iterator[None]:
    """Start a private server, unless the user's settings name a server.

    This does not wait for a private server, so that planning can go on while it starts.
    """
    with without_telemetry(), ExitStack() as stack:
        if has_own_server():
            require_server()  # A wrong address should show before any model is downloaded.
        else:
            url = stack.enter_context(_private_server())
            stack.enter_context(_private_settings(url))
            stack.enter_context(_without_proxies())
            stack.callback(_send_last_events)
        yield


def _send_last_events() -> None:
    from prefect.events.worker import EventsWorker

    # On a thread with an event loop, such as a notebook's, Prefect would only return a coroutine.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(EventsWorker.drain_all, timeout=5).result()


@contextmanager
def _private_server() -> Iterator[str]:
    """Start the server's process, and yield the URL of its API."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "probestack.flows._serve", str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            # Ctrl-C does not reach a new session, so an interrupted flow can still report its end.
            start_new_session=True,
        )
    with process:
        yield f"http://127.0.0.1:{port}/api"


@contextmanager
def _private_settings(url: str) -> Iterator[None]:
    """Point Prefect's clients at `url`, without the user's credentials, headers or blocks."""
    from prefect.context import SettingsContext, get_settings_context

    # `temporary_settings` would read the user's files again, and merge their headers back in.
    context = get_settings_context()
    settings = context.settings.model_copy(deep=True)
    for name in _CLIENT_SECTIONS:
        setattr(settings, name, _with_defaults(getattr(settings, name)))
    settings.api.url, settings.api.ssl_cert_file = url, None
    settings.logging.to_api.enabled = False
    # This check makes a plain HTTP client, which would use a proxy.
    settings.client.server_version_check_enabled = False
    with SettingsContext(profile=context.profile, settings=settings):
        yield


def _with_defaults(section: _Section) -> _Section:
    """Return a copy of a section of Prefect's settings in which each has its default value."""
    defaults = {
        name: _with_defaults(value)
        if isinstance(value := getattr(section, name), BaseModel)
        else field.get_default(call_default_factory=True, validated_data={})
        for name, field in type(section).model_fields.items()
    }
    return section.model_copy(update=defaults)


@contextmanager
def _without_proxies() -> Iterator[None]:
    """Make Prefect's HTTP clients and its events websocket connect directly.

    Prefect has no setting for this. NO_PROXY is not enough, since httpx refuses to make any client
    while a proxy is set that it has no support for, such as a SOCKS one. The environment is left
    alone, so that the hub and a judge are still reached through the proxy.
    """
    from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient
    from prefect.events import clients

    with ExitStack() as stack:
        for client in PrefectHttpxAsyncClient, PrefectHttpxSyncClient:
            direct = partialmethod(client.__init__, trust_env=False)
            stack.enter_context(patch.object(client, "__init__", direct))
        connect = partial(vars(clients)["websocket_connect"], proxy=None)
        stack.enter_context(patch.object(clients, "websocket_connect", connect))
        yield


def require_server() -> None:
    """Wait for the current Prefect server to answer, and raise an error if it does not."""
    from prefect import get_client

    with get_client(sync_client=True, httpx_settings={"timeout": _STARTUP_SECONDS}) as client:
        if error := client.api_healthcheck():
            raise ClusterError(
                f"No Prefect server answers at {client.api_url} ({error}); if that is your "
                "PREFECT_API_URL, start the server, name its host in NO_PROXY if a proxy is in the "
                "way, or unset it to use a temporary one."
            )

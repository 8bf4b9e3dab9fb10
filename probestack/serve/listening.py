"""Open the server's socket, and run uvicorn on it until a signal ends it."""

import os
import socket
from ipaddress import ip_address

import uvicorn
from starlette.types import ASGIApp

from probestack.config.serve import API_KEY_VARIABLE, ServeConfig
from probestack.errors import ConfigError

_BACKLOG = 2048
# This outlasts the time for which clients and proxies keep an idle connection, so that none of
# them sends a request into a connection that is just being closed.
_KEEP_ALIVE_SECONDS = 75
# Without a limit, a client that stops reading its stream would keep the server from ending.
_SHUTDOWN_SECONDS = 30


def with_api_key(config: ServeConfig) -> ServeConfig:
    """Take the key from the environment unless one is given, and check that it can be sent."""
    key = config.api_key if config.api_key is not None else os.environ.get(API_KEY_VARIABLE) or None
    if key is not None:
        key = key.strip()
        if not (key and key.isascii() and key.isprintable()):
            raise ConfigError("Expected the API key as printable ASCII text that is not empty.")
    return config.model_copy(update={"api_key": key})


def listen(config: ServeConfig) -> socket.socket:
    """Open the socket. Clients that come while the model loads wait in its backlog."""
    try:
        found = socket.getaddrinfo(config.host.strip("[]"), config.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(f"The host '{config.host}' is not known; give an address.") from None
    # A name with addresses of both kinds, such as localhost, gets its IPv4 one.
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if config.api_key is None and not ip_address(address[0]).is_loopback:
        raise ConfigError(
            f"Other machines can reach the address {config.host}, so it needs an API key; set "
            f"{API_KEY_VARIABLE}, or pass --api-key."
        )
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on port {config.port} of {config.host} "
            f"({os.strerror(error.errno or 0).lower()}); choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, a small chunk may wait 40 ms for the one before it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def http_server(app: ASGIApp) -> uvicorn.Server:
    """Return a server that, at SIGTERM or Ctrl-C, gives the requests in flight time to finish."""
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="on",
        log_level="error",
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)

"""Check who sends a request and how large it is, and stop its work when its client leaves."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from probestack.config.serve import ServeConfig
from probestack.serve.errors import ApiError

HEALTH_ROUTE = "/health"

# Without a limit, a client that stalls in the middle of its body would keep the server from ending.
_BODY_SECONDS = 30


@dataclass(frozen=True)
class Guard:
    """The middleware that every request passes before any route sees it."""

    app: ASGIApp
    config: ServeConfig

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            if self.config.api_key is None:
                self._refuse_browsers(request.headers)
            elif scope["path"] != HEALTH_ROUTE:
                _require_key(request.headers, self.config.api_key)
            body = await self._read_body(request)
        except ApiError as error:
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._run_while_connected(scope, body, receive, send)

    def _refuse_browsers(self, headers: Headers) -> None:
        """Refuse what a web page can make a browser send to a loopback address.

        A request from another site names that site as its origin. A site whose name has been
        rebound to this machine is its own origin, but has that name as its host.
        """
        host = headers.get("host", "localhost")
        if not _names_loopback(host, self.config.host):
            reason = "answers only to a loopback name, such as 127.0.0.1"
        elif headers.get("origin", f"http://{host}") != f"http://{host}":
            reason = "takes no requests from web pages"
        else:
            return
        message = f"Without an API key, this server {reason}; start it with --api-key."
        raise ApiError(403, "forbidden_origin", message)

    async def _read_body(self, request: Request) -> bytes:
        body = bytearray()
        self._require_small(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._require_small(len(body))
        except TimeoutError:
            message = f"The request's body did not arrive within {_BODY_SECONDS} seconds."
            raise ApiError(408, "request_timeout", message) from None
        return bytes(body)

    def _require_small(self, n_bytes: int) -> None:
        if n_bytes > (limit := self.config.max_body_bytes):
            raise ApiError(
                413,
                "request_too_large",
                f"The request's body has more than {limit:,} bytes; send less, or start the "
                "server with a higher --max-body-bytes.",
            )

    async def _run_while_connected(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        messages = asyncio.Queue[Message]()
        messages.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self.app(scope, messages.get, send))
        departure = asyncio.create_task(_departure(receive))
        departure.add_done_callback(lambda _: work.cancel())
        try:
            await work
        except asyncio.CancelledError:
            if not departure.done():
                raise
        finally:
            departure.cancel()


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _require_key(headers: Headers, key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if not (compare_digest(given.strip().encode(), key.encode()) and scheme.lower() == "bearer"):
        raise ApiError(
            401,
            "invalid_api_key",
            "The API key is missing or wrong; send it as 'Authorization: Bearer KEY'.",
            headers={"WWW-Authenticate": "Bearer"},
        )


def _names_loopback(host: str, own_name: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("localhost", own_name.lower()) or ip_address(name).is_loopback
    return False

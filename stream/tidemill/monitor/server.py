"""The HTTP server of a live run and of `tidemill serve`: its socket, access control and monitoring routes."""

import asyncio
import base64
import contextlib
import functools
import hmac
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tidemill.errors import TidemillError, UsageError
from tidemill.monitor.checks import is_stalled
from tidemill.monitor.connections import DEFAULT_TIMEOUT_SECONDS, TimeoutHttpProtocol
from tidemill.monitor.dashboard import render_page, serialize_data
from tidemill.monitor.dashboard_data import DashboardData
from tidemill.monitor.prometheus import RunCollector

_TOKEN_VARIABLE = "TIDEMILL_TOKEN"
_POLL_SECONDS, _FINISH_CHECK_SECONDS = 1.0, 0.05
_PROBE_PATHS = ("/healthz", "/readyz")
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class PortUnavailableError(TidemillError):
    """The address is in use, or does not belong to this host."""


def open_listener(host: str, port: int) -> socket.socket:
    """Return a socket listening on `host` and `port`. A non-loopback `host` requires `TIDEMILL_TOKEN`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not _get_token():
            raise UsageError(
                f"Listening on host {host} allows remote connections. Set the environment variable "
                f"{_TOKEN_VARIABLE} to a secret, or listen on 127.0.0.1."
            )
        # asyncio disables Nagle's algorithm only on sockets with an explicit protocol.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except OSError as error:
        message = f"Cannot listen on {host}:{port}: {error.strerror}. Choose another host or port."
        raise PortUnavailableError(message) from error


def get_url(listener: socket.socket) -> str:
    """Return the URL of `listener` for a client on this host."""
    return f"http://{_get_host(listener)}:{listener.getsockname()[1]}/"


def create_server(
    app: ASGIApp, listener: socket.socket, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> uvicorn.Server:
    """Return a server for `app` with access control and no logging. Start it with `run([listener])`.

    It closes a connection that sends no complete request for `timeout_seconds`.
    """
    if token := _get_token():
        app = _TokenMiddleware(app, token)
    else:
        # `listener` is on loopback, which a web page could reach by DNS rebinding without this check.
        app = TrustedHostMiddleware(app, ["localhost", "127.0.0.1", "[::1]", _get_host(listener)])
    protocol_factory: Any = functools.partial(TimeoutHttpProtocol, timeout_seconds=timeout_seconds)
    config = uvicorn.Config(
        app,
        http=protocol_factory,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=2,
    )
    return uvicorn.Server(config)


@contextlib.contextmanager
def serve_in_background(
    app: ASGIApp, listener: socket.socket, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> Iterator[None]:
    """Serve `app` on a thread for the duration of the block, then close `listener`."""
    server = create_server(app, listener, timeout_seconds)
    thread = threading.Thread(target=server.run, args=([listener],), name="monitor", daemon=True)
    with listener:
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def create_monitor_routes(
    get_data: Callable[[], DashboardData | None],
    registry: CollectorRegistry,
    on_read: Callable[[DashboardData | None], None] = lambda data: None,
) -> list[Route]:
    """Return the dashboard, metrics and probe routes, which do their work off the event loop.

    `get_data` returns None until there is a model. `registry` holds any additional metrics to publish.
    `on_read` is called with the data that a page fetches. A page requests `view.json?wait`, which is answered
    after `_POLL_SECONDS` or when the run finishes, so the run need not wait for the page's next request.
    """
    registry.register(RunCollector(get_data))
    ProcessCollector(registry=registry)

    async def serve_data(request: Request) -> Response:
        deadline = time.monotonic() + _POLL_SECONDS * ("wait" in request.query_params)
        while time.monotonic() < deadline and (get_data() or {}).get("mode") != "finished":
            await asyncio.sleep(_FINISH_CHECK_SECONDS)
        on_read(data := get_data())
        body = await run_in_threadpool(serialize_data, data, time.time())
        return Response(body, media_type="application/json", headers=_HEADERS)

    def serve_metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), media_type=media_type, headers=_HEADERS)

    def serve_probe(request: Request, needs_data: bool = False) -> Response:
        if (data := get_data()) and is_stalled(data, time.time()):
            return PlainTextResponse("stalled\n", 503)
        return PlainTextResponse("starting\n", 503) if needs_data and not data else PlainTextResponse("ok\n")

    return [
        Route("/", lambda request: HTMLResponse(_render_live_page(), headers=_HEADERS)),
        Route("/view.json", serve_data),
        Route("/metrics", serve_metrics),
        Route("/healthz", serve_probe),
        Route("/readyz", functools.partial(serve_probe, needs_data=True)),
    ]


@functools.cache
def _render_live_page() -> bytes:
    return render_page().encode()


def _get_token() -> str:
    return os.environ.get(_TOKEN_VARIABLE, "").strip()


def _get_host(listener: socket.socket) -> str:
    address = ipaddress.ip_address(listener.getsockname()[0])
    if address.is_unspecified:
        return "localhost"
    return f"[{address}]" if address.version == 6 else str(address)


class _TokenMiddleware:
    """Requires `token` as a bearer token or as a Basic authentication password, except on `_PROBE_PATHS`."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, os.fsencode(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in _PROBE_PATHS and not self._has_token(scope):
            app = PlainTextResponse(
                f"Send the server's {_TOKEN_VARIABLE} as a bearer token, or as the password of any user.\n",
                status_code=401,
                headers={"WWW-Authenticate": 'Basic realm="tidemill", charset="UTF-8"'},
            )
        await app(scope, receive, send)

    def _has_token(self, scope: Scope) -> bool:
        scheme, _, credentials = Headers(scope=scope).get("authorization", "").partition(" ")
        token = credentials.encode("latin-1")
        if scheme.lower() == "basic":
            try:
                token = base64.b64decode(token).partition(b":")[2]
            except ValueError:
                return False
        return hmac.compare_digest(token, self._token)

"""Connection timeouts of the server that `serve` and the dashboard share."""

import asyncio
import contextlib
import http.client
import socket
import threading

import pytest
from prometheus_client import CollectorRegistry
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from tests.support import wait_until
from tidemill.monitor.server import create_monitor_routes, create_server, open_listener
from tidemill.serving.app import build_app
from tidemill.serving.reloader import ModelReloader
from tidemill.settings.operations import ServeSettings

TIMEOUT_SECONDS = 0.2
CLIENT_TIMEOUT_SECONDS = 30
GET_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
PARTIAL_HEADER = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nAccept: "
PARTIAL_BODY = b'POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n\r\n{"events"'


@contextlib.contextmanager
def start_server(app, timeout_seconds=TIMEOUT_SECONDS):
    """Yield the server and its loopback address."""
    with open_listener("127.0.0.1", 0) as listener:
        server = create_server(app, listener, timeout_seconds)
        server.config.timeout_keep_alive = 3600  # So that only `timeout_seconds` can close a connection.
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield server, listener.getsockname()
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(autouse=True)
def unset_token(monkeypatch):
    monkeypatch.delenv("TIDEMILL_TOKEN", raising=False)


@pytest.fixture(params=["serve", "dashboard"])
def address(request, tmp_path):
    if request.param == "serve":
        app = build_app(ModelReloader(tmp_path), ServeSettings(body_timeout="1h"))
    else:
        app = Starlette(routes=create_monitor_routes(lambda: None, CollectorRegistry()))
    with start_server(app) as (_, address):
        yield address


@pytest.mark.parametrize(
    ("data", "repeated_data"),
    [
        pytest.param(b"", b"", id="no request"),
        pytest.param(PARTIAL_HEADER, b"", id="partial header"),
        pytest.param(PARTIAL_BODY, b"", id="partial body"),
        pytest.param(GET_REQUEST, b"", id="idle keep-alive"),
        pytest.param(GET_REQUEST + PARTIAL_HEADER, b"", id="partial second request"),
        pytest.param(PARTIAL_HEADER, b"a", id="slow header"),
        pytest.param(PARTIAL_BODY, b" ", id="slow body"),
    ],
)
def test_a_connection_without_a_complete_request_is_closed(address, data, repeated_data):
    def is_closed():
        try:
            client.sendall(repeated_data)
            return client.recv(1 << 16) == b""
        except BlockingIOError:
            return False
        except ConnectionError:
            return True

    with socket.create_connection(address) as client:
        client.sendall(data)
        client.setblocking(False)
        wait_until(is_closed, CLIENT_TIMEOUT_SECONDS)


def test_a_slow_handler_and_a_reused_connection_outlast_the_timeout():
    async def respond_slowly(request):
        await asyncio.sleep(1.5)
        return PlainTextResponse("ok")

    routes = [Route("/slow", respond_slowly), Route("/fast", PlainTextResponse("ok"))]
    with (
        start_server(Starlette(routes=routes), timeout_seconds=1) as (_, address),
        contextlib.closing(http.client.HTTPConnection(*address, CLIENT_TIMEOUT_SECONDS)) as client,
    ):
        for path in ("/slow", "/fast"):
            client.request("GET", path)
            assert client.getresponse().read() == b"ok"


def test_a_connection_that_does_not_read_its_responses_is_closed():
    app = Starlette(routes=[Route("/healthz", PlainTextResponse(bytes(1 << 24)))])
    with (
        start_server(app, timeout_seconds=1) as (server, address),
        socket.create_connection(address) as client,
    ):
        client.sendall(GET_REQUEST * 2)
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not server.server_state.connections, CLIENT_TIMEOUT_SECONDS)

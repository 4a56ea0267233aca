"""The timeout of an HTTP connection. uvicorn has one only for a connection that is idle after a response."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

DEFAULT_TIMEOUT_SECONDS = 30.0


class TimeoutHttpProtocol(HttpToolsProtocol):
    """Aborts a connection that takes over `timeout_seconds` to read a response and send a whole request.

    Received bytes do not extend the deadline. It does not expire while a handler computes a response.
    """

    def __init__(self, *, timeout_seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout_seconds = timeout_seconds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._reset_deadline()
        self._timer = self.loop.call_at(self._expires_at, self._check_deadline)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._reset_deadline()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._reset_deadline()
        super().pause_writing()

    def _reset_deadline(self) -> None:
        self._expires_at = self.loop.time() + self._timeout_seconds

    def _check_deadline(self) -> None:
        cycle = self.cycle
        has_request = cycle is not None and not cycle.more_body and not cycle.response_complete
        if has_request and not self.flow.write_paused and not self.transport.is_closing():
            self._reset_deadline()
        if self.loop.time() < self._expires_at:
            self._timer = self.loop.call_at(self._expires_at, self._check_deadline)
        else:
            self.transport.abort()  # `close` would wait for the client to read the buffered output.

"""Bounds a request's headers in size and in time. uvicorn holds them until they end."""

import asyncio
from typing import Any

from starlette.datastructures import Headers
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tokencx_api import problems
from tokencx_core.errors import HeadersTooLarge

HEADER_BYTES = 64 * 1024


class BoundedConnection(HttpToolsProtocol):
    """While no request is being answered, a connection has `seconds` to bring the next one.

    That also ends a refused body, which is thrown away so that its sender can read the answer.
    """

    def __init__(self, seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._seconds = max(seconds, self.timeout_keep_alive)
        self._timer: asyncio.TimerHandle | None = None
        self._unparsed = 0  # bytes since the parser last reached a body or a request's end

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and self._unparsed < HEADER_BYTES and not self.transport.is_closing():
            room = HEADER_BYTES - self._unparsed
            part, data = data[:room], data[room:]
            self._unparsed += len(part)
            super().data_received(part)
            if self._unparsed == HEADER_BYTES:
                self._refuse()

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        self._stop_waiting()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._await_request()
        super().on_response_complete()

    def _await_request(self) -> None:
        self._stop_waiting()
        self._timer = self.loop.call_later(self._seconds, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _refuse(self) -> None:
        """What still arrives is thrown away, since closing now would reset the answer too."""
        if self.cycle and not self.cycle.response_complete:
            self.transport.close()
            return
        error = HeadersTooLarge(f"The URL and the headers pass {HEADER_BYTES:,} bytes.")
        answer = problems.response_to(error, Headers())
        lines = [b"%b: %b\r\n" % pair for pair in (*answer.raw_headers, (b"connection", b"close"))]
        self.transport.writelines([STATUS_LINE[error.status], *lines, b"\r\n", answer.body])

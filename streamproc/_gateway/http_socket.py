"""An HTTP connection: aiohttp's, with limits on size and time, and a hand-over to a websocket."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, cast

from aiohttp import StreamReader, web

from streamproc._gateway.request import Refused, refusal
from streamproc._gateway.sockets import Sockets

logger = logging.getLogger("streamproc")

# aiohttp logs a request that it cannot read, API keys included.
_quiet = logging.getLogger("streamproc.aiohttp")
_quiet.setLevel(logging.CRITICAL)


class HttpSocket(web.RequestHandler):
    def __init__(self, server: web.Server, sockets: Sockets) -> None:
        loop = asyncio.get_running_loop()
        # A compressed body could swell past any limit on what was sent.
        super().__init__(server, loop=loop, logger=_quiet, access_log=cast(Any, None), auto_decompress=False)
        self.sockets = sockets
        self._limits = sockets.limits
        #: The body of the request that is being answered; None between requests.
        self._body: StreamReader | None = None
        #: Whether bytes have come that no route has been called for.
        self._is_parsing = False
        #: Set if the client has stopped sending, perhaps in the middle of a request.
        self._sweeps_since_eof: int | None = None
        #: Three timers: for this request or the wait for one, since the last byte, and with a reply unread.
        self._seconds = self._silent_seconds = self._unread_seconds = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._raw = cast(asyncio.Transport, transport)
        self.sockets.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.sockets.discard(self)
        super().connection_lost(exc)

    @property
    def evictable(self) -> bool:
        return self._body is None or self.sockets.space_of(self) is None

    def go_away(self) -> None:
        self.close()
        if self._body is None:
            self.force_close()

    def abort(self) -> None:
        self._raw.abort()

    def hand_over(self, successor: asyncio.BaseProtocol) -> bytes:
        """Let another protocol have the connection. Returns what has been read past the request."""
        if self._raw.is_closing():
            # Under TLS, `connection_lost` is already scheduled for this protocol. A successor would miss it.
            raise ConnectionResetError("the client has left")
        tail = _Tail()
        self.set_parser(cast(Any, tail))
        # With no transport, aiohttp forgets the connection without closing it.
        self.transport = None
        self.connection_lost(None)
        # uvloop picks buffered or plain reads for a protocol only when reading starts, so restart it.
        self._raw.pause_reading()
        self._raw.set_protocol(successor)
        successor.connection_made(self._raw)
        self._raw.resume_reading()
        return tail.data

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp calls this for a request that it cannot read, and for a route that raised."""
        client_left = isinstance(exc, ConnectionError) and self._raw.is_closing()
        if status >= 500 and not client_left:
            logger.error("a route failed", exc_info=exc)
        if request.writer.output_size:
            raise ConnectionError("part of the answer has been sent")
        reason = (
            "the server failed; its log says why" if status >= 500 else "the request is not valid HTTP/1.1"
        )
        answer = refusal(Refused(status, reason))
        answer.force_close()
        return answer

    # Limits

    @contextlib.contextmanager
    def answering(self, request: web.Request) -> Iterator[None]:
        self._body, self._seconds, self._is_parsing = request.content, 0.0, False
        try:
            self._check_size(request.content)
            self._check_for_cut()
            yield
        finally:
            self._body, self._seconds = None, 0.0

    def check_length(self, request: web.Request) -> None:
        if (request.content_length or 0) > self._limits.max_body_bytes:
            raise self._too_large()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._silent_seconds = 0.0
        self._is_parsing = self._body is None
        if self._body is not None:
            self._check_size(self._body)

    def eof_received(self) -> Any:
        """A client that stops sending in the middle of a body may still be reading, so it is told."""
        may_be_cut = self._is_parsing if self._body is None else not self._body.is_eof()
        if not may_be_cut or self._raw.get_extra_info("sslcontext"):  # TLS cannot stay half open
            return False
        self._sweeps_since_eof = 0
        self._check_for_cut()
        return True

    def _check_for_cut(self) -> None:
        if self._sweeps_since_eof is not None and self._body is not None and not self._body.is_eof():
            self._body.set_exception(Refused(HTTPStatus.BAD_REQUEST, "the body is cut short"))

    def _check_size(self, body: StreamReader) -> None:
        if body.total_bytes > self._limits.max_body_bytes:
            body.set_exception(self._too_large())

    def _too_large(self) -> Refused:
        reason = f"the body is over the limit of {self._limits.max_body_bytes} bytes (--max-body-bytes)"
        return Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)

    def check_timeouts(self, seconds: float) -> None:
        limits = self._limits
        if self._sweeps_since_eof is not None:
            # A whole sweep gives the route time to be called, if the end came right behind the head.
            self._sweeps_since_eof += 1
            if self._sweeps_since_eof == 2:
                self._raw.close()
        if self._raw.get_write_buffer_size():
            self._unread_seconds += seconds
            if self._unread_seconds > limits.idle_seconds:
                self.abort()
            return
        self._unread_seconds = 0.0
        if self._body is None:
            self._check_idle(seconds)
        # Time in which the route is not reading the body does not count against the client.
        elif not self._body.is_eof() and self._raw.is_reading():
            self._check_body(self._body, seconds)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread_seconds = 0.0

    def _check_idle(self, seconds: float) -> None:
        self._seconds += seconds
        if (over := self._seconds - self._limits.open_seconds) <= 0:
            return
        if self.sockets.space_of(self) is None or over > self._limits.idle_seconds:
            self.abort()
        elif not self._raw.is_closing():
            # TLS does not show how much of a reply is still unsent, and only a close waits for that.
            self._raw.close()

    def _check_body(self, body: StreamReader, seconds: float) -> None:
        self._seconds += seconds
        self._silent_seconds += seconds
        if self._seconds > (limit := self._limits.body_seconds):
            reason = f"the body did not arrive within {limit:g} s (--body-seconds)"
        elif self._silent_seconds > (limit := 2 * self._limits.keepalive_seconds):
            reason = f"no byte of the body came for {limit:g} s (twice --keepalive-seconds)"
        else:
            return
        body.set_exception(Refused(HTTPStatus.REQUEST_TIMEOUT, reason))


class _Tail:
    """Stands in for aiohttp's websocket parser, to collect the bytes that followed the request."""

    data = b""

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.data += data
        return False, b""

    def feed_eof(self) -> None:
        pass

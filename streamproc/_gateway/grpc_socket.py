"""A gRPC connection: calls and their messages, around the I/O-free HTTP/2 core of `jh2`.

grpcio's server would be less code. But it takes in one call at a time, by way of a thread, which costs
more than the rest of a small frame's way, and leaves the workers with batches of one or two.
"""

import asyncio
import contextlib
import enum
import struct
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, cast
from urllib.parse import quote

from jh2 import events
from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.exceptions import ProtocolError
from jh2.settings import SettingCodes, Settings

from streamproc import errors
from streamproc._engine.coalesced import Coalesced
from streamproc._gateway.request import decompress
from streamproc._gateway.sockets import Sockets

#: Before each message: whether it is compressed, and its length.
_PREFIX = struct.Struct(">?I")
_CALL_WINDOW, _CONNECTION_WINDOW, _FIRST_WINDOW = 2**20, 2**24, 2**16 - 1
_SETTINGS = {
    SettingCodes.MAX_CONCURRENT_STREAMS: 1024,
    SettingCodes.MAX_HEADER_LIST_SIZE: 2**16,
    SettingCodes.INITIAL_WINDOW_SIZE: _CALL_WINDOW,
}
#: A connection may be in the middle of sending this many messages of the largest size.
_MAX_UNFINISHED_MESSAGES = 8
#: An error's text travels in a header, and clients refuse more than 8 kB of those.
_MAX_DETAIL_BYTES = 2000
_HEAD = [(b":status", b"200"), (b"content-type", b"application/grpc")]
# No header is passed on to anybody, and ours are fixed, so checking them would only cost time.
_CONFIGURATION = H2Configuration(
    client_side=False,
    validate_inbound_headers=False,
    validate_outbound_headers=False,
    normalize_inbound_headers=False,
    normalize_outbound_headers=False,
)


class GrpcStatus(enum.IntEnum):
    OK = 0
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class CallListener(Protocol):
    def on_message(self, data: bytes) -> None: ...

    def on_end(self) -> None:
        """The client has sent its last message."""

    def on_sent(self) -> None:
        """Messages that waited for the client to read have gone."""


class GrpcCall:
    """One call. Once it is over, whatever is sent on it is ignored."""

    def __init__(self, socket: "GrpcSocket", id: int, headers: dict[bytes, bytes]) -> None:
        self.socket, self.headers = socket, headers
        #: Without one, the call's messages are thrown away.
        self.listener: CallListener | None = None
        self.unread = bytearray()
        self.unsent_bytes = 0
        self._id, self._core = id, socket.core
        self._unsent: deque[memoryview] = deque()
        self._trailers: list[tuple[bytes, bytes]] | None = None
        self._reading = True
        self._unacknowledged = 0
        self._has_head = self._client_is_done = self._over = False

    def set_reading(self, reading: bool) -> None:
        if reading and not self._reading:
            asyncio.get_running_loop().call_soon(self._read_messages)
        self._reading = reading

    def send(self, message: bytes) -> None:
        if self._trailers is None and not self._over:
            self._unsent.append(data := memoryview(_PREFIX.pack(False, len(message)) + message))
            self._count_unsent(len(data))
            self.socket.write_soon(self)

    def finish(self, status: GrpcStatus = GrpcStatus.OK, details: str = "") -> None:
        if self._trailers is None and not self._over:
            text = quote(details.encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore"), " ")
            self._trailers = [
                (b"grpc-status", b"%d" % status),
                *[(b"grpc-message", text.encode())] * bool(text),
            ]
            self.listener = None
            self.socket.write_soon(self)

    # For the socket

    def receive(self, data: bytes, window_used: int) -> None:
        if self.listener is not None:
            self.unread += data
            self.socket.unread_bytes += len(data)
            self._unacknowledged += window_used
            self._read_messages()

    def receive_end(self) -> None:
        self._client_is_done = True
        self._read_messages()

    def _read_messages(self) -> None:
        try:
            while (
                self._reading and self.listener is not None and (message := self._take_message()) is not None
            ):
                self.listener.on_message(message)
        except errors.Error as error:
            too_large = isinstance(error, errors.TooLarge)
            return self.finish(
                GrpcStatus.RESOURCE_EXHAUSTED if too_large else GrpcStatus.INVALID_ARGUMENT, str(error)
            )
        if not self._reading or self.listener is None:
            return
        if self._client_is_done and self.unread:
            self.finish(GrpcStatus.INVALID_ARGUMENT, "the last message is cut off")
        elif self._client_is_done:
            self.listener.on_end()
        elif self._unacknowledged >= _CALL_WINDOW // 2:
            self.socket.widen_window(self._unacknowledged, self._id)
            self._unacknowledged = 0

    def _take_message(self) -> bytes | None:
        if len(self.unread) < _PREFIX.size:
            return None
        (compressed, size), limit = _PREFIX.unpack_from(self.unread), self.socket.limits.max_message_bytes
        if size > limit:
            raise errors.TooLarge(f"a message is over the limit of {limit} bytes (--max-message-bytes)")
        if len(self.unread) < (end := _PREFIX.size + size):
            if self.socket.unread_bytes > _MAX_UNFINISHED_MESSAGES * limit + _CALL_WINDOW:
                raise errors.TooLarge("this connection is sending too many large messages at once")
            return None
        message = bytes(memoryview(self.unread)[_PREFIX.size : end])
        del self.unread[:end]
        self.socket.unread_bytes -= end
        return decompress(message, limit) if compressed else message

    def write(self) -> bool:
        """Hand the core what the client has room for. Returns whether that was all."""
        core, id, unsent = self._core, self._id, self._unsent
        if self._over:
            return True
        if unsent and not self._has_head:
            self._has_head = True
            core.send_headers(id, _HEAD)
        while unsent and (room := min(core.local_flow_control_window(id), core.max_outbound_frame_size)) > 0:
            piece, rest = unsent[0][:room], unsent.popleft()[room:]
            core.send_data(id, bytes(piece))
            self._count_unsent(-len(piece))
            if rest:
                unsent.appendleft(rest)
        if not unsent and self._trailers is not None:
            core.send_headers(
                id, self._trailers if self._has_head else _HEAD + self._trailers, end_stream=True
            )
            if not self._client_is_done:
                core.reset_stream(id)
            self.close()
        elif self.listener is not None:
            self.listener.on_sent()
        return not unsent

    def _count_unsent(self, size: int) -> None:
        self.unsent_bytes += size
        self.socket.unsent_bytes += size

    def close(self) -> None:
        self._over, self.listener = True, None
        self.socket.calls.pop(self._id, None)
        self.socket.unread_bytes -= len(self.unread)
        self._count_unsent(-self.unsent_bytes)
        self.unread.clear()
        self._unsent.clear()


class GrpcSocket(asyncio.Protocol):
    """`begin` is given each new call, and either sets its listener or finishes it."""

    def __init__(self, sockets: Sockets, begin: Callable[[GrpcCall], None]) -> None:
        self.sockets, self.limits, self._begin = sockets, sockets.limits, begin
        self.core: Any = H2Connection(_CONFIGURATION)
        self.calls: dict[int, GrpcCall] = {}
        self.unread_bytes = self.unsent_bytes = 0
        self._to_write: dict[GrpcCall, None] = {}
        self._flush_soon = Coalesced(self._flush)
        self._unacknowledged = 0
        #: Time without a call, and time without a byte from the client.
        self._idle_seconds = self._silent_seconds = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.address = str((transport.get_extra_info("peername") or ["a client"])[0])
        self.core.local_settings = Settings(client=False, initial_values=_SETTINGS)
        self.core.initiate_connection()
        self.widen_window(_CONNECTION_WINDOW - _FIRST_WINDOW)
        self.sockets.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.sockets.discard(self)
        for call in list(self.calls.values()):
            call.close()

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0.0
        self._flush_soon()
        try:
            happened = self.core.receive_data(data)
        except ProtocolError:
            return self._close()
        for event in happened:
            if type(event) is events.RequestReceived:
                call = self.calls[event.stream_id] = GrpcCall(self, event.stream_id, dict(event.headers))
                self._idle_seconds = 0.0
                self._begin(call)
            elif type(event) is events.DataReceived:
                self._unacknowledged += event.flow_controlled_length
                if event.stream_id in self.calls:
                    self.calls[event.stream_id].receive(event.data, event.flow_controlled_length)
            elif type(event) is events.StreamEnded and event.stream_id in self.calls:
                self.calls[event.stream_id].receive_end()
            elif type(event) is events.StreamReset and event.stream_id in self.calls:
                self.calls[event.stream_id].close()
            elif type(event) is events.ConnectionTerminated:
                return self._close()
        # Only each call's own window holds its client back, so that one call cannot stall the others.
        if self._unacknowledged >= _CONNECTION_WINDOW // 2:
            self.widen_window(self._unacknowledged)
            self._unacknowledged = 0

    def widen_window(self, size: int, call_id: int | None = None) -> None:
        # The core is ahead of its events, and may know that the call is over.
        with contextlib.suppress(ProtocolError, KeyError):
            self.core.increment_flow_control_window(size, call_id)
        self._flush_soon()

    def write_soon(self, call: GrpcCall) -> None:
        self._to_write[call] = None
        self._flush_soon()

    def _flush(self) -> None:
        if self._transport.is_closing():
            return
        calls, self._to_write = self._to_write, {}
        for call in calls:
            if not call.write():
                self._to_write[call] = None
        self._transport.write(self.core.data_to_send())
        if len(self._to_write) > 1 and self.unsent_bytes > self.limits.max_unread_bytes:
            self.abort()

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._silent_seconds = 0.0
        self._transport.resume_reading()

    def _close(self) -> None:
        self._transport.write(self.core.data_to_send())
        self._transport.close()

    # For `Sockets`

    @property
    def evictable(self) -> bool:
        return not self.calls or self.sockets.space_of(self) is None

    def go_away(self) -> None:
        self._flush()
        if not self._transport.is_closing():
            self.core.close_connection()
            self._close()

    def abort(self) -> None:
        self._transport.abort()

    def check_timeouts(self, seconds: float) -> None:
        limits, has_key = self.limits, self.sockets.space_of(self) is not None
        self._idle_seconds = 0.0 if self.calls and has_key else self._idle_seconds + seconds
        before, self._silent_seconds = self._silent_seconds, self._silent_seconds + seconds
        if self._silent_seconds > 2 * limits.keepalive_seconds and (
            self.calls or self._transport.is_closing()
        ):
            self.abort()
        elif self._idle_seconds > (limits.idle_seconds if has_key else limits.open_seconds):
            self.go_away()
        elif self.calls and before <= limits.keepalive_seconds < self._silent_seconds:
            self.core.ping(bytes(8))
            self._flush_soon()

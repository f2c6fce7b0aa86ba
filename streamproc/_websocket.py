"""A websocket as callbacks, around the I/O-free core of `websockets`. Both ends use it.

There is no task or queue per connection, it always reads unless told not to, and `send` never waits.
The library handles the handshake, control frames, fragments and every breach of the protocol. A valid
frame that is a whole message bypasses the library, which saves three copies of a large one.
"""

import asyncio
import itertools
import threading
from collections.abc import Callable
from typing import Protocol, cast

import numpy as np
from websockets import frames, http11, protocol
from websockets.frames import Opcode

from streamproc._protocol import framing
from streamproc._protocol.framing import LARGE_BYTES

_OPEN = protocol.State.OPEN
#: A large body is masked and written in pieces that stay in the processor's cache.
_PIECE_BYTES = 2**18


class _Scratch(threading.local):
    """One read buffer serves all the sockets of an event loop."""

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(LARGE_BYTES))


_scratch = _Scratch()


class Listener(Protocol):
    def on_message(self, data: bytes | bytearray, text: bool) -> None: ...
    def on_writable(self) -> None: ...
    def on_closed(self, clean: bool) -> None: ...


class WebSocket(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, core: protocol.Protocol) -> None:
        self.core = core
        self.listener: Listener | None = None
        self.writable = True
        self.reading = True
        #: Set by any byte that arrives; cleared by the check for a dead connection.
        self.heard = False
        #: Where large binary messages are put. The listener then gets that very buffer in place of bytes.
        self.allocate: Callable[[int], memoryview] | None = None
        self._scratch = _scratch.buffer
        self._is_client = core.side is protocol.Side.CLIENT
        self._masks = framing.masks() if self._is_client else itertools.repeat(b"")
        #: A header that is not whole, or what arrived while not reading.
        self._unread = b""
        #: How many bytes of the current frame are still to come. They go into `_body`, or else the library.
        self._missing = 0
        self._body: memoryview | None = None
        self._mask = b""
        self._text = False
        self._fragments: bytearray | None = None

    @property
    def mid_message(self) -> bool:
        return self._missing > 0 or self._fragments is not None

    def on_handshake(self, event: http11.Request | http11.Response) -> None:
        """Called with the other end's handshake, if `core` does the handshake."""

    def on_too_large(self) -> None:
        """Called when a message over the limit begins. An error can still be sent before the close."""

    # Writing

    def send(self, data: bytes, text: bool = False) -> None:
        if self.core.state is _OPEN and not self.transport.is_closing():
            mask = next(self._masks)
            header = framing.write_header(framing.TEXT if text else framing.BINARY, len(data), mask)
            body = framing.apply_mask(data, mask) if mask else data
            if len(body) < LARGE_BYTES:
                self.transport.write(header + body)
            else:
                self.transport.writelines((header, body))

    def send_split(self, head: bytes, rest: memoryview) -> None:
        """A client's binary message, given in two parts that need not be joined."""
        if self.core.state is not _OPEN or self.transport.is_closing():
            return
        mask, shift = next(self._masks), len(head) % 4
        header = framing.write_header(framing.BINARY, len(head) + len(rest), mask)
        self.transport.write(header + framing.apply_mask(head, mask))
        mask = mask[shift:] + mask[:shift]
        for at in range(0, len(rest), _PIECE_BYTES):
            if not self.transport.is_closing():
                self.transport.write(framing.apply_mask(rest[at : at + _PIECE_BYTES], mask))

    def ping(self) -> None:
        if self.core.state is _OPEN:
            self.core.send_ping(b"")
            self.flush()

    def close(self, code: int = 1000, reason: str = "") -> None:
        if self.core.state is _OPEN:
            self.core.send_close(code, reason)
            self.flush()
        self.set_reading(True)

    def abort(self) -> None:
        self.transport.abort()

    def flush(self) -> None:
        for data in self.core.data_to_send():
            if self.transport.is_closing():
                return
            if data:
                self.transport.write(data)
            elif self.transport.can_write_eof():
                self.transport.write_eof()
            else:
                self.transport.close()

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        if self.listener is not None:
            self.listener.on_writable()

    # Reading

    def set_reading(self, reading: bool) -> None:
        if reading == self.reading or self.transport.is_closing():
            return
        self.reading = reading
        if reading:
            asyncio.get_running_loop().call_soon(self._resume_reading)
        else:
            self.transport.pause_reading()

    def _resume_reading(self) -> None:
        if self._unread and not self.transport.is_closing():
            self._read(b"")
        if self.reading and not self.transport.is_closing():
            self.transport.resume_reading()

    def get_buffer(self, sizehint: int) -> memoryview:
        # The rest of a body is read straight into its place.
        return self._scratch if self._body is None else self._body[-self._missing :]

    def buffer_updated(self, nbytes: int) -> None:
        self.heard = True
        if self._body is None:
            self._read(self._scratch[:nbytes].tobytes())
        else:
            self._filled(self._body, nbytes)

    def _read(self, data: bytes) -> None:
        if self._unread:
            data = self._unread + data
        at, core = 0, self.core
        while at < len(data) and (self.reading or self._missing):
            if self._missing:
                at = self._continue_frame(data, at)
            elif core.state is not _OPEN:
                at = self._read_outside_frames(data, at)
            elif (header := framing.read_header(data, at)) is None:
                break
            else:
                at = self._start_frame(data, at, *header)
        self._unread = data[at:]

    def _read_outside_frames(self, data: bytes, at: int) -> int:
        # The handshake is fed line by line, so that the library takes no byte of a frame that follows it.
        connecting = self.core.state is protocol.State.CONNECTING
        end = (connecting and data.find(b"\n", at) + 1) or len(data)
        self._feed_library(data[at:end])
        return end

    def _start_frame(self, data: bytes, at: int, start: int, length: int, mask: bytes) -> int:
        first, limit, end = data[at], self.core.max_message_size or 2**40, start + length
        is_data = not first & 0x08
        if is_data and length + len(self._fragments or b"") > limit:
            self.on_too_large()
        if (
            (first != framing.BINARY and first != framing.TEXT)
            or self._is_client == bool(mask)
            or self._fragments is not None
            or length > limit
        ):
            self._missing = end - at
            return at
        if end <= len(data) and length < LARGE_BYTES:
            body = framing.apply_mask(data[start:end], mask) if mask else data[start:end]
            self._deliver(body, first == framing.TEXT)
            return end
        self._missing, self._mask, self._text = length, mask, first == framing.TEXT
        allocate = self.allocate if length >= LARGE_BYTES and not self._text else None
        # Unwritten pages take no memory, so a peer gains nothing by claiming a length that it never sends.
        self._body = allocate(length) if allocate else np.empty(length, np.uint8).data
        return start

    def _continue_frame(self, data: bytes, at: int) -> int:
        body, missing = self._body, self._missing
        size = min(missing, len(data) - at)
        if body is None:
            self._missing -= size
            self._feed_library(data[at : at + size])
        else:
            body[-missing:][:size] = memoryview(data)[at : at + size]
            self._filled(body, size)
        return at + size

    def _filled(self, body: memoryview, size: int) -> None:
        self._missing -= size
        if self._missing:
            return
        self._body = None
        if self._mask:
            framing.unmask_in_place(body, self._mask)
        as_is = self.allocate and len(body) >= LARGE_BYTES and not self._text
        self._deliver(cast(bytes, body) if as_is else bytes(body), self._text)

    def _deliver(self, message: bytes | bytearray, text: bool) -> None:
        if text:
            try:
                message.decode()
            except UnicodeDecodeError:
                self.core.fail(frames.CloseCode.INVALID_DATA, "a text message is not valid UTF-8")
                return self.flush()
        if self.listener is not None:
            self.listener.on_message(message, text)

    def _feed_library(self, data: bytes) -> None:
        self.core.receive_data(data)
        self.flush()
        for event in self.core.events_received():
            if not isinstance(event, frames.Frame):
                self.on_handshake(event)
            elif event.opcode in frames.DATA_OPCODES:
                self._add_fragment(event)
        # Report the close now. By the time the socket ends, the client may have reopened its stream.
        if self.core.close_rcvd is not None and not self._is_client:
            self._notify_closed()

    def _add_fragment(self, frame: frames.Frame) -> None:
        if frame.opcode is not Opcode.CONT:
            self._text = frame.opcode is Opcode.TEXT
        message = self._fragments or bytearray()
        message += frame.data
        self._fragments = None if frame.fin else message
        if frame.fin:
            self._deliver(message, self._text)

    # Opening and closing

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.core.receive_eof()
        self._unread, self._body, self._fragments = b"", None, None
        self._notify_closed()

    def _notify_closed(self) -> None:
        listener, self.listener = self.listener, None
        if listener is not None:
            close_frame = self.core.close_rcvd
            listener.on_closed(close_frame is not None and close_frame.code in frames.OK_CLOSE_CODES)

"""A websocket as callbacks, around the I/O-free core of `websockets`. Both ends use it.

There is no task or queue per connection, it always reads unless told not to, and `send` never waits.
"""

import asyncio
from collections import deque
from typing import Protocol, cast

from websockets import frames, http11, protocol
from websockets.frames import Opcode

_OPEN = protocol.State.OPEN


class Listener(Protocol):
    def on_message(self, data: bytes | bytearray, text: bool) -> None: ...
    def on_writable(self) -> None: ...
    def on_closed(self, clean: bool) -> None: ...


class WebSocket(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, core: protocol.Protocol) -> None:
        self.core = core
        self.listener: Listener | None = None
        self.writable = True
        self.reading = True
        #: Set by any byte that arrives; cleared by whoever watches for a dead link.
        self.heard = False
        #: Whether the last bytes that arrived completed nothing.
        self.mid_message = False
        self._events: deque[protocol.Event] = deque()
        self._fragments = bytearray()
        self._fragments_are_text = False

    def on_handshake(self, event: http11.Request | http11.Response) -> None:
        raise NotImplementedError

    def on_broken(self, error: Exception) -> None:
        """The other end broke the websocket protocol. The close frame has not been written yet."""

    def send(self, data: bytes, text: bool = False) -> None:
        if self.core.state is _OPEN:
            if text:
                self.core.send_text(data)
            else:
                self.core.send_binary(data)
            self.flush()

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

    def set_reading(self, reading: bool) -> None:
        if reading == self.reading or self.transport.is_closing():
            return
        self.reading = reading
        if reading:
            asyncio.get_running_loop().call_soon(self._read_on)
        else:
            self.transport.pause_reading()

    def _read_on(self) -> None:
        self._dispatch()
        if self.reading and not self.transport.is_closing():
            self.transport.resume_reading()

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

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.heard = True
        core, intact = self.core, self.core.parser_exc is None
        core.receive_data(data)
        if intact and core.parser_exc is not None:
            self.on_broken(core.parser_exc)
        events = core.events_received()
        self.mid_message = not events
        self._events += events
        self.flush()
        self._dispatch()

    def _dispatch(self) -> None:
        while self._events and self.reading and not self.transport.is_closing():
            event = self._events.popleft()
            if not isinstance(event, frames.Frame):
                self.on_handshake(event)
            elif self.listener is None or event.opcode not in frames.DATA_OPCODES:
                pass
            elif event.fin and event.opcode is not Opcode.CONT:
                self.listener.on_message(cast(bytes, event.data), event.opcode is Opcode.TEXT)
            else:
                self._add_fragment(event, self.listener)

    def _add_fragment(self, frame: frames.Frame, listener: Listener) -> None:
        if frame.opcode is not Opcode.CONT:
            self._fragments_are_text = frame.opcode is Opcode.TEXT
        self._fragments += frame.data
        if frame.fin:
            data, self._fragments = self._fragments, bytearray()
            listener.on_message(data, self._fragments_are_text)

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        if self.listener is not None:
            self.listener.on_writable()

    def connection_lost(self, exc: Exception | None) -> None:
        self.core.receive_eof()
        self._events.clear()
        listener, self.listener = self.listener, None
        if listener is not None:
            farewell = self.core.close_rcvd
            listener.on_closed(farewell is not None and farewell.code in frames.OK_CLOSE_CODES)

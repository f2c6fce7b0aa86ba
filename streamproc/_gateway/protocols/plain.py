"""Plain mode: options in the URL, a frame in each message, and replies as JSON."""

import re

import msgspec
from aiohttp import web

from streamproc import errors
from streamproc._gateway.protocols.native import StreamSocket, server_options, switch
from streamproc._gateway.protocols.replies import CONVERTER, JsonReplies
from streamproc._gateway.request import query
from streamproc._gateway.routes import ENGINE
from streamproc._gateway.websocket import ClientSocket
from streamproc._protocol import codec, json_text, wire
from streamproc._router.record import Caller

#: Sent to the worker in place of an invalid message. It fails there, so its `bad_frame` comes in order.
_UNREADABLE = codec.encode(msgspec.msgpack.Ext(0, b""))
_STOP = re.compile(rb"stop(?: +(\d+))?")


class Plain(StreamSocket):
    @classmethod
    def speaks_text(cls, request: web.Request) -> bool:
        return True

    def __init__(self, request: web.Request, caller: Caller, socket: ClientSocket) -> None:
        super().__init__(request, caller, socket)
        self._replies = JsonReplies(socket, request.app[CONVERTER], caller.space, self.on_writable)
        self._query = query(request)
        self._max_elements = request.app[ENGINE].port.limits.max_elements
        #: By `seq`, what was wrong with each message that went as `_UNREADABLE`.
        self._faults: dict[int, str] = {}
        self._close_reason = ""
        #: A stream that is carried on has its frames numbered from where `opened` says, so they must wait.
        self._awaits_seq = False
        self._has_room = True

    def start(self) -> None:
        try:
            request = _opening(self._query)
        except errors.BadOptions as error:
            return self.fail(error)
        self._connection.resumable = self._awaits_seq = isinstance(request, wire.OpenWriteThrough)
        self.set_reading(True)
        self._connection.open(request)

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        if not self.has_stream:
            return
        if text and len(data) < 16 and data.strip() == b"close":
            return self._connection.close()
        if text and len(data) < 32 and (stop := _STOP.fullmatch(data.strip())):
            return self._connection.stop(int(stop[1]) if stop[1] else None)
        self._connection.submit_next(self._from_json(data) if text else codec.encode(data))

    def _from_json(self, text: bytes | bytearray) -> bytes:
        try:
            return json_text.to_frame(text, self._max_elements)
        except json_text.TooManyElements as error:
            fault = str(error)
        except codec.DECODE_ERRORS as error:
            fault = f"a text message is JSON, or the word stop or close: {str(error)[:200]}"
        self._faults[self._connection.next_seq] = fault
        return _UNREADABLE

    def set_reading(self, reading: bool) -> None:
        self._has_room = reading
        super().set_reading(reading and not self._awaits_seq)

    def send(self, message: wire.ServerMessage) -> None:
        if self._awaits_seq and isinstance(message, wire.Opened):
            self._connection.next_seq, self._awaits_seq = message.next_seq, False
            self.set_reading(self._has_room)
        if isinstance(message, wire.Failure | wire.FrameDropped):
            if message.seq is None:
                # A client that is busy sending may see only the close frame, so that has the error too.
                self._close_reason = f"{message.code}: {message.message}"
            elif fault := self._faults.pop(message.seq, None):
                message = wire.error("bad_frame", fault, message.seq)
        self._replies.send(message)

    @property
    def writable(self) -> bool:
        return self._replies.writable

    def close(self) -> None:
        if self._awaits_seq:
            super().set_reading(True)  # to hear the client's answer
        self._replies.close(self._close_reason)


def _opening(query: list[tuple[str, str]]) -> wire.Open:
    options = server_options(query, ["_mode", "_adopt", "_token"], strict=False)
    if (mode := options.pop("_mode", "lossless")) not in ("lossless", "live"):
        raise errors.BadOptions(f"_mode is 'lossless' or 'live', not {mode[:100]!r}")
    adopt, token = switch(options, "_adopt"), options.pop("_token", None)
    data = msgspec.Raw(codec.encode(options))
    if adopt or token is not None:
        return wire.OpenWriteThrough(
            data, "live" if mode == "live" else "lossless", token=token, adopt=True, create=True
        )
    return wire.Open(data, "live" if mode == "live" else "lossless")

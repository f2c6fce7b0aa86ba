"""Plain mode: options in the URL, a frame in each message, and replies as JSON."""

import msgspec
from aiohttp import web

from streamproc import errors
from streamproc._gateway.protocols.native import StreamSocket, server_options
from streamproc._gateway.protocols.replies import CONVERTER, JsonReplies
from streamproc._gateway.request import query
from streamproc._gateway.routes import ENGINE
from streamproc._gateway.websocket import ClientSocket
from streamproc._protocol import codec, wire
from streamproc._router.record import Caller

#: Sent to the worker in place of an invalid message. It fails there, so its `bad_frame` comes in order.
_UNREADABLE = codec.encode(msgspec.msgpack.Ext(0, b""))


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

    def start(self) -> None:
        try:
            options, live = _options(self._query)
        except errors.BadOptions as error:
            return self.fail(error)
        self._connection.open(wire.Open(msgspec.Raw(codec.encode(options)), "live" if live else "lossless"))

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        if not self.has_stream:
            return
        if text and len(data) < 16 and data.strip() == b"close":
            return self._connection.close()
        self._connection.submit_next(self._from_json(data) if text else codec.encode(data))

    def _from_json(self, text: bytes | bytearray) -> bytes:
        limit = self._max_elements
        # Counted before anything is allocated: every element follows one of these marks.
        if len(text) > limit and sum(map(text.count, b",:[{")) > limit:
            fault = f"the JSON has more than the limit of {limit} elements (--max-elements)"
        else:
            try:
                return codec.encode(msgspec.json.decode(text))
            except codec.DECODE_ERRORS as error:
                fault = f"a text message is JSON or the word close: {str(error)[:200]}"
        self._faults[self._connection.next_seq] = fault
        return _UNREADABLE

    def send(self, message: wire.ServerMessage) -> None:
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
        self._replies.close(self._close_reason)


def _options(query: list[tuple[str, str]]) -> tuple[dict[str, str], bool]:
    """The handler's options, and whether the mode is live."""
    options = server_options(query, ["_mode"], strict=False)
    if (mode := options.pop("_mode", "lossless")) not in ("lossless", "live"):
        raise errors.BadOptions(f"_mode is 'lossless' or 'live', not {mode[:100]!r}")
    return options, mode == "live"

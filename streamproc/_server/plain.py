"""Plain mode: options in the URL, a frame in each message, and replies as JSON."""

import msgspec

from streamproc import errors
from streamproc._protocol import codec, json_text, wire
from streamproc._router.record import StreamName
from streamproc._router.router import Router
from streamproc._server.text_peer import TextPeer
from streamproc._websocket import WebSocket
from streamproc._worker.arguments import unknown

#: No worker can decode this, so a message that is no frame gets its `bad_frame` in its turn.
_UNREADABLE = codec.encode(msgspec.msgpack.Ext(0, b""))


class PlainPeer(TextPeer):
    def __init__(self, router: Router, socket: WebSocket, name: StreamName, max_streams: int | None) -> None:
        super().__init__(router, socket, name, max_streams)
        #: By `seq`, what was wrong with each message that went as `_UNREADABLE`.
        self._faults: dict[int, str] = {}

    def start(self, query: list[tuple[str, str]]) -> None:
        try:
            self._open(*_options(query))
        except errors.BadOptions as error:
            self.connection.fail(wire.error(error.code, str(error)))

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        if self.connection.session is None:
            return
        if not text:
            self._submit(codec.encode(data))
        elif len(data) < 16 and data.strip() == b"close":
            self.connection.receive(wire.Close())
        else:
            self._submit(self._from_json(data))

    def _from_json(self, text: bytes | bytearray) -> bytes:
        limit = self._router.limits.max_elements
        # Counted before anything is allocated: every element follows one of these marks.
        if len(text) > limit and sum(map(text.count, b",:[{")) > limit:
            fault = f"the JSON has more than the limit of {limit} elements (--max-elements)"
        else:
            try:
                return codec.encode(msgspec.json.decode(text))
            except codec.DECODE_ERRORS as error:
                fault = f"a text message is JSON or the word close: {str(error)[:200]}"
        self._faults[self._next_seq] = fault
        return _UNREADABLE

    def send(self, message: wire.ServerMessage) -> None:
        if isinstance(message, wire.Error | wire.Dropped):
            if message.seq is None:
                # For a client that was sending, and so sees only the close.
                self._farewell = 1000, f"{message.code}: {message.message}"
            elif fault := self._faults.pop(message.seq, None):
                message = wire.error("bad_frame", fault, message.seq)
        self._write(self.encode(message))

    @staticmethod
    def encode(message: wire.ServerMessage) -> bytes:
        if not isinstance(message, wire.Result | wire.Partial | wire.Closed):
            return json_text.encode(message)
        try:
            data = msgspec.Raw(json_text.encode(codec.decode(message.data)))
        except codec.DECODE_ERRORS as error:
            if not isinstance(message, wire.Partial):
                seq = message.seq if isinstance(message, wire.Result) else None
                reason = f"the result cannot be sent as JSON: {error}"
                return json_text.encode(wire.error("handler_error", reason, seq))
            data = msgspec.Raw(b"null")  # an error would pass for the frame's outcome
        return json_text.encode(msgspec.structs.replace(message, data=data))


def _options(query: list[tuple[str, str]]) -> tuple[dict[str, str], bool]:
    """The handler's options, and whether the mode is live."""
    options: dict[str, str] = {}
    for name, value in query:
        if name in options:
            raise errors.BadOptions(f"the option {name[:100]!r} is given twice; write a list as a,b")
        if name.startswith("_") and name != "_mode":
            raise errors.BadOptions(unknown("server option", name, ["_mode"]))
        options[name] = value
    if (mode := options.pop("_mode", "lossless")) not in ("lossless", "live"):
        raise errors.BadOptions(f"_mode is 'lossless' or 'live', not {mode[:100]!r}")
    return options, mode == "live"

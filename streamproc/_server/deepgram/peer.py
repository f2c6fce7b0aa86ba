"""One `/v1/listen` connection: audio and control messages in, transcripts out."""

import hashlib
import re
from collections import deque

import msgspec

from streamproc._protocol import codec, wire
from streamproc._router.record import StreamName
from streamproc._router.router import Router
from streamproc._server.deepgram import transcript
from streamproc._server.deepgram.query import Listening
from streamproc._server.text_peer import TextPeer
from streamproc._websocket import WebSocket

HANDLER = "speech"

_FLUSH = codec.encode({"flush": True})
_CONTAINERS = {
    "WAV": rb"RIFF",
    "Ogg": rb"OggS",
    "WebM": rb"\x1a\x45\xdf\xa3",
    "FLAC": rb"fLaC",
    "MP4": rb"....ftyp",
    "MP3 or AAC": rb"ID3|\xff[\xe3\xf1\xf2\xf3\xf9\xfa\xfb]",
}
#: By error code, where it is not 1011 (the server's fault).
_CLOSE_CODES = {
    **dict.fromkeys(["bad_options", "bad_frame", "bad_message", "unknown_handler"], 1008),
    **dict.fromkeys(["overloaded", "unavailable"], 1013),
    "shutting_down": 1001,
}


class _Control(msgspec.Struct):
    type: str


class DeepgramPeer(TextPeer):
    def __init__(
        self,
        router: Router,
        socket: WebSocket,
        name: StreamName,
        max_streams: int | None,
        listening: Listening,
    ) -> None:
        super().__init__(router, socket, name, max_streams)
        self._closing = False
        self._listening = listening
        self._transcript = transcript.Transcript(name.id, listening)
        self._bytes = 0
        self._hash = hashlib.sha256()
        #: For each frame without an outcome: the seconds of audio up to its end, and whether it is a flush.
        self._pending: deque[tuple[float, bool]] = deque()

    def start(self) -> None:
        self._open(self._listening.options)

    @property
    def _seconds(self) -> float:
        return self._bytes / self._listening.bytes_per_second

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        # A microphone's last chunks often cross CloseStream, and must not cost the last words.
        if self._closing or self.connection.session is None:
            return
        if text:
            self._control(data)
        elif not data:  # how older clients close
            self._close_stream()
        elif not self._bytes and self._listening.may_be_container and (name := _container(data)):
            reason = f"{name} audio is not supported; send raw samples, with encoding and sample_rate"
            self.connection.fail(wire.error("bad_frame", reason))
        else:
            self._bytes += len(data)
            self._hash.update(data)
            self._pending.append((self._seconds, False))
            self._submit(codec.encode(data))

    def _control(self, text: bytes | bytearray) -> None:
        try:
            kind = msgspec.json.decode(text, type=_Control).type
        except codec.DECODE_ERRORS:
            return self._complain('a text message is JSON with a "type"; audio goes in binary messages')
        if kind == "KeepAlive":
            self.connection.keep_alive()
        elif kind == "Finalize":
            self._pending.append((self._seconds, True))
            self._submit(_FLUSH)
        elif kind == "CloseStream":
            self._close_stream()
        else:
            self._complain(f"{kind[:40]!r} is not supported; use KeepAlive, Finalize or CloseStream")

    def _close_stream(self) -> None:
        self._closing = True
        self.connection.receive(wire.Close())

    def _complain(self, reason: str) -> None:
        if self.writable:  # no window bounds these
            self._write(self.encode(wire.error("bad_message", reason)))

    def send(self, message: wire.ServerMessage) -> None:
        if isinstance(message, wire.Error):
            return self._give_up(message)
        if not isinstance(message, wire.Result | wire.Closed):
            return
        try:
            heard = transcript.decode(message.data)
        except codec.DECODE_ERRORS as error:
            return self._give_up(wire.error("handler_error", f"the result is no transcript: {error}"))
        last = isinstance(message, wire.Closed)
        seconds, finalize = (self._seconds, False) if last else self._pending.popleft()
        for each in self._transcript.messages(heard, seconds, finalize):
            self._write(msgspec.json.encode(each))
        if last:
            self._write(msgspec.json.encode(self._transcript.metadata(seconds, self._hash.hexdigest())))

    def _give_up(self, error: wire.Error) -> None:
        """Also for one frame's error: the protocol cannot say that some audio went unheard."""
        self._closing = True
        self._farewell = _CLOSE_CODES.get(error.code, 1011), error.message
        self._write(self.encode(error))
        self.close()

    @staticmethod
    def encode(error: wire.Error) -> bytes:
        return msgspec.json.encode({"type": "Error", "variant": error.code, "description": error.message})


def _container(audio: bytes | bytearray) -> str | None:
    return next((name for name, start in _CONTAINERS.items() if re.match(start, audio, re.DOTALL)), None)

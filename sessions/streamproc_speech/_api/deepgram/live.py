"""One `/v1/listen` connection: audio and control messages in, transcripts out."""

import hashlib
import re
from collections import deque
from typing import Any

import msgspec
from aiohttp import web

from streamproc import BadFrame, BadMessage, Error
from streamproc.protocols import Conversation
from streamproc_speech._api import HANDLER, failures, result_types
from streamproc_speech._api.deepgram import query
from streamproc_speech._api.deepgram.messages import ChannelMessages
from streamproc_speech._api.deepgram.shapes import Message, RequestInfo, warnings

#: How WebM, Ogg, FLAC, and MP3 or AAC start. Bare Opus packets have no mark, and would be heard as noise.
_HEADER = re.compile(rb"\x1a\x45\xdf\xa3|OggS|fLaC|ID3|\xff[\xe0-\xff]")
_HEADER_BYTES = 4


class _ControlMessage(msgspec.Struct):
    type: str


class DeepgramConnection(Conversation):
    def __init__(self, request: web.Request) -> None:
        self._live = query.live(list(request.query.items()))
        self._receipt = RequestInfo()
        self.headers = self._receipt.headers
        self._transcripts: dict[tuple[int, int], ChannelMessages] = {}
        self._opening, self._closing = True, False
        self._head = b""
        self._hash = hashlib.sha256()
        #: For each frame without an outcome, whether it is a flush.
        self._pending: deque[bool] = deque()
        self._warnings: deque[str] = deque(maxlen=100)

    def on_start(self) -> None:
        self.open(HANDLER, self._live.options, self._receipt.id)
        # An empty frame's result shows that the options were taken. No audio is read until then.
        self.submit(b"")
        self.pause()

    def on_message(self, data: bytes, text: bool) -> None:
        # A microphone's last chunks often come after CloseStream. Refusing them would lose the last words.
        if self._closing:
            return
        if text:
            self._control(data)
        elif data:
            self._audio(data)
        else:  # how older clients close
            self._close_stream()

    def _audio(self, data: bytes) -> None:
        self._head += data[: _HEADER_BYTES - len(self._head)]
        if (encoding := self._live.compressed) and self._head[3:] and not _HEADER.match(self._head):
            reason = f"{encoding} audio must start with its header; Opus needs WebM or Ogg around it"
            return self.on_error(BadFrame(reason))
        self._hash.update(data)
        self._pending.append(False)
        self.submit(data)

    def _control(self, text: bytes) -> None:
        try:
            kind = msgspec.json.decode(text, type=_ControlMessage).type
        except (msgspec.DecodeError, RecursionError):
            return self._complain('a text message is JSON with a "type"; audio goes in binary messages')
        if kind == "KeepAlive":
            self.keep_alive()
        elif kind == "Finalize":
            self._pending.append(True)
            self.submit({"flush": True})
        elif kind == "CloseStream":
            self._close_stream()
        else:
            self._complain(f"{kind[:40]!r} is not supported; use KeepAlive, Finalize or CloseStream")

    def _close_stream(self) -> None:
        self._closing = True
        self.end()

    def _complain(self, reason: str) -> None:
        if self.writable:  # A client that sends without reading must not fill the buffer.
            self.send(_message(BadMessage(reason)))

    def on_result(self, result: Any) -> None:
        if self._opening:
            self._opening = False
            self.resume()
        else:
            self._pass_on(result, self._pending.popleft())

    def on_final(self, final: Any) -> None:
        last = self._pass_on(final, finalize=False)
        metadata = self._receipt.metadata(last.seconds, last.channels, self._hash.hexdigest())
        self.send({"type": "Metadata"} | metadata | self._take_warnings())
        self.hang_up()

    def _pass_on(self, result: Any, finalize: bool) -> result_types.SpeechResult:
        so_far = result_types.read(result)
        # Until the first samples only the query tells the channels. A container's header may name others.
        options = self._live.options
        so_far.channels = so_far.channels or (options["channels"] if "split_channels" in options else 1)
        self._warnings += [
            f"the audio is damaged from {span.start} s to {span.end} s" for span in so_far.lost
        ]
        for index in ((number, so_far.channels) for number in range(so_far.channels)):
            if index not in self._transcripts:
                self._transcripts[index] = ChannelMessages(self._receipt, self._live, index)
            for message in self._transcripts[index].messages(so_far, finalize):
                self.send(message | self._take_warnings() if message["type"] == "Results" else message)
        return so_far

    def _take_warnings(self) -> Message:
        """They ride on the next message, since Deepgram's SDK gives None for one of a new type."""
        taken = warnings(self._warnings)
        self._warnings.clear()
        return taken

    def on_error(self, error: Error) -> None:
        """Even one frame's error ends the stream, since the protocol cannot say that audio was skipped."""
        self.send(_message(error))
        self.hang_up(failures.close_code(error), str(error))


def _message(error: Error) -> dict[str, str]:
    return {"type": "Error", "variant": error.code, "description": str(error)}

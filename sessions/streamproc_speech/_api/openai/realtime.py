"""One `/v1/realtime` connection: the client's events in, transcription events out."""

from collections import deque
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec
from aiohttp import web

from streamproc import BadOptions, Error
from streamproc.protocols import Conversation, Refused
from streamproc_speech._api import HANDLER, failures, result_types
from streamproc_speech._api.openai import shapes
from streamproc_speech._api.openai.items import RealtimeItems, new_id
from streamproc_speech._api.openai.session import SessionConfig, is_flat
from streamproc_speech._api.openai.shapes import BadParam, Message

_MAX_SESSION_BYTES = 2**16


class _ClientEvent(msgspec.Struct):
    type: str
    event_id: str | None = None
    #: Base64 in the JSON.
    audio: bytes | None = None
    #: Parsed only once its size is known.
    session: msgspec.Raw = msgspec.Raw()


class _SessionUpdate(NamedTuple):
    settings: SessionConfig
    event: _ClientEvent
    flat: bool


class RealtimeConnection(Conversation):
    """A stream's options are fixed, so an update that changes them ends one stream and opens the next."""

    def __init__(self, request: web.Request) -> None:
        if (intent := request.query.get("intent", "transcription")) != "transcription":
            raise BadParam(
                "intent", f"this server only transcribes; the intent {intent[:40]!r} is not supported"
            )
        offers = request.headers.get("OpenAI-Beta", "") + request.headers.get("Sec-WebSocket-Protocol", "")
        self._beta = "realtime=v1" in offers or "openai-beta.realtime-v1" in offers
        self._greeting = "transcription_session" if self._beta and "intent" in request.query else "session"
        self._id = new_id("sess")
        self._settings = SessionConfig()
        self._items = RealtimeItems(self._beta)
        self._has_audio = False
        #: The update in progress, while one stream ends and the next opens. The client's next events wait for
        #: it.
        self._update: _SessionUpdate | None = None
        #: What each frame without an outcome was sent for.
        self._pending: deque[Literal["append", "commit", "clear", "update"]] = deque()

    def on_start(self) -> None:
        self.open(HANDLER, self._settings.options(), self._id)
        self._describe(f"{self._greeting}.created", self._beta)

    # From the client

    def on_message(self, data: bytes, text: bool) -> None:
        try:
            event = msgspec.json.decode(data, type=_ClientEvent)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            reason = f"an event is JSON with a type, and its audio is base64: {error}"
            return self._complain(BadParam(None, reason, "invalid_event"), None)
        try:
            self._obey(event)
        except BadParam as invalid:
            self._complain(invalid, event)

    def _obey(self, event: _ClientEvent) -> None:
        match event.type:
            case "input_audio_buffer.append":
                if event.audio is None:
                    raise BadParam("audio", "the event has no audio", "missing_required_parameter")
                self._has_audio |= bool(event.audio)
                self._pending.append("append")
                self.submit(event.audio)
            case "input_audio_buffer.commit":
                if not self._has_audio:
                    raise BadParam(None, "the audio buffer is empty", "input_audio_buffer_commit_empty")
                self._flush("commit")
            case "input_audio_buffer.clear":
                self._flush("clear")
            case "session.update" | "transcription_session.update":
                self._begin_update(event)
            case other:
                raise BadParam("type", f"{other[:60]!r} is not supported; this server only transcribes")

    def _flush(self, purpose: Literal["commit", "clear"]) -> None:
        self._has_audio = False
        self._pending.append(purpose)
        self.submit({"flush": True})

    def _begin_update(self, event: _ClientEvent) -> None:
        if not 0 < len(event.session) <= _MAX_SESSION_BYTES:
            raise BadParam("session", f"the session must be an object of up to {_MAX_SESSION_BYTES} bytes")
        try:
            session = msgspec.json.decode(event.session, type=Message)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadParam("session", f"the session is not valid: {error}") from None
        flat = event.type.startswith("transcription") or is_flat(session)
        self._update = _SessionUpdate(self._settings.updated(session), event, flat)
        self.pause()
        if self._update.settings.options() == self._settings.options():
            self._confirm_update()
        else:
            self.end()

    def _confirm_update(self) -> None:
        """Sends an empty frame. Its result follows all earlier ones, and shows the options to be valid."""
        self._pending.append("update")
        self.submit(b"")

    # From the handler

    def on_result(self, result: Any) -> None:
        so_far, purpose = result_types.read(result), self._pending.popleft()
        if purpose == "clear":
            return self._tell([self._items.clear(so_far)])
        self._tell(self._items.hear(so_far, self._settings, commit=purpose == "commit"))
        if purpose == "update":
            assert self._update is not None
            (self._settings, event, flat), self._update = self._update, None
            self._describe(f"{event.type}d", flat)
            self.resume()

    def on_final(self, final: Any) -> None:
        assert self._update is not None
        self._tell(self._items.hear(result_types.read(final), self._settings))
        self._items.next_stream()
        self.open(HANDLER, self._update.settings.options(), self._id)
        self._confirm_update()

    def on_error(self, error: Error) -> None:
        if isinstance(error, BadOptions) and self._update and list(self._pending) == ["update"]:
            self._complain(BadParam("session", str(error)), self._update.event)
            self._update = None
            self._pending.clear()
            self.open(HANDLER, self._settings.options(), self._id)
            return self.resume()
        # Even one frame's error ends the session, since going on would leave a hole in an item's text.
        self._tell([{"type": "error", "error": shapes.error(failures.refused(error)) | {"code": error.code}}])
        self.hang_up(failures.close_code(error), str(error))

    # To the client

    def _describe(self, kind: str, flat: bool) -> None:
        self._tell([{"type": kind, "session": {"id": self._id} | self._settings.described(flat)}])

    def _complain(self, refused: Refused, cause: _ClientEvent | None) -> None:
        if self.writable:  # A client that sends without reading must not fill the buffer.
            about = {"event_id": cause.event_id if cause else None}
            self._tell([{"type": "error", "error": shapes.error(refused) | about}])

    def _tell(self, events: Iterable[Message]) -> None:
        for event in events:
            self.send({"event_id": new_id("event")} | event)

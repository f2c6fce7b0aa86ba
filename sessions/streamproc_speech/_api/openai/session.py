"""A Realtime session's settings, in the current dialect (nested) and the beta's (flat)."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from streamproc_speech._api.openai.shapes import BadParam, Message, hints

#: Each format's name in the beta, and its encoding for the handler.
_FORMATS = {
    "audio/pcm": ("pcm16", "s16le"),
    "audio/pcmu": ("g711_ulaw", "mulaw"),
    "audio/pcma": ("g711_alaw", "alaw"),
}
#: The beta's name for each field of `audio.input`.
_FLAT = {
    "format": "input_audio_format",
    "transcription": "input_audio_transcription",
    "turn_detection": "turn_detection",
    "noise_reduction": "input_audio_noise_reduction",
}
#: At OpenAI, these send text ahead of a commit, and by default detect no turns. Their clients count on both.
_STREAMING_MODELS = ("gpt-realtime-whisper", "gpt-live-transcribe")
#: `semantic_vad` is answered with a plain pause, of these lengths.
_SILENCE_MS = {"high": 500, "medium": 800, "auto": 800, "low": 1500}
_LOGPROBS = "item.input_audio_transcription.logprobs"

_Milliseconds = Annotated[int, Meta(ge=0, le=3_600_000)]


class _InputFormat(Struct, omit_defaults=True):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"]
    rate: int | None = None


class _TranscriptionSettings(Struct, omit_defaults=True):
    model: str | None = None
    language: str | None = None
    languages: list[str] | None = None
    prompt: str | None = None
    keywords: list[str] | None = None


class TurnDetection(Struct):
    type: Literal["server_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    prefix_padding_ms: _Milliseconds = 300
    silence_duration_ms: _Milliseconds = 500


class SessionConfig(Struct):
    format: _InputFormat = msgspec.field(default_factory=lambda: _InputFormat("audio/pcm", 24000))
    transcription: _TranscriptionSettings | None = None
    #: Unset until the client chooses.
    turn_detection: TurnDetection | UnsetType | None = UNSET
    include: list[Literal["item.input_audio_transcription.logprobs"]] | None = None

    @property
    def streaming(self) -> bool:
        return bool(self.transcription and (self.transcription.model or "").startswith(_STREAMING_MODELS))

    @property
    def turns(self) -> TurnDetection | None:
        if self.turn_detection is UNSET:
            return None if self.streaming else TurnDetection()
        return self.turn_detection

    @property
    def logprobs(self) -> bool:
        return _LOGPROBS in (self.include or ())

    def options(self) -> dict[str, Any]:
        """The handler's options. They ask for no interims, since a delta cannot be taken back."""
        given = self.transcription or _TranscriptionSettings()
        languages = [given.language] if given.language else given.languages or []
        options = hints(languages, given.prompt or "", given.keywords or []) | {
            "encoding": _FORMATS[self.format.type][1],
            "sample_rate": self.format.rate or (24000 if self.format.type == "audio/pcm" else 8000),
            "interim": False,
            "words": self.logprobs,
            "details": True,
            "trim_prompt": True,
        }
        if turns := self.turns:
            options |= {"endpointing": turns.silence_duration_ms / 1000, "vad_threshold": turns.threshold}
        return options

    def updated(self, session: Message) -> "SessionConfig":
        """A copy with the client's changes. Fields that only a spoken conversation has are ignored."""
        if session.get("type", "transcription") != "transcription":
            raise BadParam(
                "session.type", "this server only transcribes; the session's type is 'transcription'"
            )
        try:
            changes = _changes(session)
            if isinstance(given := changes.get("transcription"), dict):
                kept = msgspec.to_builtins(self.transcription) or {}
                if given.keys() & {"language", "languages"}:
                    kept |= {"language": None, "languages": None}
                changes["transcription"] = kept | given
            return msgspec.convert(msgspec.to_builtins(self) | changes, SessionConfig)
        except msgspec.ValidationError as error:
            raise BadParam("session", f"the session is not valid: {str(error)[:300]}") from None

    def described(self, flat: bool) -> Message:
        fields = msgspec.to_builtins(replace(self, turn_detection=self.turns)) | {"noise_reduction": None}
        described = {"object": "realtime.transcription_session", "include": fields.pop("include")}
        if not flat:
            return described | {"type": "transcription", "audio": {"input": fields}}
        fields["format"] = _FORMATS[self.format.type][0]
        return described | {_FLAT[name]: value for name, value in fields.items()}


def is_flat(session: Message) -> bool:
    return "audio" not in session and not session.keys().isdisjoint(_FLAT.values())


class _SessionAudio(Struct):
    input: Message = {}


def _changes(session: Message) -> Message:
    """Either dialect as fields of `SessionConfig`."""
    given = {name: session[flat] for name, flat in _FLAT.items() if flat in session}
    given |= msgspec.convert(session.get("audio") or {}, _SessionAudio).input
    if "include" in session:
        given["include"] = session["include"]
    format = given.pop("format", None)
    if isinstance(format, str):
        format = {"type": next((new for new, (old, _) in _FORMATS.items() if old == format), format)}
    if format is not None:
        given["format"] = {"type": "audio/pcm"} | msgspec.convert(format, Message)
    if isinstance(turns := given.get("turn_detection"), dict):
        # Clients write null for a default.
        turns = {name: value for name, value in turns.items() if value is not None}
        if turns.get("type") == "semantic_vad":
            eagerness = str(turns.get("eagerness"))
            turns = {"silence_duration_ms": _SILENCE_MS.get(eagerness, _SILENCE_MS["auto"])}
        given["turn_detection"] = turns
    return given

"""OpenAI's protocols for files and for Realtime transcription, over the handler named `speech`."""

from functools import partial

from streamproc.protocols import Route
from streamproc_speech._api import HANDLER
from streamproc_speech._api.openai import files, models
from streamproc_speech._api.openai.realtime import RealtimeConnection
from streamproc_speech._api.openai.shapes import refusal

_route = partial(Route, needs=HANDLER, refusal=refusal)

ROUTES = [
    _route("POST", "/v1/audio/transcriptions", partial(files.answer, task="transcribe")),
    _route("POST", "/v1/audio/translations", partial(files.answer, task="translate")),
    _route("GET", "/v1/realtime", RealtimeConnection.answer),
    _route("GET", "/v1/models", models.every),
    _route("GET", "/v1/models/{name:.+}", models.one),
]

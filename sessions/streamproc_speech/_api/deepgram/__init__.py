"""Deepgram's protocols for live audio and for files, over the handler named `speech`."""

from streamproc.protocols import Route
from streamproc_speech._api import HANDLER
from streamproc_speech._api.deepgram import files
from streamproc_speech._api.deepgram.live import DeepgramConnection
from streamproc_speech._api.deepgram.shapes import refusal

ROUTES = [
    Route("GET", "/v1/listen", DeepgramConnection.answer, needs=HANDLER, refusal=refusal),
    Route("POST", "/v1/listen", files.transcribe, needs=HANDLER, refusal=refusal),
]

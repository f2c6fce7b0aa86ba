"""`POST /v1/listen`: the body is a file, and the answer its transcript."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
from aiohttp import web

from streamproc_speech._api import result_types
from streamproc_speech._api.deepgram import query
from streamproc_speech._api.deepgram.shapes import Message, RequestInfo, alternative, warnings
from streamproc_speech._api.failures import bad_request
from streamproc_speech._api.result_types import ResultSegment, ResultWord
from streamproc_speech._api.uploads import spool
from streamproc_speech._api.uploads.recording import Recording
from streamproc_speech._text import SENTENCE_END

_Part = TypeVar("_Part", bound=ResultWord)

_PARAGRAPH_PAUSE_S, _PARAGRAPH_SENTENCES = 1.5, 5


async def transcribe(request: web.Request) -> web.Response:
    asked, receipt = query.prerecorded(list(request.query.items())), RequestInfo()
    async with spool.hold(request) as upload:
        async for data in request.content.iter_any():
            # JSON is told by the body, since clients send JSON and audio alike under any content type.
            if not upload.size and data.lstrip().startswith(b"{") and b'"url"' in data[:1024]:
                raise bad_request('"url" is not supported: this server fetches nothing; send the file itself')
            await upload.write(data)
        recording = Recording(request, upload, asked.options)
        await recording.transcribe()
    metadata = receipt.metadata(recording.seconds, recording.channels, upload.sha256.hexdigest())

    metadata |= warnings(recording.warnings)

    def encode() -> bytes:
        return msgspec.json.encode({"metadata": metadata, "results": _results(recording, asked)})

    # Hours of words take too long for the gateway's loop.
    body = await asyncio.to_thread(encode)
    return web.Response(
        body=body, content_type="application/json", headers=receipt.headers | recording.headers
    )


def _results(recording: Recording, asked: query.PrerecordedQuery) -> Message:
    detected = asked.options["language"] == "auto"
    channels, utterances = [], []
    for number in range(recording.channels):
        segments = [segment for segment in recording.segments if (segment.channel or 0) == number]
        best = alternative(segments, detected)
        if asked.paragraphs:
            best["paragraphs"] = _paragraphs(segments)
        language = {"detected_language": best["languages"][0]} if "languages" in best else {}
        channels.append({"alternatives": [best]} | language)
        if asked.utterance_gap_seconds is not None:
            utterances += [
                alternative(run, detected) | _span(run) | {"channel": number, "id": str(uuid.uuid4())}
                for run in _runs(segments, _pause(asked.utterance_gap_seconds))
            ]
    if asked.utterance_gap_seconds is None:
        return {"channels": channels}
    return {"channels": channels, "utterances": sorted(utterances, key=lambda each: each["start"])}


def _paragraphs(segments: Sequence[ResultSegment]) -> Message:
    paragraphs, texts = [], []
    words = [word for segment in segments for word in segment.words]
    for passage in _runs(words, _pause(_PARAGRAPH_PAUSE_S)):
        sentences = _runs(passage, lambda word, _: bool(SENTENCE_END.search(word.text)))
        for first in range(0, len(sentences), _PARAGRAPH_SENTENCES):
            group = sentences[first : first + _PARAGRAPH_SENTENCES]
            whole = [word for sentence in group for word in sentence]
            described = [{"text": result_types.text(sentence)} | _span(sentence) for sentence in group]
            paragraphs.append({"sentences": described, "num_words": len(whole)} | _span(whole))
            texts.append(result_types.text(whole))
    return {"transcript": "\n" + "\n\n".join(texts), "paragraphs": paragraphs}


def _runs(parts: Sequence[_Part], parted: Callable[[ResultWord, ResultWord], bool]) -> list[list[_Part]]:
    runs: list[list[_Part]] = []
    for part in parts:
        if not runs or parted(runs[-1][-1], part):
            runs.append([])
        runs[-1].append(part)
    return runs


def _pause(seconds: float) -> Callable[[ResultWord, ResultWord], bool]:
    return lambda before, after: after.start - before.end >= seconds


def _span(parts: Sequence[ResultWord]) -> Message:
    return {"start": parts[0].start, "end": parts[-1].end}

"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import contextlib

import msgspec
from aiohttp import web

from streamproc import protocols
from streamproc_speech._api.openai import form, responses, shapes
from streamproc_speech._api.uploads import spool
from streamproc_speech._api.uploads.recording import Recording


async def answer(request: web.Request, task: str) -> web.StreamResponse:
    async with spool.hold(request) as upload:
        asked = await form.read(request, upload, task)
        recording = Recording(request, upload, asked.options)
        if asked.stream:
            return await _stream(request, recording, asked)
        await recording.transcribe()
    # Hours of words take too long for the gateway's loop.
    body, content_type = await asyncio.to_thread(responses.render, recording, asked)
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=recording.headers)


async def _stream(request: web.Request, recording: Recording, asked: form.UploadForm) -> web.StreamResponse:
    # The second header tells nginx to pass each event on at once.
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})

    async def send(event: shapes.Message) -> None:
        # The response starts with the first event, so that an earlier failure can still be an HTTP error.
        await response.prepare(request)
        await response.write(b"data: " + msgspec.json.encode(event) + b"\n\n")

    previous = None
    try:
        async with contextlib.aclosing(recording.progress()) as progress:
            async for segments in progress:
                for segment in segments:
                    delta = {"type": "transcript.text.delta", "delta": responses.addition(previous, segment)}
                    await send(delta | ({"logprobs": shapes.logprobs([segment])} if asked.logprobs else {}))
                    previous = segment
    except protocols.Refused as refused:
        if not response.prepared:
            raise
        await send({"type": "error", "error": shapes.error(refused)})
    else:
        await send(
            {"type": "transcript.text.done"} | await asyncio.to_thread(responses.brief, recording, asked)
        )
        await response.write(b"data: [DONE]\n\n")
    return response

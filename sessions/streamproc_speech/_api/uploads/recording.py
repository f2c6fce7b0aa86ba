"""Transcribes a spooled upload, as a stream like any other."""

import asyncio
import contextlib
import functools
import io
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import IO, Any

import msgspec
from aiohttp import web

from streamproc import BadFrame, Error, TooLarge, protocols
from streamproc.media._audio.reader import AudioFormat
from streamproc.media._audio.wav import WavReader
from streamproc_speech._api import HANDLER, failures, result_types
from streamproc_speech._api.result_types import ResultSegment
from streamproc_speech._api.uploads import decoding
from streamproc_speech._api.uploads.spool import SHARES, SpooledUpload
from streamproc_speech._subtitles.formats import SegmentTimeline

MAX_SECONDS = 12 * 3600
#: Files up to this size have decoder slots of their own, so that a voice agent's utterance never waits for a
#: film.
SMALL_BYTES = 4 * 2**20
#: How many small files, and how many large ones, one API key has transcribed at once. Each has a process.
AT_ONCE = 4

_FRAME_BYTES = 2**17
# Long windows are the most accurate, and the handler lets live streams go before them.
_OPTIONS = {"latency": 28, "interim": False, "details": True, "trim_prompt": True}

Options = dict[str, Any]


def _slots(count: int = AT_ONCE) -> dict[bool, asyncio.Semaphore]:
    """One semaphore for small files (True), and one for large files."""
    return {small: asyncio.Semaphore(count) for small in (True, False)}


_slots_of_all_keys = functools.partial(_slots, SHARES * AT_ONCE)


class Recording:
    """`options` are the handler's. With an `encoding` among them, the upload is taken for bare samples."""

    def __init__(self, request: web.Request, upload: SpooledUpload, options: Options) -> None:
        self._request, self._upload, self._options = request, upload, options
        #: What has been heard so far, in order of time.
        self.segments: list[ResultSegment] = []
        self.seconds = 0.0
        self.channels = 1
        #: What of the file was not heard.
        self.warnings: list[str] = []

    @property
    def headers(self) -> dict[str, str]:
        """For formats that have no place for warnings. As JSON they are ASCII, and on one line."""
        return {"X-Streamproc-Warnings": json.dumps(self.warnings)} if self.warnings else {}

    async def transcribe(self) -> None:
        async for _ in self.progress():
            pass

    async def progress(self) -> AsyncGenerator[list[ResultSegment], None]:
        """Yield segments as they are added. Raises `Refused`. Closing it ends the decoder and the stream."""
        timeline = SegmentTimeline()
        try:
            async with (
                self._audio() as (shape, frames),
                protocols.client(self._request) as client,
                client.session(HANDLER, options=_OPTIONS | self._options | shape) as session,
                contextlib.aclosing(session.map(frames)) as results,  # type: ignore[type-var]
            ):
                async for result in results:
                    self._note(result)
                    yield self._add(timeline.add(result))
                self._note(final := await session.close())
        except Error as error:
            raise failures.refused(error) from None
        yield self._add(timeline.add(final) + timeline.finish())

    def _note(self, result: Any) -> None:
        so_far = result_types.read(result)
        self.seconds, self.channels = so_far.seconds, max(1, so_far.channels)
        if self.seconds > MAX_SECONDS:
            raise TooLarge(f"the audio lasts over the limit of {MAX_SECONDS} s")

    def _add(self, ordered: list[dict[str, Any]]) -> list[ResultSegment]:
        segments = msgspec.convert(ordered, list[ResultSegment])
        self.segments += segments
        return segments

    @contextlib.asynccontextmanager
    async def _audio(self) -> AsyncIterator[tuple[Options, AsyncIterator[bytes]]]:
        """The frames, and the options that say what is in them."""
        file, size, options = self._upload.file, self._upload.size, self._options
        if not size:
            raise BadFrame("the file is empty")
        small = size <= SMALL_BYTES
        # Voice agents send each utterance like this, and starting a decoder would double their wait.
        if small and (plain := await asyncio.to_thread(_plain_wav, file)):
            rate, samples = plain
            yield {"encoding": "s16le", "sample_rate": rate, "channels": 1}, _read(io.BytesIO(samples))
            return
        async with (
            protocols.shared(self._request, _slots, per_key=True)[small],
            protocols.shared(self._request, _slots_of_all_keys)[small],
        ):
            if "encoding" in options:
                yield {}, _read(file)
                return
            split, language = options.get("split_channels", False), options.get("language")
            async with decoding.decode(file, MAX_SECONDS, split, language, self.warnings) as (
                channels,
                chunks,
            ):
                yield {"sample_rate": 16000, "channels": channels}, chunks


def _plain_wav(file: IO[bytes]) -> tuple[int, bytes] | None:
    """The rate and samples of a whole WAV file of 16-bit mono. Any other file is left to the decoder."""
    file.seek(0)
    reader, pieces = WavReader(), []
    with contextlib.suppress(BadFrame):
        pieces = reader.feed(file.read()) + reader.flush()
    samples = b"".join(piece for piece in pieces if isinstance(piece, bytes))
    match list({piece for piece in pieces if isinstance(piece, AudioFormat)}):
        case [AudioFormat("pcm_s16le", rate, 1)] if samples and not reader.left and 8000 <= rate <= 192000:
            return rate, samples
    return None


async def _read(file: IO[bytes]) -> AsyncIterator[bytes]:
    file.seek(0)
    while data := await asyncio.to_thread(file.read, _FRAME_BYTES):
        yield data

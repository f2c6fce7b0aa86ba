"""Transcribes a spooled upload, as a stream like any other."""

import asyncio
import contextlib
import os
import wave
from collections.abc import AsyncGenerator, AsyncIterator
from typing import IO, Any

import msgspec
from aiohttp import web

from streamproc import BadFrame, Error, TooLarge, protocols
from streamproc_speech import _upload
from streamproc_speech._bridge import HANDLER, failures, heard
from streamproc_speech._bridge.heard import Segment
from streamproc_speech._bridge.spool import SHARES, Spooled
from streamproc_speech._subtitles import Timeline

MAX_SECONDS = 12 * 3600
#: Files up to this size have turns of their own, so that a voice agent's utterance never waits for a film.
SMALL_BYTES = 4 * 2**20
#: Of one API key's small files, and again of its large ones. Each has a decoder process.
AT_ONCE = 4

_FRAME_BYTES = 2**17
# Long windows are the most accurate, and the handler lets live streams go before them.
_OPTIONS = {"latency": 28, "interim": False, "details": True, "trim_prompt": True}

Options = dict[str, Any]


class _Turns:
    def __init__(self, count: int = AT_ONCE) -> None:
        self._small, self._large = asyncio.Semaphore(count), asyncio.Semaphore(count)

    def take(self, small: bool) -> asyncio.Semaphore:
        return self._small if small else self._large


def _turns_of_all_keys() -> _Turns:
    return _Turns(SHARES * AT_ONCE)


class Recording:
    """`options` are the handler's. With an `encoding` among them, the upload is taken for bare samples."""

    def __init__(self, request: web.Request, upload: Spooled, options: Options) -> None:
        self._request, self._upload, self._options = request, upload, options
        #: What has been heard so far, in order of time.
        self.segments: list[Segment] = []
        self.seconds = 0.0
        self.channels = 1

    async def transcribe(self) -> None:
        async for _ in self.progress():
            pass

    async def progress(self) -> AsyncGenerator[list[Segment], None]:
        """Yield segments as they are added. Raises `Refused`. Closing it ends the decoder and the stream."""
        timeline = Timeline()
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
        so_far = heard.read(result)
        self.seconds, self.channels = so_far.seconds or 0.0, max(1, so_far.channels)
        if self.seconds > MAX_SECONDS:
            raise TooLarge(f"the audio lasts over the limit of {MAX_SECONDS} s")

    def _add(self, ordered: list[dict[str, Any]]) -> list[Segment]:
        segments = msgspec.convert(ordered, list[Segment])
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
        if small and (plain := await asyncio.to_thread(_plain_wav, file, size)):
            rate, samples = plain
            yield {"encoding": "s16le", "sample_rate": rate, "channels": 1}, _read(file, samples)
            return
        async with (
            protocols.shared(self._request, _Turns, per_key=True).take(small),
            protocols.shared(self._request, _turns_of_all_keys).take(small),
        ):
            if "encoding" in options:
                yield {}, _read(file, range(size))
                return
            split, language = options.get("split_channels", False), options.get("language")
            async with _upload.decode(
                file, max_seconds=MAX_SECONDS, split_channels=split, language=language
            ) as decoded:
                yield {"sample_rate": 16000, "channels": decoded.channels}, decoded.chunks


def _plain_wav(file: IO[bytes], size: int) -> tuple[int, range] | None:
    """The rate of a whole WAV file of 16-bit mono, and where its samples are. FFmpeg judges all others."""
    file.seek(0)
    try:
        with wave.open(file, "rb") as wav:
            rate, samples = wav.getframerate(), range(file.tell(), file.tell() + 2 * wav.getnframes())
            plain = (wav.getnchannels(), wav.getsampwidth()) == (1, 2) and 8000 <= rate <= 192000
    except (wave.Error, EOFError, RuntimeError):
        return None
    return (rate, samples) if plain and samples and samples.stop <= size else None


async def _read(file: IO[bytes], span: range) -> AsyncIterator[bytes]:
    for at in span[::_FRAME_BYTES]:
        yield await asyncio.to_thread(os.pread, file.fileno(), min(_FRAME_BYTES, span.stop - at), at)

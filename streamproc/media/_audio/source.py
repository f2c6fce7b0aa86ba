"""Audio from anything that FFmpeg reads, as the frames that the speech handler takes by default."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO, Self, cast

from streamproc._extras import needs_extra
from streamproc._source_names import shown
from streamproc._text import escaped
from streamproc.errors import SetupError
from streamproc.media._audio.joined import recordings
from streamproc.media._audio.reader import AudioGap
from streamproc.media._audio.untrusted import DECODERS, open_untrusted
from streamproc.media._containers import choose_track, open_input

if TYPE_CHECKING:
    from av import AudioStream
    from av.container import InputContainer

    from streamproc.media._audio.track import SoundTrack

SAMPLE_RATE = 16000
_NETWORK_TIMEOUT_S = 30.0
# In these codecs of film sound, the subwoofer's channel cannot hold a voice.
_SURROUND = ("aac", "aac_latm", "ac3", "eac3", "dca", "truehd")


def audio(
    source: str | os.PathLike[str],
    *,
    chunk: float = 0.5,
    realtime: bool = False,
    track: int | str | None = None,
) -> Iterator[bytes]:
    """Yield the sound of a file, a URL or standard input ("-") as 16 kHz mono s16le, in `chunk` seconds.

    With `realtime`, each chunk is held back until a microphone would have given it. `track` is an audio
    track's number, from 0, or its language; by default it is the one that a player would play. A source that
    cannot be read raises `SetupError`, after whatever sound it did hold. Sound that is left out is logged.
    """
    with AudioSource(source, track=track) as opened:
        yield from opened.chunks(chunk, realtime)
    for warning in opened.warnings:
        logging.getLogger("streamproc").warning("%s: %s", opened.name, warning)


class AudioSource:
    """An open source, for callers that want its length, or its channels apart.

    Without a `track`, one in `language` is preferred. An open file is taken to be a stranger's: only common
    formats are read, and none that refers to another file or a URL.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | BinaryIO,
        *,
        track: int | str | None = None,
        language: str | None = None,
        split_channels: bool = False,
    ) -> None:
        with needs_extra("media"):
            import av

        self._source = source = os.fspath(source) if isinstance(source, str | os.PathLike) else source
        self.name = shown(source) if isinstance(source, str) else "the file"
        if _is_empty(source):
            raise SetupError(f"{self.name}: the file is empty")
        self._track, self._language = track, language
        #: What the chunks lack, in sentences for the user. The list is complete after the last chunk.
        self.warnings: list[str] = []
        with contextlib.ExitStack() as stack:
            self._container, self._stream = self._open(source, stack)
            #: The source's bytes, unless it is a pipe or a URL.
            self._file = source if not isinstance(source, str) else None
            if isinstance(source, str) and source != "-" and os.path.isfile(source):
                self._file = stack.enter_context(open(source, "rb"))
            self._opened = stack.pop_all()
        #: The interleaved channels in each chunk: 1 unless they are split.
        self.channels: int = max(1, self._stream.channels) if split_channels else 1
        #: The length that the container states, where it does.
        self.seconds = self._container.duration / av.time_base if self._container.duration else None
        if track is None and len(tracks := self._container.streams.audio) > 1:
            names = {each.index: _track_name(number, each) for number, each in enumerate(tracks)}
            heard = names.pop(self._stream.index)
            self.warnings.append(
                f"only audio track {heard} is heard, and not track {', '.join(names.values())}"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def chunks(self, seconds: float, realtime: bool = False) -> Iterator[bytes]:
        """Yield the sound as 16 kHz s16le, with silence wherever the track is late or has a hole."""
        if not seconds > 0:
            raise SetupError(f"chunk must be more than 0 seconds, not {seconds}")
        stride = 2 * self.channels
        start, sent = time.monotonic(), 0
        for chunk in _regroup(self._decode(), stride * max(1, round(seconds * SAMPLE_RATE))):
            sent += len(chunk) // stride
            if realtime:
                time.sleep(max(0.0, start + sent / SAMPLE_RATE - time.monotonic()))
            yield chunk

    def _open(
        self, source: str | BinaryIO, stack: contextlib.ExitStack
    ) -> tuple[InputContainer, AudioStream]:
        import av

        try:
            container = stack.enter_context(_open(source, trusted=isinstance(self._source, str)))
            return container, self._choose(container)
        except (av.FFmpegError, OSError) as error:
            raise SetupError(f"{self.name}: cannot be read as audio: {error.strerror or error}") from None
        except LookupError as error:
            raise SetupError(f"{self.name}: {error}") from None

    def _choose(self, container: InputContainer) -> AudioStream:
        if not (tracks := container.streams.audio):
            raise LookupError("there is no audio in it")
        track = self._track
        if (wanted := self._language if track is None else str(track)) and not wanted.isdecimal():
            tags = [each.language for each in tracks if each.language]
            track = next((tag for tag in tags if _language(tag) == _language(wanted)), track)
        stream = cast("AudioStream", choose_track(container, "audio", track))
        if stream.codec_context is None:
            raise LookupError("FFmpeg has no decoder for its audio")
        if not isinstance(self._source, str) and stream.codec_context.name not in DECODERS:
            raise LookupError(f"its audio is {stream.codec_context.name}, which is not accepted")
        return stream

    def _tracks(self) -> Iterator[SoundTrack]:
        """The chosen track of each recording that the source holds."""
        from streamproc.media._audio.track import SoundTrack

        parts = recordings(self._file, self._container.format.name) if self._file else []
        if not parts:
            yield SoundTrack(self._container, self._stream, self._file)
        for part in parts:
            with contextlib.ExitStack() as stack:
                yield SoundTrack(*self._open(file := cast(BinaryIO, part), stack), file)

    def _decode(self) -> Iterator[bytes]:
        from streamproc.media._audio.resampler import FrameResampler

        layout = self._stream.layout.name if self.channels > 1 else None
        resampler = FrameResampler(SAMPLE_RATE, layout, surround=self._stream.codec_context.name in _SURROUND)
        read_s, problem, gaps = 0.0, None, []
        for track in self._tracks():
            for item in track:
                if isinstance(item, AudioGap):
                    yield from resampler.drain()
                    for left in range(round(item.seconds * SAMPLE_RATE), 0, -SAMPLE_RATE):
                        yield bytes(2 * self.channels * min(left, SAMPLE_RATE))
                    if (at_s := track.read_s - item.seconds) or not track.may_start_late:
                        gaps.append((read_s + at_s, item.seconds))
                    continue
                try:
                    yield from resampler.convert(item)
                except ValueError:
                    raise SetupError(f"{self.name}: cannot convert {item.layout.name} audio") from None
            yield from resampler.drain()
            if track.promised_s:
                problem = f"cut off after {read_s + track.read_s:.1f} s of {read_s + track.promised_s:.1f} s"
            read_s += track.read_s
            if track.damage and not problem:
                problem = f"damaged or cut off ({track.damage}); read {read_s:.1f} s"
        if gaps:
            where = f"at {gaps[0][0]:.1f} s" + (" and later" if gaps[1:] else "")
            self.warnings.append(f"{sum(seconds for _, seconds in gaps):.2f} s of sound is missing {where}")
        if problem or not read_s:
            raise SetupError(f"{self.name}: {problem or 'there is no audio in it'}")


def _track_name(number: int, stream: AudioStream) -> str:
    label = escaped((stream.metadata.get("title") or stream.language or "und")[:40])
    return str(number) if label == "und" else f"{number} ({label})"


def _is_empty(source: str | BinaryIO) -> bool:
    if isinstance(source, str):
        return os.path.isfile(source) and os.path.getsize(source) == 0
    empty = not source.read(1)
    source.seek(0)
    return empty


def _open(source: str | BinaryIO, trusted: bool) -> InputContainer:
    if not isinstance(source, str):
        return open_input(source) if trusted else open_untrusted(source)
    if source != "-" and os.path.isfile(source):
        # Without the prefix, FFmpeg takes whatever precedes a colon in the name for a protocol.
        return open_input(f"file:{source}")
    # FFmpeg is to pass on all of a WAV stream, since only it can read these sources.
    options = {"ignore_length": "1"}
    if "://" in source:
        return open_input(source, timeout=_NETWORK_TIMEOUT_S, container_options=options)
    return open_input("pipe:0" if source == "-" else f"file:{source}", container_options=options)


def _language(tag: str) -> str | None:
    """One name for "de", "de-AT", "deu" and "ger"."""
    with needs_extra("media"):
        import langcodes

    try:
        return langcodes.Language.get(tag).prefer_macrolanguage().language
    except ValueError:
        return tag.casefold()


def _regroup(pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
    held = bytearray()
    try:
        for piece in pieces:
            held += piece
            while len(held) >= size:
                yield bytes(held[:size])
                del held[:size]
    except SetupError:
        if held:
            yield bytes(held)
        raise
    if held:
        yield bytes(held)

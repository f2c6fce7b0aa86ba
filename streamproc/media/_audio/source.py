"""Audio from anything that FFmpeg reads, as the frames that the speech handler takes by default."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO, Self, cast

import numpy as np

from streamproc._extras import needs_extra
from streamproc._source_names import shown
from streamproc.errors import BadFrame, SetupError
from streamproc.media._audio.untrusted import DECODERS, open_untrusted
from streamproc.media._audio.wav import WavReader
from streamproc.media._containers import choose_track, open_input
from streamproc.media._mixer import Mixer

if TYPE_CHECKING:
    from av import AudioFrame, AudioResampler, AudioStream
    from av.container import InputContainer

SAMPLE_RATE = 16000
_NETWORK_TIMEOUT_S = 30.0
# Containers round their length and count the encoder's padding, so a little may always be missing.
_MISSING_S = 0.5
# Timestamps wobble by up to this much without any sound being absent.
_JITTER_S = 0.1
# A longer jump in the timestamps is taken for a reset clock, unless the file's stated length has room for it.
_LONGEST_HOLE_S = 600.0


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
    cannot be read raises `SetupError`, after whatever sound it did hold.
    """
    with AudioSource(source, track=track) as opened:
        yield from opened.chunks(chunk, realtime)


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
        try:
            self._container = container = _open(source)
        except (av.FFmpegError, OSError) as error:
            raise SetupError(f"{self.name}: cannot be read as audio: {error.strerror or error}") from None
        try:
            self._stream = self._choose(track, language)
        except LookupError as error:
            container.close()
            raise SetupError(f"{self.name}: {error}") from None
        #: The interleaved channels in each chunk: 1 unless they are split.
        self.channels: int = max(1, self._stream.channels) if split_channels else 1
        #: The length that the container states, where it does.
        self.seconds = container.duration / av.time_base if container.duration else None
        self._start_s = (container.start_time or 0) / av.time_base
        #: The latest timestamp in any track so far.
        self._reached_s = 0.0
        self._damage: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._container.close()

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

    def _choose(self, track: int | str | None, language: str | None) -> AudioStream:
        if not (tracks := self._container.streams.audio):
            raise LookupError("there is no audio in it")
        if (wanted := language if track is None else str(track)) and not wanted.isdecimal():
            tags = [each.language for each in tracks if each.language]
            track = next((tag for tag in tags if _language(tag) == _language(wanted)), track)
        stream = cast("AudioStream", choose_track(self._container, "audio", track))
        if stream.codec_context is None:
            raise LookupError("FFmpeg has no decoder for its audio")
        if not isinstance(self._source, str) and stream.codec_context.name not in DECODERS:
            raise LookupError(f"its audio is {stream.codec_context.name}, which is not accepted")
        return stream

    def _decode(self) -> Iterator[bytes]:
        resampler = _Resampler(self._stream.layout.name if self.channels > 1 else None)
        read_s, zero_s = 0.0, self._start_s
        for frame in self._frames():
            hole_s = 0.0 if frame.time is None else frame.time - zero_s - read_s
            if not -_MISSING_S < hole_s < max(_LONGEST_HOLE_S, self._stated_s() - read_s):
                zero_s += hole_s
            elif hole_s > (_JITTER_S if read_s else 0.002):
                yield from resampler.drain()
                for left in range(round(hole_s * SAMPLE_RATE), 0, -SAMPLE_RATE):
                    yield bytes(2 * self.channels * min(left, SAMPLE_RATE))
                read_s += hole_s
            read_s += frame.samples / frame.rate
            try:
                yield from resampler.convert(frame)
            except ValueError:
                raise SetupError(f"{self.name}: cannot convert {frame.layout.name} audio") from None
        yield from resampler.drain()

        if promised_s := self._unkept_promise_s(read_s):
            raise SetupError(f"{self.name}: cut off after {read_s:.1f} s of {promised_s:.1f} s")
        if self._damage:
            raise SetupError(f"{self.name}: damaged or cut off ({self._damage}); read {read_s:.1f} s")
        if not read_s:
            raise SetupError(f"{self.name}: there is no audio in it")

    def _frames(self) -> Iterator[AudioFrame]:
        import av

        latest: dict[int, float] = {}
        try:
            for packet in self._container.demux():
                if packet.pts is not None and packet.time_base:
                    at_s, track = float(packet.pts * packet.time_base), packet.stream.index
                    length_s = (packet.duration or 0) * packet.time_base or at_s - latest.get(track, at_s)
                    self._reached_s, latest[track] = max(self._reached_s, at_s + length_s), at_s
                if packet.stream.index != self._stream.index:
                    continue
                try:
                    yield from self._stream.decode(packet)
                except av.InvalidDataError as error:
                    # A stream that is joined midway starts with half a packet, which is no loss.
                    if self.seconds is not None:
                        self._damage = error.strerror
        except (av.FFmpegError, OSError) as error:
            self._damage = error.strerror or str(error)

    def _stated_s(self) -> float:
        """The length that a header states, or 0 where FFmpeg only estimated one."""
        container, name = self._container, self._container.format.name
        if not self.seconds or name in ("mpeg", "mpegts"):
            return 0.0
        if name in ("mp3", "aac", "ac3", "eac3", "amr") and self._stream.bit_rate:
            guess_s = 8 * (container.size or 0) / self._stream.bit_rate
            return self.seconds if self.seconds > guess_s * 1.01 else 0.0
        return self.seconds

    def _unkept_promise_s(self, read_s: float) -> float | None:
        """The stated length, if the source ended before it."""
        stream, name = self._stream, self._container.format.name
        if name == "wav":
            promised_s = read_s + _missing_wav_samples(self._source) / stream.rate
        elif "mp4" in name and stream.duration and stream.time_base:
            promised_s = float(stream.duration * stream.time_base)
        else:
            # The length is that of the longest track, and the sound may well end before the picture does.
            promised_s, read_s = self._stated_s(), max(read_s, self._reached_s)
        return promised_s if promised_s > read_s + _MISSING_S else None


class _Resampler:
    """Frames of any shape to 16 kHz s16le in `layout`, or mixed to mono without one."""

    def __init__(self, layout: str | None) -> None:
        self._layout = layout
        self._mixer = Mixer(SAMPLE_RATE)
        self._running: AudioResampler | None = None
        self._shape: tuple[str, str, int] | None = None

    def convert(self, frame: AudioFrame) -> Iterator[bytes]:
        import av

        # Broadcasts change rate and layout midway, and FFmpeg's resampler takes only one.
        if self._shape != (shape := (frame.format.name, frame.layout.name, frame.rate)):
            yield from self.drain()
        if self._running is None:
            # FFmpeg knows how to weigh surround channels, but its last step to mono could cancel.
            layout = self._layout or ("mono" if frame.layout.nb_channels == 1 else "stereo")
            self._running = av.AudioResampler("s16", layout, SAMPLE_RATE, frame_size=SAMPLE_RATE // 10)
            self._shape = shape
        frame.pts = None
        yield from map(self._bytes, self._running.resample(frame))

    def drain(self) -> Iterator[bytes]:
        running, self._running = self._running, None
        yield from map(self._bytes, running.resample(None) if running else [])

    def _bytes(self, frame: AudioFrame) -> bytes:
        channels = frame.layout.nb_channels
        pcm = bytes(frame.planes[0])[: 2 * channels * frame.samples]
        if self._layout or channels == 1:
            return pcm
        samples = np.frombuffer(pcm, "<i2").reshape(-1, channels).astype(np.float32)
        return np.rint(self._mixer.mix(samples)).astype("<i2").tobytes()


def _is_empty(source: str | BinaryIO) -> bool:
    if isinstance(source, str):
        return os.path.isfile(source) and os.path.getsize(source) == 0
    empty = not source.read(1)
    source.seek(0)
    return empty


def _open(source: str | BinaryIO) -> InputContainer:
    if not isinstance(source, str):
        return open_untrusted(source)
    if source == "-":
        return open_input("pipe:0")
    if "://" in source:
        return open_input(source, timeout=_NETWORK_TIMEOUT_S)
    # Without the prefix, FFmpeg takes whatever precedes a colon in the name for a protocol.
    return open_input(f"file:{source}")


def _language(tag: str) -> str | None:
    """One name for "de", "de-AT", "deu" and "ger"."""
    with needs_extra("media"):
        import langcodes

    try:
        return langcodes.Language.get(tag).prefer_macrolanguage().language
    except ValueError:
        return tag.casefold()


def _missing_wav_samples(source: str | BinaryIO) -> int:
    """FFmpeg replaces a cut-off WAV file's stated length with what is left, so read the file again."""
    reader = WavReader()
    with contextlib.suppress(BadFrame), contextlib.ExitStack() as stack:
        if isinstance(source, str):
            source = stack.enter_context(open(source if os.path.isfile(source) else os.devnull, "rb"))
        source.seek(0)
        while data := source.read(2**16):
            reader.feed(data)
    return reader.left // reader.stride if reader.left else 0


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

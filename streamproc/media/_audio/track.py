"""One audio track of an open container, as FFmpeg's frames and the gaps between them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import av
from av.container import InputContainer

from streamproc.errors import BadFrame
from streamproc.media._audio.codec import decode, open_file_decoder
from streamproc.media._audio.mpeg import MpegReader
from streamproc.media._audio.reader import LONGEST_GAP_S, AudioFormat, AudioGap, ContainerReader, Piece
from streamproc.media._audio.wav import WavReader

# Containers round their length and count the encoder's padding, so a little may always be missing.
_MISSING_S = 0.5
# Timestamps wobble by up to this much without any sound being absent, except in FLAC, which counts samples.
_JITTER_S, _EXACT_S = 0.1, 0.002
# Ogg and FLAC files start at 0, unless their first sound is damaged. A recording of a radio starts far later.
_FROM_ZERO, _DAMAGED_START_S = ("ogg", "flac"), 5.0
# A demuxer that gives up has searched at least this far for its next packet.
_SEARCHED_BYTES = 2**15

Sound = Iterator[av.AudioFrame | AudioGap]


class SoundTrack:
    """`file` has the container's bytes, if they can be read a second time."""

    def __init__(self, container: InputContainer, stream: av.AudioStream, file: BinaryIO | None) -> None:
        self._container, self._stream, self._file = container, stream, file
        #: The length of the frames and gaps so far.
        self.read_s = 0.0
        #: Why some of the sound could not be decoded.
        self.damage: str | None = None
        #: The length that a header states, if the sound ended well before it.
        self.promised_s: float | None = None

    @property
    def may_start_late(self) -> bool:
        """Sound that starts after the picture, another track or its codec's delay lacks nothing."""
        return len(self._container.streams) > 1 or self._container.format.name not in _FROM_ZERO

    def __iter__(self) -> Sound:
        try:
            for item in self._sound():
                self.read_s += item.seconds if isinstance(item, AudioGap) else item.samples / item.rate
                yield item
        except (av.FFmpegError, OSError) as error:
            self.damage = error.strerror or str(error)
        except BadFrame as error:
            self.damage = str(error)

    def _sound(self) -> Sound:
        if reader := self._reader():
            position = self._file.tell() if self._file else 0
            try:
                yield from self._through(reader)
            except BadFrame:
                if self.read_s or not self._file:
                    raise
            if self.read_s or not self._file:
                return
            # The reader found no sound, but FFmpeg forgives some odd headers.
            self._file.seek(position)
        yield from self._demuxed()

    def _reader(self) -> ContainerReader | None:
        """FFmpeg stops at a WAV file's stated length, and takes tags between MP3 frames for damage."""
        name, codec = self._container.format.name, self._stream.codec_context.name
        if name in ("mp3", "aac") and not codec.startswith("mp1"):
            return MpegReader()
        if name != "wav" or not codec.startswith(("pcm_", "adpcm_", "gsm")) or codec.endswith("be"):
            return None
        if self._file:
            return WavReader()
        # FFmpeg has consumed the header, and gives all the bytes after it.
        stride = (self._stream.bit_rate or 0) // 8 // max(1, self._stream.rate)
        return (
            WavReader(stride=stride, left=None, after_data=True)
            if codec.startswith("pcm_") and stride
            else None
        )

    def _pieces(self, reader: ContainerReader) -> Iterator[Piece]:
        if self._file:
            self._file.seek(0)
            while data := self._file.read(2**16):
                yield from reader.feed(data)
        else:
            for packet in self._container.demux(self._stream):
                yield from reader.feed(bytes(packet))
        yield from reader.flush()

    def _through(self, reader: ContainerReader) -> Sound:
        stated_s = 0.0 if self._file or isinstance(reader, WavReader) else self._stated_s()
        context, first, delay, frame_s = self._stream.codec_context, None, 0, 0.0
        for piece in self._pieces(reader):
            if isinstance(piece, AudioFormat):
                # The container's own decoder knows a WAV file's speaker layout, and every compressed format.
                first, delay = first or piece, piece.delay
                known = piece == first and isinstance(reader, WavReader) and self._file
                context = self._stream.codec_context if known else open_file_decoder(piece)
            elif isinstance(piece, AudioGap) or (frames := decode(context, piece)) is None:
                # A stream that is joined midway starts with half a packet, which is no loss.
                if frame_s:
                    self.damage = self.damage or f"invalid data at {self.read_s:.1f} s"
                    yield piece if isinstance(piece, AudioGap) else AudioGap(frame_s)
            else:
                for frame in frames:
                    frame_s, early, delay = frame.samples / frame.rate, delay, max(0, delay - frame.samples)
                    yield from _without_first(early, frame)
        self._expect(max(stated_s, self.read_s + reader.missing_s), self.read_s)

    def _demuxed(self) -> Sound:
        stream, name, stated_s = self._stream, self._container.format.name, self._stated_s()
        zero_s = (self._container.start_time or 0) / av.time_base
        if name in _FROM_ZERO and _JITTER_S < zero_s < _DAMAGED_START_S:
            zero_s = 0.0
        # The end of the latest packet in any track, and the start of each track's latest.
        reached_s, latest = 0.0, dict[int, float]()
        for packet in self._packets():
            if packet.pts is not None and packet.time_base:
                at_s, track = float(packet.pts * packet.time_base), packet.stream.index
                length_s = (packet.duration or 0) * packet.time_base or at_s - latest.get(track, at_s)
                reached_s, latest[track] = max(reached_s, at_s + length_s), at_s
            # MPEG-TS times only the first of a group of packets. FFmpeg's guesses miss a change of rate.
            guessed = name == "mpegts" and packet.pos is None
            for frame in self._decoded(packet) if packet.stream.index == stream.index else []:
                gap_s = 0.0 if frame.time is None or guessed else frame.time - zero_s - self.read_s
                if not -_MISSING_S < gap_s < max(LONGEST_GAP_S, stated_s - self.read_s):
                    zero_s += gap_s
                elif gap_s > (_JITTER_S if self.read_s and name != "flac" else _EXACT_S):
                    yield AudioGap(gap_s)
                yield frame
        if "mp4" in name and stream.duration and stream.time_base:
            self._expect(float(stream.duration * stream.time_base), self.read_s)
        else:
            # The stated length is the longest track's, and the sound may well end before the picture does.
            self._expect(stated_s, max(self.read_s, reached_s))

    def _packets(self) -> Iterator[av.Packet[Any]]:
        # After 64 kB of padding or damage in a file, these demuxers give up, but carry on if called again.
        patient = self._file and self._container.format.name in ("mpegts", "ogg")
        for _ in range((self._container.size or 0) // _SEARCHED_BYTES + 1 if patient else 0):
            with contextlib.suppress(BlockingIOError, av.InvalidDataError):
                yield from self._container.demux()
                return
        yield from self._container.demux()

    def _decoded(self, packet: av.Packet[Any]) -> list[av.AudioFrame]:
        try:
            return self._stream.decode(packet)
        except av.FFmpegError:
            # Neither padding nor the half packet at which a live stream was joined is a loss.
            if self._container.duration and any(bytes(packet)):
                self.damage = self.damage or f"invalid data at {self.read_s:.1f} s"
            return []

    def _stated_s(self) -> float:
        """The length that a header states, or 0 where FFmpeg only estimated one."""
        estimated = self._container.format.name in ("mpeg", "mpegts", "aac", "ac3", "eac3", "amr", "ogg")
        seconds = 0.0 if estimated else (self._container.duration or 0) / av.time_base
        if self._container.format.name == "mp3" and self._stream.bit_rate:
            return (
                seconds if seconds > 1.01 * 8 * (self._container.size or 0) / self._stream.bit_rate else 0.0
            )
        return seconds

    def _expect(self, promised_s: float, reached_s: float) -> None:
        self.promised_s = promised_s if promised_s > reached_s + _MISSING_S else None


def _without_first(count: int, frame: av.AudioFrame) -> Iterator[av.AudioFrame]:
    """Drops the samples that an encoder put before the sound."""
    if not count:
        yield frame
    elif count < frame.samples:
        (samples := av.AudioFifo()).write(frame)
        samples.read(count)
        yield from samples.read_many(frame.samples - count)

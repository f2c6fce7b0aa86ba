"""An FFmpeg decoder that a snapshot can hold."""

import functools
from typing import cast

import av
import msgspec
import numpy as np

from streamproc import BadFrame
from streamproc.media._audio.reader import AudioFormat
from streamproc_speech._audio.pcm import Floats

#: The limit on an Opus packet, since snapshots hold packets. 120 ms at Opus's highest rate is less.
LARGEST_PACKET = 8192
# Enough for a fresh decoder to converge: Opus needs 80 ms, and MP3 the 511 bytes of its bit reservoir.
_PRIMING_PACKETS = 24
_MOST_PACKETS = 200
RATES, CHANNELS = range(8000, 192001), range(1, 9)


class AudioDecoder(msgspec.Struct, dict=True):
    """A decoder's memory cannot be saved, but the packets that formed it can.

    To keep those few, the decoder is replaced every few seconds by a fresh one, primed with the last packets.
    That happens at the same packets in every run, so a restored stream gets exactly the same samples.
    """

    format: AudioFormat
    #: All the packets that the running decoder has had.
    packets: list[bytes] = []
    #: Samples dropped so far of the format's delay.
    dropped: int = 0

    def decode(self, packet: bytes) -> list[tuple[Floats, int]]:
        """Each frame's samples, as [samples, channels] on the scale of int16, and its rate."""
        if len(self.packets) >= _MOST_PACKETS:
            self.packets = self.packets[-_PRIMING_PACKETS:]
            vars(self).clear()
        frames = _decode(self._context, packet)
        if self.format.codec != "flac" and not self.format.codec.startswith("pcm_"):
            self.packets.append(packet)
        decoded = []
        for frame in frames:
            early = min(frame.samples, self.format.delay - self.dropped)
            self.dropped += early
            decoded.append((_samples(frame)[early:], frame.rate))
        return decoded

    @functools.cached_property
    def _context(self) -> av.AudioCodecContext:
        context = open_context(self.format)
        for packet in self.packets:
            _decode(context, packet)
        return context


def open_context(format: AudioFormat) -> av.AudioCodecContext:
    if format.sample_rate not in RATES or format.channels not in CHANNELS:
        raise BadFrame(
            f"the audio has {format.channels} channels at {format.sample_rate} Hz; "
            f"it may have 1 to {CHANNELS[-1]}, at {RATES[0]} to {RATES[-1]} Hz"
        )
    context = cast(av.AudioCodecContext, av.CodecContext.create(format.codec, "r"))
    context.sample_rate, context.layout = format.sample_rate, f"{format.channels}c"
    context.extradata, context.thread_count = format.extradata or None, 1
    try:
        context.open()
    except av.FFmpegError:
        raise BadFrame("the audio's header is damaged") from None
    return context


def _decode(context: av.AudioCodecContext, data: bytes) -> list[av.AudioFrame]:
    # Allocated by FFmpeg, which pads it: decoders read a little past the end.
    packet = av.Packet(len(data))
    packet.update(data)
    try:
        return context.decode(packet)
    except av.FFmpegError:
        # As in any player, a damaged packet is a moment of missing sound.
        return []


def _samples(frame: av.AudioFrame) -> Floats:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    kind = values.dtype
    if kind.kind == "f":
        return np.asarray(np.nan_to_num(values).clip(-1, 1) * 32768, np.float32)
    zero = 128 if kind.kind == "u" else 0
    return (values.astype(np.float32) - zero) * np.float32(2.0 ** (16 - 8 * kind.itemsize))

"""An FFmpeg decoder that a snapshot can hold."""

import functools

import av
import msgspec
import numpy as np

from streamproc import BadFrame
from streamproc.media._audio.codec import decode, open_decoder
from streamproc.media._audio.reader import AudioFormat, AudioGap
from streamproc_speech._audio.pcm import Floats, Samples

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
    #: The length of the latest frame, which a packet that cannot be decoded is taken to have too.
    frame_s: float = 0.0

    def decode(self, packet: bytes) -> list[tuple[Floats | Samples, int] | AudioGap]:
        """Each frame's samples, as [samples, channels] on the scale of int16, and its rate."""
        format = self.format
        # Most live streams are in this format, where FFmpeg would only copy the samples.
        if format.codec == "pcm_s16le" and packet and len(packet) % (2 * format.channels) == 0:
            samples = np.frombuffer(packet, "<i2").reshape(-1, format.channels)
            self.frame_s = len(samples) / format.sample_rate
            return [(samples, format.sample_rate)]
        if len(self.packets) >= _MOST_PACKETS:
            self.packets = self.packets[-_PRIMING_PACKETS:]
            vars(self).clear()
        frames = decode(self._context, packet)
        if format.codec != "flac" and not format.codec.startswith("pcm_"):
            self.packets.append(packet)
        if frames is None:
            return [AudioGap(self.frame_s)] if self.frame_s else []
        decoded: list[tuple[Floats | Samples, int] | AudioGap] = []
        for frame in frames:
            self.frame_s = frame.samples / frame.rate
            early = min(frame.samples, format.delay - self.dropped)
            self.dropped += early
            decoded.append((_samples(frame)[early:], frame.rate))
        return decoded

    @functools.cached_property
    def _context(self) -> av.AudioCodecContext:
        context = open_context(self.format)
        for packet in self.packets:
            decode(context, packet)
        return context


def open_context(format: AudioFormat) -> av.AudioCodecContext:
    if format.sample_rate not in RATES or format.channels not in CHANNELS:
        raise BadFrame(
            f"the audio has {format.channels} channels at {format.sample_rate} Hz; "
            f"it may have 1 to {CHANNELS[-1]}, at {RATES[0]} to {RATES[-1]} Hz"
        )
    return open_decoder(format)


def _samples(frame: av.AudioFrame) -> Floats:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    kind = values.dtype
    if kind.kind == "f":
        return np.asarray(np.nan_to_num(values).clip(-1, 1) * 32768, np.float32)
    zero = 128 if kind.kind == "u" else 0
    return (values.astype(np.float32) - zero) * np.float32(2.0 ** (16 - 8 * kind.itemsize))

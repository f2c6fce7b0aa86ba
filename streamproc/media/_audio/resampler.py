"""Brings FFmpeg's frames of any rate and layout to 16 kHz s16le."""

from collections.abc import Iterator

import av
import numpy as np

from streamproc.media._mixer import Mixer


class FrameResampler:
    """Gives the channels of `layout`, or their mix without one.

    A `surround` mix weighs the channels as a film's speakers, and leaves out the subwoofer's. Any other takes
    all alike, since a recorder's channels are microphones, whatever its file calls them.
    """

    def __init__(self, rate: int, layout: str | None, surround: bool) -> None:
        self._rate, self._layout, self._surround = rate, layout, surround
        self._mixer = Mixer(rate)
        self._running: av.AudioResampler | None = None
        self._shape: tuple[str, str, int] | None = None

    def convert(self, frame: av.AudioFrame) -> Iterator[bytes]:
        # Broadcasts change rate and layout midway, and FFmpeg's resampler takes only one.
        if self._shape != (shape := (frame.format.name, frame.layout.name, frame.rate)):
            yield from self.drain()
            self._shape, self._mixer = shape, Mixer(self._rate)
        if self._running is None:
            # The last step to mono is left to the mixer, since FFmpeg's could cancel.
            mixed = "stereo" if self._surround and frame.layout.nb_channels > 2 else frame.layout
            self._running = av.AudioResampler("s16", self._layout or mixed, self._rate, self._rate // 10)
        frame.pts = None
        yield from map(self._bytes, self._running.resample(frame))

    def drain(self) -> Iterator[bytes]:
        running, self._running = self._running, None
        yield from map(self._bytes, running.resample(None) if running else [])

    def _bytes(self, frame: av.AudioFrame) -> bytes:
        channels = frame.layout.nb_channels
        pcm = bytes(frame.planes[0])[: 2 * channels * frame.samples]
        if self._layout or channels == 1:
            return pcm
        samples = np.frombuffer(pcm, "<i2").reshape(-1, channels).astype(np.float32)
        return np.rint(self._mixer.mix(samples)).astype("<i2").tobytes()

"""Turns one stream's bytes into samples, which are the same however the bytes were chunked."""

import copy
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from streamproc import BadFrame
from streamproc.media._audio.reader import LONGEST_GAP_S, AudioFormat, AudioGap, Piece
from streamproc_speech._audio.containers import detection
from streamproc_speech._audio.containers.raw import ENCODINGS, RawReader, check_floats
from streamproc_speech._audio.decoder import CHANNELS, RATES, AudioDecoder, open_context
from streamproc_speech._audio.pcm import Floats, SampleConverter, Samples

# A large frame is decoded in slices, so that it takes little memory and holds up other streams only briefly.
_SLICE_S, _SLICE_PACKETS = 10, 500
_MOST_LOST_BYTES = 2**16


class AudioIntake(msgspec.Struct):
    #: What the bytes are, unless they turn out to be in a container.
    encoding: str
    sample_rate: int
    channels: int
    split: bool
    #: The first bytes, until it is clear what they are.
    head: bytes = b""
    reader: detection.AnyReader | None = None
    decoder: AudioDecoder | None = None
    converter: SampleConverter | None = None

    def unpack(self, data: bytes, flush: bool = False, after_refusal: bool = False) -> list[Piece]:
        """The formats and packets that `data` completes. If this raises `BadFrame`, nothing has changed."""
        reader = copy.copy(self.reader)
        pieces: list[Piece] = []
        if reader is None:
            data = self.head + data
            if (reader := self._detect(data, flush, after_refusal)) is None:
                self.head = data
                return []
            if isinstance(reader, RawReader):
                pieces.append(AudioFormat(f"pcm_{self.encoding}", self.sample_rate, self.channels))
        pieces += reader.feed(data) + (reader.flush() if flush else [])
        if reader.lost > _MOST_LOST_BYTES and not pieces:
            raise BadFrame(f"the last {reader.lost} bytes are not in the format that the stream began with")
        for format in {piece for piece in pieces if isinstance(piece, AudioFormat)}:
            open_context(format)
        self.reader, self.head = reader, b""
        return pieces

    def decode(self, pieces: Sequence[Piece]) -> Iterator[list[Samples] | AudioGap]:
        """Yield slices of 16 kHz samples: the mix, or each channel. A gap comes just before its silence."""
        held: list[Floats | Samples] = []
        held_s, packets = 0.0, 0
        for piece in pieces:
            if isinstance(piece, AudioFormat):
                self.decoder = AudioDecoder(piece)
                continue
            assert self.decoder is not None
            for decoded in [piece] if isinstance(piece, AudioGap) else self.decoder.decode(piece):
                if isinstance(decoded, AudioGap):
                    yield self._convert(held)
                    yield from self._fill(decoded if decoded.seconds <= LONGEST_GAP_S else AudioGap(0.0))
                    continue
                samples, rate = decoded
                shape = rate, samples.shape[1]
                if rate not in RATES or samples.shape[1] not in CHANNELS:
                    continue
                if self.converter is None or shape != (self.converter.sample_rate, self.converter.channels):
                    yield self._convert(held)
                    self.converter = SampleConverter.new(*shape, self.split)
                held.append(samples)
                held_s += len(samples) / rate
            packets += 1
            if held_s >= _SLICE_S or packets >= _SLICE_PACKETS:
                yield self._convert(held)
                held_s, packets = 0.0, 0
        yield self._convert(held)

    def _fill(self, gap: AudioGap) -> Iterator[list[Samples] | AudioGap]:
        yield gap
        assert self.decoder is not None
        format = self.decoder.format
        self.converter = self.converter or SampleConverter.new(
            format.sample_rate, format.channels, self.split
        )
        rate, channels = self.converter.sample_rate, self.converter.channels
        for left in range(round(gap.seconds * rate), 0, -_SLICE_S * rate):
            yield self.converter.convert(np.zeros((min(left, _SLICE_S * rate), channels), np.float32))

    def _convert(self, held: list[Floats | Samples]) -> list[Samples]:
        """Converts the held samples, and empties the list."""
        if not held or self.converter is None:
            return []
        samples = held[0] if len(held) == 1 else np.concatenate(held, dtype=np.float32)
        held.clear()
        return self.converter.convert(samples)

    def _detect(self, data: bytes, flush: bool, after_refusal: bool) -> detection.AnyReader | None:
        head = data[: detection.HEAD_BYTES]
        if container := detection.by_signature(head):
            return container
        detection.refuse_unsupported(head)
        floats = self.encoding == "f32le"
        # So little audio holds no word, so a flush does not force a guess at its format.
        if len(head) < (detection.HEAD_BYTES // 4 if flush else detection.HEAD_BYTES):
            if floats:
                check_floats(head)
            return None
        stride = ENCODINGS[self.encoding] * self.channels
        return detection.by_content(head, after_refusal) or RawReader(stride, floats)

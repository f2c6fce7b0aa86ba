"""FFmpeg's decoders, for the packets that a `ContainerReader` finds."""

from typing import cast

import av

from streamproc.errors import BadFrame
from streamproc.media._audio.reader import AudioFormat


def open_decoder(format: AudioFormat) -> av.AudioCodecContext:
    if format.codec.startswith("WAV"):
        raise BadFrame(f"a WAV stream must hold PCM, A-law or mu-law, not {format.codec}")
    try:
        context = cast(av.AudioCodecContext, av.CodecContext.create(format.codec, "r"))
        context.sample_rate, context.layout = format.sample_rate, f"{format.channels} channels"
        context.extradata, context.thread_count = format.extradata or None, 1
        context.open()
    except (av.FFmpegError, ValueError, OverflowError):
        raise BadFrame("the audio's header is damaged") from None
    return context


def decode(context: av.AudioCodecContext, data: bytes) -> list[av.AudioFrame] | None:
    """None if the packet is damaged."""
    # Allocated by FFmpeg, which pads it: decoders read a little past the end.
    packet = av.Packet(len(data))
    packet.update(data)
    try:
        return context.decode(packet)
    except av.FFmpegError:
        return None

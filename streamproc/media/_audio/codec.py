"""FFmpeg's decoders, for the packets that a `ContainerReader` finds."""

import struct
from typing import cast

import av

from streamproc.errors import BadFrame
from streamproc.media._audio.reader import AudioFormat

#: By WAV's format tag.
_COMPRESSED_WAV = {0x02: "adpcm_ms", 0x11: "adpcm_ima_wav", 0x31: "gsm_ms"}


def open_file_decoder(format: AudioFormat) -> av.AudioCodecContext:
    """Also takes the compressed formats of voice recorders' WAV files, which a live stream may not hold."""
    if format.codec.startswith("WAV"):
        tag, block, bits = struct.unpack_from("<H10xHH", format.extradata)
        if codec := _COMPRESSED_WAV.get(tag):
            plain = AudioFormat(codec, format.sample_rate, format.channels)
            return open_decoder(plain, block_align=str(block), bits_per_coded_sample=str(bits))
    return open_decoder(format)


def open_decoder(format: AudioFormat, **options: str) -> av.AudioCodecContext:
    if format.codec.startswith("WAV"):
        raise BadFrame(f"a WAV stream must hold PCM, A-law or mu-law, not {format.codec}")
    try:
        context = cast(av.AudioCodecContext, av.CodecContext.create(format.codec, "r"))
        context.sample_rate, context.layout = format.sample_rate, f"{format.channels} channels"
        context.extradata, context.thread_count, context.options = format.extradata or None, 1, options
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

"""What FFmpeg may do with an audio file that a stranger sent."""

from __future__ import annotations

from typing import TYPE_CHECKING, BinaryIO

from streamproc.media._containers import open_input

if TYPE_CHECKING:
    from av.container import InputContainer

# Formats that hold their own media. Playlists and scripts (HLS, DASH, concat, SDP) name other files.
_DEMUXERS = """
    aac ac3 aiff amr ape asf au avi caf dts eac3 flac flv gsm loas matroska mov mp3 mpeg mpegts mxf
    nistsphere nut ogg rm truehd tta voc w64 wav wv
"""
_DECODERS = """
    aac aac_latm ac3 alac amrnb amrwb ape cook dca eac3 flac g722 g726 g726le gsm gsm_ms libopencore_amrnb
    libopencore_amrwb libopus libspeex libvorbis mp1float mp2 mp2float mp3 mp3float nellymoser opus
    real_144 speex truehd tta vorbis wavpack wmalossless wmapro wmav1 wmav2 wmavoice
    adpcm_ima_qt adpcm_ima_wav adpcm_ms adpcm_swf pcm_alaw pcm_bluray pcm_dvd pcm_mulaw pcm_s8 pcm_u8
    pcm_f32be pcm_f32le pcm_f64be pcm_f64le pcm_s16be pcm_s16le pcm_s24be pcm_s24le pcm_s32be pcm_s32le
"""
DECODERS = frozenset(_DECODERS.split())


def open_untrusted(file: BinaryIO) -> InputContainer:
    """With no protocol allowed, FFmpeg can open nothing beside the file. Pictures are never decoded."""
    options = {
        "protocol_whitelist": "none",
        "format_whitelist": ",".join(_DEMUXERS.split()),
        "codec_whitelist": ",".join(DECODERS),
    }
    return open_input(file, container_options=options)

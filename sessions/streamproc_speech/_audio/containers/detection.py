"""Tells from a stream's first bytes whether it is in a container, and in which."""

import re
import zlib

from streamproc import BadFrame
from streamproc.media._audio import mpeg, wav
from streamproc.media._audio.reader import ID3
from streamproc_speech._audio.containers import flac
from streamproc_speech._audio.containers.ogg import OggReader
from streamproc_speech._audio.containers.raw import RawReader
from streamproc_speech._audio.containers.webm import WebMReader

Container = wav.WavReader | OggReader | WebMReader | flac.FlacReader | mpeg.MpegReader
AnyReader = Container | RawReader

#: Audio is taken for bare samples only once this much of it has shown no sign of a container.
HEAD_BYTES = 4096

_READ: dict[bytes, type[Container]] = {
    wav.START.pattern: wav.WavReader,
    rb"OggS\x00\x02": OggReader,
    rb"\x1a\x45\xdf\xa3": WebMReader,
    flac.START.pattern: flac.FlacReader,
    ID3.pattern: mpeg.MpegReader,
}
_REFUSED = {
    "MP4": rb"\0...(ftyp|styp|moov|moof|mdat)",
    "AIFF": rb"FORM....AIF",
    "AVI": rb"RIFF....AVI ",
    "Wave64": rb"riff\x2e\x91",
    "Big-endian WAV": rb"RIFX....WAVE",
    "AU": rb"\.snd\0",
    "CAF": rb"caff\x00\x01",
    "AMR": rb"#!AMR",
    "FLV": rb"FLV\x01",
    "WMA": rb"\x30\x26\xb2\x75\x8e\x66",
    "WavPack": rb"wvpk",
    "NIST SPHERE": rb"NIST_1A",
    "MPEG-PS": rb"\x00\x00\x01\xba[\x21\x44]",
    "MPEG-TS": rb"(\x47[^\x47].{186}){12}",
    "AC-3": rb"\x0b\x77..(..)(.{122,1920}?\x0b\x77..\1){2}",
    "A playlist": rb"#EXTM3U|ffconcat",
}
# What a recorder sends after its first chunk: an Ogg page, a cluster, a run of WebM blocks, an MP4 fragment.
_MIDWAY = re.compile(
    rb"OggS\0|\x1f\x43\xb6\x75|moof\0\0\0\x10mfhd|(\xa3([\x80-\xff]|[\x40-\x47].)\x81..\x80.{1,1500}?){3}",
    re.DOTALL,
)
_ADVICE = "send WebM or Ogg with Opus, WAV, FLAC, MP3, AAC in ADTS, or bare samples"


def by_signature(head: bytes) -> Container | None:
    """The reader for a stream that starts as its kind of file does."""
    return next((reader() for start, reader in _READ.items() if re.match(start, head, re.DOTALL)), None)


def by_content(head: bytes, after_refusal: bool) -> Container | None:
    """For a head without a signature. None means bare samples, and what is neither is refused."""
    if any(_has_frames_from(head, found.start()) for found in mpeg.SYNC.finditer(head[: HEAD_BYTES // 2])):
        return mpeg.MpegReader()
    # After a file's first chunk was refused, its later chunks can be told only by being incompressible.
    dense = after_refusal and len(zlib.compress(head, 1)) > 0.97 * len(head) > 500
    if dense or _MIDWAY.search(head):
        raise BadFrame("this is the middle of a compressed stream; send the recording from its first byte")
    return None


def refuse_unsupported(head: bytes) -> None:
    for name, start in _REFUSED.items():
        if re.match(start, head, re.DOTALL):
            raise BadFrame(f"{name} cannot be decoded as a live stream; {_ADVICE}")


def _has_frames_from(head: bytes, first: int) -> bool:
    """Whether frames of one kind follow each other from there to the end."""
    at, frames = first, []
    while at + mpeg.HEADER_BYTES <= len(head):
        if (frame := mpeg.header(head, at)) is None:
            return False
        frames.append(frame)
        at += frame.size
    # A steady tone could repeat a header's bytes at the right distance, but then it would also have them
    # between the frames.
    alike = len({frame[:2] for frame in frames}) == 1
    return len(frames) >= 3 and alike and head.count(head[first : first + 4]) <= len(frames) + 2

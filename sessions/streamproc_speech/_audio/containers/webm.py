"""Opus in WebM or Matroska (RFC 9559), also with the unknown sizes that browsers write."""

import re
from collections.abc import Iterator

from streamproc import BadFrame
from streamproc.media._audio.reader import ContainerReader, Piece
from streamproc_speech._audio.containers.ogg import opus_format
from streamproc_speech._audio.decoder import LARGEST_PACKET

_TRACKS, _TRACK_ENTRY, _NUMBER, _DEFAULT, _CODEC, _CODEC_PRIVATE = 0x1654AE6B, 0xAE, 0xD7, 0x88, 0x86, 0x63A2
# Segment, Cluster and BlockGroup. Their children are read as if they followed them, so no size is needed.
_ENTERED = {0x18538067, 0x1F43B675, 0xA0}
_BLOCKS = {0xA3, 0xA1}
# The other children of those three, and the file's header. Any further ID is damage.
_SKIPPED = {0x1A45DFA3, 0x114D9B74, 0x1549A966, 0x1C53BB6B, 0x1254C367, 0x1043A770, 0x1941A469}
_SKIPPED |= {0xEC, 0xBF, 0xE7, 0xA7, 0xAB, 0x9B, 0xFA, 0xFB, 0xA4, 0x75A1, 0x75A2}
_FILE_OR_CLUSTER = re.compile(rb"\x1a\x45\xdf\xa3|\x1f\x43\xb6\x75")
_LARGEST_TRACKS = 2**17
_LACED = 0x06


class WebMReader(ContainerReader, tag="WebM"):
    track: int | None = None

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        try:
            kind, body, end = _element(data, at)
            if kind in _BLOCKS:
                return self._read_block(data, body, end, pieces)
        except IndexError:
            return None
        if kind == _TRACKS:
            if end - body > _LARGEST_TRACKS:
                raise BadFrame(f"the WebM header's list of tracks is over {_LARGEST_TRACKS} bytes")
            if len(data) < end:
                return None
            pieces.append(self._choose_track(data[body:end]))
            return end
        if kind in _ENTERED:
            return body
        return end if kind in _SKIPPED else self.search(_FILE_OR_CLUSTER, data, at)

    def _read_block(self, data: bytes, body: int, end: int, pieces: list[Piece]) -> int | None:
        if self.track is None:
            raise BadFrame("the WebM stream has sound before its list of tracks")
        track, after = _number(data, body)
        if track != self.track:
            return end
        if end - after > LARGEST_PACKET:
            return self.search(_FILE_OR_CLUSTER, data, body)
        if len(data) < end:
            return None
        # A time of two bytes and the flags come before the packet.
        if data[after + 2] & _LACED:
            raise BadFrame("laced Matroska blocks are not supported in a live stream")
        pieces += [data[after + 3 : end]] if end > after + 3 else []
        return end

    def _choose_track(self, tracks: bytes) -> Piece:
        entries = [dict(_children(entry)) for kind, entry in _children(tracks) if kind == _TRACK_ENTRY]
        opus = [entry for entry in entries if entry.get(_CODEC, b"").rstrip(b"\0") == b"A_OPUS"]
        if not opus:
            found = ", ".join(ascii(entry.get(_CODEC, b"")[:20])[1:] for entry in entries[:4])
            raise BadFrame(f"a live WebM stream must hold Opus; this has {found or 'no track'}")
        chosen = min(opus, key=lambda entry: entry.get(_DEFAULT) == b"\0")
        self.track = int.from_bytes(chosen.get(_NUMBER, b"")[-4:])
        return opus_format(chosen.get(_CODEC_PRIVATE, b""))


def _number(data: bytes, at: int) -> tuple[int, int]:
    """A number whose leading zero bits give its length, and where it ends. IndexError if it is incomplete."""
    size = min(8, 9 - data[at].bit_length())
    if len(data) < at + size:
        raise IndexError
    return int.from_bytes(data[at : at + size]) & ((1 << 7 * size) - 1), at + size


def _element(data: bytes, at: int) -> tuple[int, int, int]:
    """Its ID, and where its content starts and ends."""
    _, after = _number(data, at)
    size, body = _number(data, after)
    return int.from_bytes(data[at:after]), body, body + size


def _children(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        try:
            kind, body, at = _element(data, at)
        except IndexError:
            raise BadFrame("the WebM header is damaged") from None
        yield kind, data[body:at]

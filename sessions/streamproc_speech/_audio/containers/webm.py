"""Opus in WebM or Matroska (RFC 9559), also with the unknown sizes that browsers write."""

import re
from collections.abc import Iterator

from streamproc import BadFrame
from streamproc.media._audio.reader import AudioGap, ContainerReader, Piece
from streamproc_speech._audio.containers import opus

_CLUSTER, _CLUSTER_TIME, _INFO, _TICK_NS = 0x1F43B675, 0xE7, 0x1549A966, 0x2AD7B1
_TRACKS, _TRACK_ENTRY, _NUMBER, _DEFAULT, _CODEC, _CODEC_PRIVATE = 0x1654AE6B, 0xAE, 0xD7, 0x88, 0x86, 0x63A2
# Segment, Cluster and BlockGroup. Their children are read as if they followed them, so no size is needed.
_ENTERED = {0x18538067, _CLUSTER, 0xA0}
_BLOCKS = {0xA3, 0xA1}
# The other children of those three, and the file's header. Any further ID is damage.
_SKIPPED = {0x1A45DFA3, 0x114D9B74, 0x1C53BB6B, 0x1254C367, 0x1043A770, 0x1941A469, 0x75A1, 0x75A2}
# Damage often looks like one of these short IDs, so among the sound they are believed only with a small size.
_SMALL, _SMALL_BYTES = {0xEC, 0xBF, 0xA7, 0xAB, 0x9B, 0xFA, 0xFB, 0xA4, _CLUSTER_TIME}, 8
# Where to go on after damage: a file, a cluster, or a block of one of the first tracks.
_LANDMARK = re.compile(
    rb"\x1a\x45\xdf\xa3|\x1f\x43\xb6\x75|\xa3([\x84-\xff]|[\x40-\x47].)[\x81\x82]..\x80", re.DOTALL
)
_LARGEST_HEADER = 2**17
_LACED = 0x06
# Blocks' times are rounded, and a browser's wobble.
_JITTER_S = 0.015


class WebMReader(ContainerReader, tag="WebM"):
    track: int | None = None
    #: The highest track number, and the unit of time.
    tracks: int = 127
    tick_s: float = 0.001
    #: The current cluster's time in ticks, and the time at which the latest packet ends.
    cluster: int | None = None
    reached_s: float | None = None
    #: From damage until the next cluster. The damage may have hidden a cluster's start, and so its time.
    unsure: bool = False
    first_of_cluster: bool = False

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        try:
            kind, body, end = _element(data, at)
            if kind in _BLOCKS:
                return self._read_block(data, at, body, end, pieces)
        except IndexError:
            return None
        if kind in _SMALL and end - body > _SMALL_BYTES and self.reached_s is not None:
            return self.search(_LANDMARK, data, at)
        if kind in (_TRACKS, _INFO, _CLUSTER_TIME):
            if end - body > _LARGEST_HEADER:
                raise BadFrame(f"a part of the WebM header is over {_LARGEST_HEADER} bytes")
            if len(data) < end:
                return None
            self._note(kind, data[body:end], pieces)
            return end
        if kind == _CLUSTER:
            self.cluster, self.first_of_cluster = None, True
        if kind in _ENTERED:
            return body
        return end if kind in _SKIPPED or kind in _SMALL else self.search(_LANDMARK, data, at)

    def _note(self, kind: int, content: bytes, pieces: list[Piece]) -> None:
        if kind == _TRACKS:
            pieces.append(self._choose_track(content))
            self.reached_s = None
        elif kind == _INFO:
            self.tick_s = int.from_bytes(dict(_children(content)).get(_TICK_NS, b"")[-4:]) / 1e9 or 0.001
        elif self.cluster is None and self.first_of_cluster:
            self.cluster = int.from_bytes(content[-6:])

    def _read_block(self, data: bytes, at: int, body: int, end: int, pieces: list[Piece]) -> int | None:
        if self.track is None:
            raise BadFrame("the WebM stream has sound before its list of tracks")
        track, after = _number(data, body)
        if track != self.track and 0 < track <= self.tracks:
            return end
        # A time of two bytes and the flags come before the packet.
        if track != self.track or not 3 <= end - after <= opus.LARGEST_PACKET:
            return self.search(_LANDMARK, data, at)
        if len(data) < end:
            return None
        if data[after + 2] & _LACED:
            if self.reached_s is None:
                raise BadFrame("laced Matroska blocks are not supported in a live stream")
            return self.search(_LANDMARK, data, at)
        if packet := data[after + 3 : end]:
            pieces += [*self._gap(int.from_bytes(data[after : after + 2], signed=True), packet), packet]
        return end

    def _gap(self, ticks: int, packet: bytes) -> list[AudioGap]:
        """Only damage makes a gap. Recorders also jump for reasons of their own."""
        reached_s = self.reached_s or 0.0
        start_s = reached_s if self.cluster is None else (self.cluster + ticks) * self.tick_s
        unsure = self.unsure or self.lost > 0
        missing_s = start_s - reached_s if unsure and start_s > reached_s + _JITTER_S else 0.0
        self.reached_s = (reached_s + missing_s if unsure else start_s) + opus.samples(packet) / opus.RATE
        self.unsure = unsure and not (self.first_of_cluster and self.cluster is not None)
        self.first_of_cluster = False
        return [AudioGap(missing_s)] if missing_s else []

    def _choose_track(self, tracks: bytes) -> Piece:
        entries = [dict(_children(entry)) for kind, entry in _children(tracks) if kind == _TRACK_ENTRY]
        fitting = [entry for entry in entries if entry.get(_CODEC, b"").rstrip(b"\0") == b"A_OPUS"]
        if not fitting:
            found = ", ".join(ascii(entry.get(_CODEC, b"")[:20])[1:] for entry in entries[:4])
            raise BadFrame(f"a live WebM stream must hold Opus; this has {found or 'no track'}")
        chosen = min(fitting, key=lambda entry: entry.get(_DEFAULT) == b"\0")
        self.track = int.from_bytes(chosen.get(_NUMBER, b"")[-4:])
        self.tracks = max(int.from_bytes(entry.get(_NUMBER, b"")[-4:]) for entry in entries)
        return opus.audio_format(chosen.get(_CODEC_PRIVATE, b""))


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

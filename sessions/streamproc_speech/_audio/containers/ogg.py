"""Opus in Ogg (RFC 3533 and RFC 7845)."""

import re

from streamproc import BadFrame
from streamproc.media._audio.reader import AudioFormat, ContainerReader, Piece
from streamproc_speech._audio.decoder import LARGEST_PACKET

_PAGE = re.compile(rb"OggS\0")
_HEADER_BYTES = 27
_CONTINUES, _BEGINS = 1, 2


class OggReader(ContainerReader, tag="Ogg"):
    #: The serial number of the Opus stream, among those that the pages interleave.
    serial: bytes = b""
    #: The start of a packet that continues on the next page. It stops growing once it is too large to be
    #: audio.
    partial: bytes = b""

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        if len(data) < at + _HEADER_BYTES:
            return None
        if not _PAGE.match(data, at):
            return self.search(_PAGE, data, at)
        flags, serial = data[at + 5], data[at + 14 : at + 18]
        body = at + _HEADER_BYTES + data[at + _HEADER_BYTES - 1]
        sizes = data[at + _HEADER_BYTES : body]
        if len(data) < (end := body + sum(sizes)):
            return None
        if flags & _BEGINS:
            if data.startswith(b"OpusHead", body):
                pieces.append(opus_format(data[body:end]))
                self.serial = serial
        elif not self.serial:
            raise BadFrame("a live Ogg stream must hold Opus, and start with its header")
        elif serial != self.serial:
            self.lost += end - at
        else:
            packet = self.partial if flags & _CONTINUES else b""
            for size in sizes:
                packet, body = (packet + data[body : body + size])[: LARGEST_PACKET + 1], body + size
                if size < 255:
                    if 0 < len(packet) <= LARGEST_PACKET and not packet.startswith(b"OpusTags"):
                        pieces.append(packet)
                    packet = b""
            self.partial = packet
        return end


def opus_format(head: bytes) -> AudioFormat:
    """From the identification header of RFC 7845, which Ogg and WebM both carry."""
    if not head.startswith(b"OpusHead") or not 19 <= len(head) < 300:
        raise BadFrame("the Opus header is damaged")
    return AudioFormat("libopus", 48000, head[9], head)

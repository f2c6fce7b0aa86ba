"""Opus in Ogg (RFC 3533 and RFC 7845)."""

import re
import struct
import zlib

from streamproc import BadFrame
from streamproc.media._audio.reader import AudioGap, ContainerReader, Piece
from streamproc_speech._audio.containers import opus

_PAGE = re.compile(rb"OggS\0")
_HEADER_BYTES = 27
_CONTINUES, _BEGINS = 1, 2
_TOO_LARGE = bytes(opus.LARGEST_PACKET + 1)
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class OggReader(ContainerReader, tag="Ogg"):
    #: The serial number of the Opus stream, among those that the pages interleave.
    serial: bytes = b""
    #: The start of a packet that continues on the next page. It stops growing once it is too large to be
    #: audio.
    partial: bytes = b""
    #: The granule position that the packets so far have reached, and the number of the latest intact page.
    granule: int | None = None
    page: int | None = None
    #: The samples in the latest intact packet.
    packet_samples: int = 0

    def read(self, data: bytes, at: int, pieces: list[Piece]) -> int | None:
        if len(data) < at + _HEADER_BYTES:
            return None
        if not _PAGE.match(data, at):
            return self.search(_PAGE, data, at)
        flags, granule, serial, page = struct.unpack_from("<Bq4sI", data, at + 5)
        body = at + _HEADER_BYTES + data[at + _HEADER_BYTES - 1]
        sizes = data[at + _HEADER_BYTES : body]
        if len(data) < (end := body + sum(sizes)):
            return None
        if not (intact := _has_its_checksum(data[at:end])) and _PAGE.search(data, at + 1, end):
            # Its length is wrong, since the next page starts inside it.
            return self.search(_PAGE, data, at)
        if flags & _BEGINS:
            if data.startswith(b"OpusHead", body):
                pieces.append(opus.audio_format(data[body:end]))
                self.serial, self.granule, self.page, self.packet_samples = serial, None, page, 0
        elif not self.serial:
            raise BadFrame("a live Ogg stream must hold Opus, and start with its header")
        elif serial != self.serial:
            self.lost += end - at
        else:
            # The rest of a packet whose start was lost is made too large to be taken for audio.
            lost = not self.partial or (intact and self.page not in (None, page - 1))
            start = (_TOO_LARGE if lost else self.partial) if flags & _CONTINUES else b""
            packets = self._packets(start, data[body:end], sizes)
            pieces += self._after_any_gap(packets, granule, page) if intact else self._salvaged(packets)
        return end

    def _packets(self, packet: bytes, body: bytes, sizes: bytes) -> list[bytes]:
        packets, at = [], 0
        for size in sizes:
            packet, at = (packet + body[at : at + size])[: len(_TOO_LARGE)], at + size
            if size < 255:
                if 0 < len(packet) <= opus.LARGEST_PACKET and not packet.startswith(b"OpusTags"):
                    packets.append(packet)
                packet = b""
        self.partial = packet
        return packets

    def _after_any_gap(self, packets: list[bytes], granule: int, page: int) -> list[Piece]:
        """Only a missing or damaged page makes a gap. Recorders also jump for reasons of their own."""
        if not packets:
            self.page = page if page - 1 == self.page else self.page
            return []
        # A radio station starts each listener in the middle, so a first page has no gap unless after damage.
        reached = 0 if self.granule is None and self.lost and self.page is not None else self.granule
        skipped = reached is not None and page - 1 != self.page
        missing = granule - sum(map(opus.samples, packets)) - (reached or 0) if skipped else 0
        self.granule, self.page, self.packet_samples = granule, page, opus.samples(packets[-1])
        return [AudioGap(missing / opus.RATE), *packets] if missing > 0 else [*packets]

    def _salvaged(self, packets: list[bytes]) -> list[Piece]:
        """Most of a damaged page is good. A packet of another length is not, and would move the clock."""
        usual = self.packet_samples or (opus.samples(packets[0]) if packets else 0)
        kept = [packet for packet in packets if opus.samples(packet) == usual <= opus.MOST_SAMPLES]
        self.granule = (self.granule or 0) + usual * len(kept) if kept else self.granule
        return [AudioGap(0.0), *kept] if kept else []


def _has_its_checksum(page: bytes) -> bool:
    """Ogg's CRC-32 is zlib's, with the bits in the opposite order and no inversions."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    crc = zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4).translate(_MIRRORED) == page[22:26]

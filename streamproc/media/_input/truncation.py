"""Noticing that a recording is cut off."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from streamproc.media._input.liveness import stated_seconds

if TYPE_CHECKING:
    from av import Packet, VideoStream
    from av.container import InputContainer


class TruncationCheck:
    """Compares how far a recording's packets reach with the length that its header states."""

    def __init__(self, container: InputContainer, stream: VideoStream, source: str) -> None:
        names = container.format.name.split(",")
        self._stated = 0.0  # It stays 0 for formats whose length FFmpeg only estimates.
        if "avi" in names and stated_seconds(container) and not _is_whole_avi(source):
            self._stated = float(stream.frames * (stream.time_base or 0))
        elif {"mp4", "matroska", "flv", "asf"} & set(names):
            self._stated = stated_seconds(container)
        self._stream, self._stated_packets = stream, stream.frames
        self._packets = 0
        self._reached = self._longest_step = 0.0
        self._last_is_partial = False

    def add(self, packet: Packet[Any]) -> None:
        # Sound counts too, since it may go on after the last picture. A timecode track does not, since its
        # one packet spans the whole file.
        ticks = packet.dts if packet.pts is None else packet.pts
        if ticks is None or not packet.size or packet.stream.type == "data":
            return
        self._last_is_partial = packet.is_corrupt
        unit = packet.time_base
        end = (ticks + (packet.duration or 0)) * unit.numerator / unit.denominator
        if self._packets:
            self._longest_step = max(self._longest_step, end - self._reached)
        self._packets += packet.stream is self._stream
        self._reached = max(self._reached, end)

    def shortfall(self) -> str | None:
        """Where the recording ends, if that is too early."""
        all_there = 0 < self._stated_packets <= self._packets
        if not all_there and self._reached + self._longest_step + 1 < self._stated:
            return f"after {self._reached:.1f} of its {self._stated:.1f} seconds"
        return "in the middle of a packet" if self._last_is_partial else None


def _is_whole_avi(source: str) -> bool:
    """Whether the file is as large as its RIFF headers say.

    The count of packets cannot tell, because an AVI's frame count includes repeats that have no packet.
    """
    if not os.path.isfile(source):
        return False
    size, at = os.path.getsize(source), 0
    with open(source, "rb") as file:
        while (header := file.read(8)).startswith(b"RIFF"):
            at = file.seek(at + 8 + int.from_bytes(header[4:], "little"))
    return at <= size

"""Regrouping packets, which come in decoding order, into one frame for each picture in display order.

With B-frames a decoder gives out its nth picture once it has had n + `delay` packets, whichever of them
holds that picture. So frames are made by counting, and timestamps are only sorted and handed out.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from streamproc.media._decoding.packet_frame import PacketFrame
from streamproc.media._framing.access_units import AccessUnit
from streamproc.media._input.track import InputPacket


class OutputPicture(NamedTuple):
    """The next picture in display order."""

    timestamp: float | None
    #: The last packet that a decoder needs before it outputs this picture.
    arrival: InputPacket
    #: None for a picture that is passed over, because the reader is behind.
    frame: PacketFrame | None


class ReorderBuffer:
    """Follows which pictures a decoder would hold back and output, through one coded video sequence.

    A sequence runs from a keyframe to the next one that is closed or makes the decoder start again.
    """

    def __init__(self, first: AccessUnit) -> None:
        assert first.format is not None
        self._format, self._latest = first.format, first.arrival
        #: The frame that is being filled.
        self._frame = self._keyframe(None if first.coded.closed else (0, first.coded.recovery))
        self._frame.packets.append(first.coded.data)
        #: How many of the next packets are leading pictures, which refer to video before the sequence.
        self._undecodable = first.leading
        #: With intra refresh, how many of the first pictures are not whole yet.
        self._incomplete = 0 if first.coded.closed else first.coded.recovery
        #: The pictures that a decoder would now hold back, as a heap in display order.
        self._held: list[tuple[float, int, AccessUnit]] = []
        self._count = itertools.count()
        self._hold(first)

    def add(self, unit: AccessUnit) -> None:
        # A frame counts as a keyframe only if decoding can start at its first packet.
        if unit.coded.keyframe and not self._frame.packets:
            self._frame = self._keyframe((len(self._held) + unit.leading, unit.coded.recovery))
        self._frame.packets.append(unit.coded.data)
        self._latest = unit.arrival
        if self._undecodable:
            self._undecodable -= 1
        else:
            self._hold(unit)

    def ready(self) -> Iterator[OutputPicture]:
        """The pictures that a decoder outputs after the packets added so far."""
        while len(self._held) > self._format.delay:
            yield from self._show()

    def end(self) -> Iterator[OutputPicture]:
        """The pictures that are still held back."""
        while self._held:
            self._frame.end = True
            yield from self._show()

    def _hold(self, unit: AccessUnit) -> None:
        heapq.heappush(
            self._held, (-math.inf if unit.timestamp is None else unit.timestamp, next(self._count), unit)
        )

    def _show(self) -> Iterator[OutputPicture]:
        *_, unit = heapq.heappop(self._held)
        self._incomplete -= 1
        # A discarded packet is cut by the file's edit list. It is still sent, since later pictures need it.
        if unit.arrival.packet.is_discard or unit.out_of_order or self._incomplete >= 0:
            self._frame.skip += 1
        elif self._latest.late:
            self._frame.skip += 1
            yield OutputPicture(unit.timestamp, self._latest, None)
        else:
            frame, self._frame = self._frame, PacketFrame(self._format.codec, [], keyframe=False, index=0)
            yield OutputPicture(unit.timestamp, self._latest, frame)

    def _keyframe(self, open: tuple[int, int] | None) -> PacketFrame:
        return msgspec.structs.replace(self._format, packets=[], open=open)


def sequences(units: Iterator[AccessUnit], is_last: Callable[[], bool]) -> Iterator[Iterator[OutputPicture]]:
    """Each sequence's pictures, which have to be read before the next sequence is asked for."""
    first = next(units, None)

    def pictures(sequence: ReorderBuffer) -> Iterator[OutputPicture]:
        nonlocal first
        first = None
        yield from sequence.ready()
        for unit in units:
            if unit.coded.closed or unit.coded.restarts:
                first = unit
                break
            sequence.add(unit)
            yield from sequence.ready()
        if first is not None or is_last():
            yield from sequence.end()

    while first is not None:
        yield pictures(ReorderBuffer(first))

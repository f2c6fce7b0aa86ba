"""The packets of a live source, between the thread that reads them and the caller that takes them."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from streamproc.media._input.track import InputPacket, PacketRun, VideoTrack

#: A caller that leaves a packet waiting for longer after it is due has fallen behind.
STALE_SECONDS = 0.25
#: The queue is normally cut short at a keyframe. This bounds it for a camera that sends none.
_MAX_BYTES = 128 * 2**20


class _QueuedPacket(NamedTuple):
    track: VideoTrack
    arrival: InputPacket
    due: float


class PacketQueue:
    """Gives each packet out when it is due. A caller that has fallen behind skips to the newest picture."""

    def __init__(self) -> None:
        #: The nominal rate of the track that is being given out.
        self.fps: float | None = None
        #: Guards the fields below.
        self._changed = threading.Condition()
        self._packets: deque[_QueuedPacket] = deque()
        self._bytes = 0
        #: Whether packets have been dropped since the last one that was given out.
        self._has_gap = False
        #: How many of the queued packets are still to be marked as late.
        self._late = 0
        self._ended = self._closed = False
        self._error: Exception | None = None

    def close(self) -> None:
        with self._changed:
            self._closed, self._error = True, None
            self._drop(len(self._packets))
            self._changed.notify_all()

    def put(self, track: VideoTrack, arrival: InputPacket) -> None:
        assert arrival.at is not None
        with self._changed:
            if self._closed:
                return
            if self._bytes > _MAX_BYTES:
                self._drop(len(self._packets))
            self._packets.append(_QueuedPacket(track, arrival, arrival.at))
            self._bytes += arrival.packet.size
            if arrival.packet.is_keyframe:
                self._drop_stale_groups()
            self._changed.notify_all()

    def end(self, error: Exception | None) -> None:
        """No more packets follow. The error is raised after those that are queued."""
        with self._changed:
            self._ended, self._error = True, None if self._closed else error
            self._changed.notify_all()

    def wait_until_closed(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._closed, seconds)

    def runs(self) -> Iterator[PacketRun]:
        while True:
            with self._changed:
                if not self._wait_until_due():
                    break
                track, self._has_gap = self._packets[0].track, False
            self.fps = track.fps
            yield PacketRun(track, self._arrivals(track), self._is_exhausted)
        if self._error is not None:
            raise self._error

    def _arrivals(self, track: VideoTrack) -> Iterator[InputPacket]:
        while True:
            with self._changed:
                if not self._wait_until_due() or self._has_gap or self._packets[0].track is not track:
                    return
                # Only the packets that are due now are marked, so that a caller that is too slow ever to
                # empty the queue still gets pictures.
                if not self._late and time.monotonic() - self._packets[0].due > STALE_SECONDS:
                    self._late = len(self._due_packets())
                self._late = max(self._late - 1, 0)
                arrival = self._packets.popleft().arrival
                self._bytes -= arrival.packet.size
                arrival.late = self._late > 0
            yield arrival

    def _wait_until_due(self) -> bool:
        """False if no packet will come."""
        while self._packets or not (self._ended or self._closed):
            wait = self._packets[0].due - time.monotonic() if self._packets else None
            if wait is not None and wait <= 0:
                if not self._late and -wait > STALE_SECONDS:
                    self._drop_stale_groups()
                return True
            self._changed.wait(wait)
        return False

    def _is_exhausted(self) -> bool:
        return self._ended and not (self._packets or self._closed or self._error)

    def _due_packets(self) -> list[_QueuedPacket]:
        now = time.monotonic()
        return list(itertools.takewhile(lambda each: each.due <= now, self._packets))

    def _drop_stale_groups(self) -> None:
        """Skip to the latest keyframe that is due, if the video before it is stale."""
        due = self._due_packets()
        for position in reversed(range(1, len(due))):
            if due[position].arrival.packet.is_keyframe:
                if due[position].due - due[0].due > STALE_SECONDS:
                    self._drop(position)
                return

    def _drop(self, count: int) -> None:
        for _ in range(count):
            self._bytes -= self._packets.popleft().arrival.packet.size
        self._has_gap, self._late = True, 0

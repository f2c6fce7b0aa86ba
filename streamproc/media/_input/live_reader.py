"""Reads a live source on a thread of its own, so that nothing piles up in a socket, and reconnects it."""

from __future__ import annotations

import itertools
import logging
import time
import zlib
from collections import deque
from typing import TYPE_CHECKING, Any

from streamproc._backoff import Backoff
from streamproc.errors import SetupError
from streamproc.media._input import reader_threads
from streamproc.media._input.address import SourceAddress, SourceUnreachable
from streamproc.media._input.camera_clock import MAX_HOLD_SECONDS, CameraClock
from streamproc.media._input.opening import Connection, connect
from streamproc.media._input.packet_queue import PacketQueue
from streamproc.media._input.snapshots import SnapshotPoller
from streamproc.media._input.track import InputPacket

if TYPE_CHECKING:
    from av import Packet

_log = logging.getLogger("streamproc.media")

#: More than the three segments with which FFmpeg joins a playlist.
_REMEMBERED_PACKETS = 4096
_Fingerprint = tuple[int | None, int]


class LiveReader:
    """Fills `queue`. It tries to connect until `reconnect_for` seconds have passed without a packet."""

    def __init__(
        self, address: SourceAddress, opened: Connection | SourceUnreachable, reconnect_for: float
    ) -> None:
        self.queue = PacketQueue()
        self._address, self._reconnect_for = address, reconnect_for
        self._backoff = Backoff(0.05, 2.0)
        #: The problems that have been logged in this outage.
        self._logged: set[str] = set()
        self._last_packet_at = time.monotonic()
        #: None until the first packet.
        self._clock: CameraClock | None = None
        self._head_start = 0.0
        #: The first and the latest packets, to recognise video that a new connection sends again.
        self._first: _Fingerprint | None = None
        self._recent: deque[_Fingerprint] = deque(maxlen=_REMEMBERED_PACKETS)
        #: Whether the last connection may have been a slow download of a recording, and how that one broke.
        self._off_pace = False
        self._broken_download: SetupError | None = None
        reader_threads.start(lambda: self._run(opened))

    def _run(self, opened: Connection | SourceUnreachable) -> None:
        try:
            self._keep_connected(opened)
        except Exception as error:
            self.queue.end(error)
        else:
            self.queue.end(None)

    def _keep_connected(self, opened: Connection | SourceUnreachable) -> None:
        if isinstance(opened, SourceUnreachable):
            self._log_once(str(opened), "waiting for it")
        connection = None if isinstance(opened, SourceUnreachable) else opened
        while connection or not self.queue.wait_until_closed(self._backoff.next()):
            before, error = self._last_packet_at, None
            try:
                connection = connection or connect(self._address, was_live=self._clock is not None)
                if self._shows_the_end(connection):
                    break
                if not self._read(connection) or not connection.live:
                    return
            except SetupError as caught:
                error = caught
            may_have_finished = False
            if connection and self._last_packet_at > before:
                self._off_pace = bool(connection.pace and not connection.pace.kept_real_time)
                self._broken_download = error if self._off_pace else None
                # The next connection shows whether a playlist has been closed, or a download is complete.
                may_have_finished = error is None and (connection.segmented or self._off_pace)
            connection, problem = None, str(error or f"{self._address.name} ended")
            if not may_have_finished:
                if time.monotonic() - self._last_packet_at >= self._reconnect_for:
                    raise SetupError(f"{problem}; gave up after {self._reconnect_for:g} s without a frame")
                self._log_once(problem, "reconnecting")
        if self._broken_download:
            raise self._broken_download

    def _shows_the_end(self, connection: Connection) -> bool:
        """Whether a new connection shows that the source has nothing more to give."""
        if self._clock is None or isinstance(connection, SnapshotPoller):
            return False
        if connection.segmented:
            return not connection.live
        first = connection.peek() if connection.pace else None
        if first is None or _fingerprint(first) != self._first:
            return False
        if not self._off_pace:
            _log.warning("%s begins with the same video again; it is taken to be new", self._address.name)
        return self._off_pace

    def _read(self, connection: Connection) -> bool:
        """Queue the connection's packets. Returns False if the queue has been closed."""
        packets = connection.packets()
        first, repeated = next(packets, None), None
        while first is not None and connection.segmented and _fingerprint(first) in self._recent:
            repeated, first = _fingerprint(first), next(packets, None)
        if first is None:
            return True
        # Where the repeats end with the last packet that was queued, the video goes on unbroken.
        if self._clock is None or repeated is None or repeated != self._recent[-1]:
            self._clock, self._first = self._new_clock(connection), _fingerprint(first)
        if self._logged:
            _log.info("%s is connected", self._address.name)
        self._logged.clear()
        self._backoff.reset()
        for packet in itertools.chain([first], packets):
            if connection.segmented:
                self._recent.append(_fingerprint(packet))
            self._last_packet_at = now = time.monotonic()
            due = self._clock.schedule(packet, now)
            self.queue.put(self._clock.track, InputPacket(packet, due, time.time() + due - now))
            # A source that was down at the start may be a recording, which is read no faster than it plays.
            if self.queue.wait_until_closed(0 if connection.live else due - now):
                return False
        return True

    def _new_clock(self, connection: Connection) -> CameraClock:
        now = time.monotonic()
        # A later connection is not read ahead, but it begins with as large a burst as the first one did.
        self._head_start = max(self._head_start, connection.head_start)
        hold = MAX_HOLD_SECONDS if connection.segmented or not connection.live else 2 * self._head_start
        # A download may come at any speed, so over HTTP the speed says nothing of the camera's clock.
        check_rate = connection.live and not self._address.is_http
        return CameraClock(
            connection.track, now, hold, check_rate, self._clock.delay(now) if self._clock else 0.0
        )

    def _log_once(self, problem: str, remedy: str) -> None:
        if problem not in self._logged and not self.queue.wait_until_closed(0):
            self._logged.add(problem)
            _log.warning("%s; %s", problem, remedy)


def _fingerprint(packet: Packet[Any]) -> _Fingerprint:
    return packet.pts, zlib.crc32(packet)

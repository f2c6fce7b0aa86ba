"""A live source, read on a thread of its own so that nothing stale piles up in a socket."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from streamproc._backoff import Backoff
from streamproc.errors import SetupError
from streamproc.media._input.address import SourceAddress, SourceUnreachable
from streamproc.media._input.demuxer import InputPacket, PacketRun, VideoDemuxer, VideoTrack

_log = logging.getLogger("streamproc.media")

#: A reader that leaves a packet waiting for longer is behind. Networks deliver in bursts, so it is not 0.
STALE_SECONDS = 0.25
#: The queue is normally emptied at a keyframe. This bounds it for a camera that sends none.
_MAX_WAITING_BYTES = 64 * 2**20


class _QueuedPacket(NamedTuple):
    #: Rises at each reconnect, and wherever packets were dropped.
    run: int
    track: VideoTrack
    arrival: InputPacket


class LiveReader:
    """Queues a live source's packets. It tries to connect until `reconnect_for` seconds pass without one."""

    def __init__(
        self, address: SourceAddress, opened: VideoDemuxer | SourceUnreachable, reconnect_for: float
    ) -> None:
        self._address, self._reconnect_for = address, reconnect_for
        #: The nominal rate of the track that is being read.
        self.fps: float | None = None
        #: Guards the fields below.
        self._changed = threading.Condition()
        self._waiting: deque[_QueuedPacket] = deque()
        self._bytes = self._run = 0
        #: How many of the queued packets are still to be marked as late.
        self._late = 0
        self._ended = self._closed = False
        self._error: Exception | None = None
        threading.Thread(target=self._read, args=(opened,), name="streamproc-camera", daemon=True).start()

    def close(self) -> None:
        with self._changed:
            self._closed = self._ended = True
            self._waiting.clear()
            self._changed.notify_all()

    # The reader's side

    def runs(self) -> Iterator[PacketRun]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._ended)
                if not self._waiting:
                    break
                first = self._waiting[0]
            self.fps = first.track.fps
            yield PacketRun(first.track, self._arrivals(first.run))
        if self._error is not None and not self._closed:
            raise self._error

    def _arrivals(self, run: int) -> Iterator[InputPacket]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._ended or self._run != run)
                if not self._waiting or self._waiting[0].run != run:
                    return
                # Only the packets queued now are marked, so that a reader that is too slow ever to empty
                # the queue still gets pictures.
                if not self._late and self._is_stale():
                    self._late = len(self._waiting)
                self._late = max(self._late - 1, 0)
                arrival = self._waiting.popleft().arrival
                self._bytes -= arrival.packet.size
                arrival.late = self._late > 0
            yield arrival

    def _is_stale(self) -> bool:
        oldest = self._waiting[0].arrival.at if self._waiting else None
        return oldest is not None and time.monotonic() - oldest > STALE_SECONDS

    # The thread's side

    def _read(self, opened: VideoDemuxer | SourceUnreachable) -> None:
        try:
            self._keep_connected(opened)
        except Exception as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _keep_connected(self, opened: VideoDemuxer | SourceUnreachable) -> None:
        name, seen_at = self._address.name, time.monotonic()
        demuxer = opened if isinstance(opened, VideoDemuxer) else None
        backoff, connected = Backoff(0.05, 2.0), demuxer is not None
        # Each problem is logged once in an outage.
        told = set() if demuxer else {str(opened)}
        if demuxer is None:
            _log.warning("%s; waiting for it", opened)
        while True:
            try:
                demuxer = demuxer or VideoDemuxer(self._address)
                for packet in demuxer.packets():
                    if not connected:
                        _log.info("%s is connected", name)
                        told.clear()
                        backoff.reset()
                    seen_at, connected = time.monotonic(), True
                    if not self._put(demuxer.track, InputPacket(packet, seen_at, time.time())):
                        return
                if not demuxer.live:
                    return  # The source was down at the start, and has turned out to be a recording.
                problem = f"{name} ended"
            except SetupError as error:
                problem = str(error)
            demuxer, connected = None, False
            if time.monotonic() - seen_at >= self._reconnect_for:
                raise SetupError(f"{problem}; gave up after {self._reconnect_for:g} s without a frame")
            if problem not in told and not self._closed:
                told.add(problem)
                _log.warning("%s; reconnecting", problem)
            with self._changed:
                self._run += 1
                self._changed.notify_all()
                if self._changed.wait_for(lambda: self._closed, backoff.next()):
                    return

    def _put(self, track: VideoTrack, arrival: InputPacket) -> bool:
        """False once the camera has been closed."""
        with self._changed:
            if self._closed:
                return False
            if (arrival.packet.is_keyframe and self._is_stale()) or self._bytes > _MAX_WAITING_BYTES:
                self._waiting.clear()
                self._bytes, self._run, self._late = 0, self._run + 1, 0
            self._waiting.append(_QueuedPacket(self._run, track, arrival))
            self._bytes += arrival.packet.size
            self._changed.notify_all()
        return True

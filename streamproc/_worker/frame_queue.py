"""One stream's frames that have not started: what is dropped, cancelled and decoded ahead."""

from collections import deque
from collections.abc import Callable

import msgspec

from streamproc._protocol import link
from streamproc._protocol.shedding import Shedder
from streamproc._worker.stopwatch import Stopwatch
from streamproc._worker.work_queue import Work

#: How many of a stream's frames are decoded ahead. Decoding can make a frame a hundred times larger.
DECODE_AHEAD = 4


class QueuedFrame(msgspec.Struct, eq=False):
    frame: link.RunFrame
    #: Once set, the code that the frame is answered with in place of a result.
    abort: str
    stopwatch: Stopwatch | None
    decoding: Work | None = None
    stopped: bool = False


class FrameQueue:
    """An aborted frame keeps its place, so that outcomes leave in order."""

    def __init__(self, live: bool, start_decoding: Callable[[QueuedFrame], Work] | None) -> None:
        self.queue: deque[QueuedFrame] = deque()
        #: The frames in the queue that are not aborted.
        self.backlog = 0
        self._start_decoding = start_decoding
        self._took_suspect = False
        self.set_live(live)

    def set_live(self, live: bool) -> None:
        self._shedder: Shedder[QueuedFrame] | None = Shedder() if live else None

    def add(self, frame: link.RunFrame, stopwatch: Stopwatch | None = None) -> None:
        queued = QueuedFrame(frame, frame.abort, stopwatch)
        self.queue.append(queued)
        if queued.abort:
            return
        self.backlog += 1
        # A replayed frame has had its result, so it has to be applied again.
        if self._shedder is not None and frame.backlog is None:
            # A frame that is suspected of a crash is never dropped. Otherwise each frame of a camera could
            # crash a worker once, and none would ever be blamed.
            for stale in self._shedder.add(queued, frame.data, frame.keep or frame.crashes > 0):
                self._abort(stale, "dropped")
        if self._start_decoding is not None:
            self._decode_ahead(self._start_decoding)

    def find(self, seq: int) -> QueuedFrame | None:
        index = seq - self.queue[0].frame.seq if self.queue else -1
        return self.queue[index] if 0 <= index < len(self.queue) else None

    def cancel(self, seq: int, code: str) -> None:
        if (queued := self.find(seq)) is not None:
            self._abort(queued, code)

    def take(self) -> QueuedFrame:
        """Start the next frame. It is no longer dropped, or with a slow `decode` none would ever finish."""
        queued = self.queue.popleft()
        if self._shedder is not None:
            self._shedder.take(queued)
        if not queued.abort:
            self.backlog -= 1
        self._took_suspect = queued.frame.crashes > 0
        if self._start_decoding is not None:
            self._decode_ahead(self._start_decoding)
        return queued

    def clear(self) -> None:
        while self.queue:
            self._abort(self.queue.pop(), "cancelled")

    def _abort(self, queued: QueuedFrame, code: str) -> None:
        if not queued.abort:
            queued.abort = code
            self.backlog -= 1
            if queued.decoding is not None:
                queued.decoding.cancel()
                queued.decoding = None

    def _decode_ahead(self, start: Callable[[QueuedFrame], Work]) -> None:
        room = DECODE_AHEAD
        for queued in self.queue:
            if queued.abort:
                continue
            # Nothing is decoded ahead from a suspect frame on, so that a crash in its `decode` points to it.
            if queued.frame.crashes or self._took_suspect:
                return
            if queued.decoding is None:
                queued.decoding = start(queued)
            if not (room := room - 1):
                return

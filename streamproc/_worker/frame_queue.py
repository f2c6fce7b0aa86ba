"""One stream's frames that have not started: what is dropped, cancelled and decoded ahead."""

from collections import deque
from collections.abc import Callable

import msgspec

from streamproc._protocol import link
from streamproc._protocol.shedding import Shedder
from streamproc._worker.work_queue import Work

#: Per stream. Decoded frames can be a hundred times the size of those on the wire.
DECODE_AHEAD = 4


class QueuedFrame(msgspec.Struct, eq=False):
    frame: link.RunFrame
    #: Once set, the code that the frame is answered with in place of a result.
    abort: str
    decoding: Work | None = None


class FrameQueue:
    """An aborted frame keeps its place, so that outcomes leave in order."""

    def __init__(self, live: bool, start_decoding: Callable[[link.RunFrame], Work] | None) -> None:
        self.queue: deque[QueuedFrame] = deque()
        #: The frames in the queue that are not aborted.
        self.backlog = 0
        self._start_decoding = start_decoding
        self._took_suspect = False
        self._shedder: Shedder[QueuedFrame] | None = Shedder() if live else None

    def add(self, frame: link.RunFrame) -> None:
        job = QueuedFrame(frame, frame.abort)
        self.queue.append(job)
        if job.abort:
            return
        self.backlog += 1
        # A replayed frame has had its result, so it has to be applied again.
        if self._shedder is not None and frame.backlog is None:
            # A suspect stays too, or a camera's every frame could crash a worker and none be blamed.
            for stale in self._shedder.add(job, frame.data, frame.keep or frame.crashes > 0):
                self._abort(stale, "dropped")
        if self._start_decoding is not None:
            self._decode_ahead(self._start_decoding)

    def cancel(self, seq: int, code: str) -> None:
        if self.queue and 0 <= (index := seq - self.queue[0].frame.seq) < len(self.queue):
            self._abort(self.queue[index], code)

    def take(self) -> QueuedFrame:
        """From here on the frame is not dropped, or a slow `decode` would never let one through."""
        job = self.queue.popleft()
        if self._shedder is not None:
            self._shedder.take(job)
        if not job.abort:
            self.backlog -= 1
        self._took_suspect = job.frame.crashes > 0
        if self._start_decoding is not None:
            self._decode_ahead(self._start_decoding)
        return job

    def clear(self) -> None:
        while self.queue:
            self._abort(self.queue.pop(), "cancelled")

    def _abort(self, job: QueuedFrame, code: str) -> None:
        if not job.abort:
            job.abort = code
            self.backlog -= 1
            if job.decoding is not None:
                job.decoding.cancel()
                job.decoding = None

    def _decode_ahead(self, start: Callable[[link.RunFrame], Work]) -> None:
        room = DECODE_AHEAD
        for job in self.queue:
            if job.abort:
                continue
            # A suspect is decoded in its turn, and the frames behind it wait, so that it is found out first.
            if job.frame.crashes or self._took_suspect:
                return
            if job.decoding is None:
                job.decoding = start(job.frame)
            if not (room := room - 1):
                return

"""A session's frames on the client: numbered, queued until the server has room, and kept for a restart."""

from collections import deque

import msgspec
from msgspec import Raw

from streamproc import errors
from streamproc._client.reply import Reply
from streamproc._protocol import wire
from streamproc._protocol.shedding import Shedder

#: Limits on the answered frames that are kept to resend. Beyond them, a server restart loses the session.
MAX_KEPT_FRAMES = 100_000
MAX_KEPT_BYTES = 256 * 2**20


Interruption = type[wire.Cancel] | type[wire.Stop]


class Pending(msgspec.Struct, eq=False, gc=False):
    frame: wire.Frame
    reply: Reply
    size: int
    #: What the user has asked of it: to be cancelled, or stopped. The server is told after each send.
    asked: tuple[Interruption, ...] = ()


class SendWindow:
    """A frame goes from `unsent` to `in_flight` to `kept`. The limits are those of the server's `opened`."""

    def __init__(self, live: bool) -> None:
        #: Every frame with a lower `seq` has been answered.
        self.ack = 0
        self.unsent: deque[Pending] = deque()
        self.in_flight: deque[Pending] = deque()
        self.kept: deque[wire.Frame] = deque()
        self._in_flight_bytes = self._kept_bytes = 0
        self._shedder: Shedder[Pending] | None = Shedder() if live else None
        #: How many dropped frames the next frame will report in its `skipped`.
        self._skipped = 0

    @property
    def empty(self) -> bool:
        """Whether every frame has its answer."""
        return not (self.unsent or self.in_flight)

    def has_room(self, opened: wire.Opened, size: int, ahead: int) -> bool:
        if self._shedder is not None:
            # The shedder bounds the frames that it may drop, so this limit is for `keep` frames.
            return len(self.unsent) + ahead - self._shedder.waiting_video <= opened.window
        return not self.unsent and self._fits(opened, size * (1 + ahead), ahead)

    def _fits(self, opened: wire.Opened, size: int, ahead: int = 0) -> bool:
        count = len(self.in_flight) + ahead
        return not count or (count < opened.window and self._in_flight_bytes + size <= opened.window_bytes)

    def add(self, data: bytes, timeout: float | None, keep: bool, reply: Reply) -> None:
        reply.seq = self.ack + len(self.in_flight) + len(self.unsent)
        frame = wire.Frame(
            reply.seq, Raw(data), timeout, keep, self._skipped, traceparent=reply.traceparent or ""
        )
        pending, self._skipped = Pending(frame, reply, len(data)), 0
        self.unsent.append(pending)
        if self._shedder is not None and (stale := self._shedder.add(pending, data, keep)):
            self._drop_unsent(stale, "newer frames took its place before it was sent")

    def interrupt(self, reply: Reply, how: Interruption) -> bool:
        """Mark the frame. Returns True if it is in flight, so that the server must be told."""
        for queue in self.in_flight, self.unsent:
            for pending in queue:
                if pending.reply is reply and how not in pending.asked:
                    pending.asked += (how,)
                    return queue is self.in_flight
        return False

    def next_to_send(self, opened: wire.Opened) -> Pending | None:
        """Move the first unsent frame into flight and return it, or None if the window is full."""
        if not self._fits(opened, self.unsent[0].size):
            return None
        pending = self.unsent.popleft()
        if self._shedder is not None:
            self._shedder.take(pending)
        self.in_flight.append(pending)
        self._in_flight_bytes += pending.size
        return pending

    def reply_in_flight(self, seq: int) -> Reply | None:
        return self.in_flight[seq - self.ack].reply if 0 <= seq - self.ack < len(self.in_flight) else None

    def acknowledge(self, seq: int | None) -> Pending:
        """Remove the frame that the server has just answered, which must be the oldest in flight."""
        if seq != self.ack or not self.in_flight:
            raise errors.BadMessage(f"the server answered frame {seq} where {self.ack} was due")
        pending = self.in_flight.popleft()
        self.ack += 1
        self._in_flight_bytes -= pending.size
        return pending

    def keep(self, frame: wire.Frame, durable: int | None) -> None:
        """Keep an answered frame, and drop the frames below `durable`, which the server has stored."""
        kept = self.kept
        kept.append(frame)
        self._kept_bytes += len(frame.data)
        while kept and (
            kept[0].seq < (durable or 0) or len(kept) > MAX_KEPT_FRAMES or self._kept_bytes > MAX_KEPT_BYTES
        ):
            self._kept_bytes -= len(kept.popleft().data)

    def start_at(self, seq: int) -> None:
        """Number the frames from `seq`, because an adopted session has had the earlier ones."""
        self.ack = seq
        self._renumber()

    def start_over(self) -> None:
        """Forget a lost session. The unsent frames become the first frames of a new one."""
        for pending in self.in_flight:
            pending.reply.fail(errors.Dropped("the session was lost before the frame was answered"))
        self.in_flight.clear()
        self.kept.clear()
        self.ack = self._in_flight_bytes = self._kept_bytes = 0
        # A new session has not seen the start of the current group of pictures.
        cut = [] if self._shedder is None else self._shedder.cut()
        self._drop_unsent(cut, "the session was lost before the frame was sent")

    def fail(self, error: errors.Error) -> None:
        for pending in (*self.in_flight, *self.unsent):
            pending.reply.fail(error)
        self.clear()

    def clear(self) -> None:
        for queue in self.in_flight, self.unsent, self.kept:
            queue.clear()

    def _drop_unsent(self, dropped: list[Pending], reason: str) -> None:
        for pending in dropped:
            pending.reply.seq = None
            pending.reply.fail(errors.Dropped(reason))
        self._renumber()

    def _renumber(self) -> None:
        """Close the gaps that drops left among the unsent frames, and count the drops in `skipped`."""
        queue, self.unsent, skipped = self.unsent, deque(), 0
        for pending in queue:
            skipped += pending.frame.skipped
            if pending.reply.done:
                skipped += 1
                continue
            pending.frame.seq = pending.reply.seq = self.ack + len(self.in_flight) + len(self.unsent)
            pending.frame.skipped, skipped = skipped, 0
            self.unsent.append(pending)
        self._skipped += skipped

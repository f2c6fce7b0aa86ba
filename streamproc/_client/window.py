"""A session's frames on the client: numbered, queued until the server has room, and kept for a restart."""

from collections import deque

import msgspec
from msgspec import Raw

from streamproc import errors
from streamproc._client.reply import Reply
from streamproc._protocol import wire
from streamproc._protocol.shedding import Shedder

#: Answered frames kept in case the server restarts. Past these, a restart gives `session_lost`.
MAX_KEPT_FRAMES = 100_000
MAX_KEPT_BYTES = 256 * 2**20


class Pending(msgspec.Struct, eq=False, gc=False):
    frame: wire.Frame
    reply: Reply
    size: int
    cancelled: bool = False


class SendWindow:
    """A frame goes from `unsent` to `flying` to `kept`. The limits are those of the server's `opened`."""

    def __init__(self, live: bool) -> None:
        #: Frames below this have their answer.
        self.ack = 0
        self.unsent: deque[Pending] = deque()
        self.flying: deque[Pending] = deque()
        self.kept: deque[wire.Frame] = deque()
        self._flying_bytes = self._kept_bytes = 0
        self._shedder: Shedder[Pending] | None = Shedder() if live else None
        #: Drops that the next frame is to tell of.
        self._skipped = 0

    @property
    def empty(self) -> bool:
        """Whether every frame has its answer."""
        return not (self.unsent or self.flying)

    def has_room(self, opened: wire.Opened, size: int, ahead: int) -> bool:
        if self._shedder is not None:
            # Only `keep` frames can pile up without a limit of their own.
            return len(self.unsent) + ahead - self._shedder.waiting_video <= opened.window
        return not self.unsent and self._fits(opened, size * (1 + ahead), ahead)

    def _fits(self, opened: wire.Opened, size: int, ahead: int = 0) -> bool:
        count = len(self.flying) + ahead
        return not count or (count < opened.window and self._flying_bytes + size <= opened.window_bytes)

    def add(self, data: bytes, timeout: float | None, keep: bool, reply: Reply) -> None:
        reply.seq = self.ack + len(self.flying) + len(self.unsent)
        frame = wire.Frame(reply.seq, Raw(data), timeout, keep, self._skipped)
        pending, self._skipped = Pending(frame, reply, len(data)), 0
        self.unsent.append(pending)
        if self._shedder is not None and (stale := self._shedder.add(pending, data, keep)):
            self._drop_unsent(stale, "newer frames took its place before it was sent")

    def cancel(self, reply: Reply) -> bool:
        """Returns whether the server has yet to be told."""
        for queue in self.flying, self.unsent:
            for pending in queue:
                if pending.reply is reply and not pending.cancelled:
                    pending.cancelled = True
                    return queue is self.flying
        return False

    def launch(self, opened: wire.Opened) -> Pending | None:
        """The first unsent frame, unless it has to wait."""
        if not self._fits(opened, self.unsent[0].size):
            return None
        pending = self.unsent.popleft()
        if self._shedder is not None:
            self._shedder.take(pending)
        self.flying.append(pending)
        self._flying_bytes += pending.size
        return pending

    def awaiting(self, seq: int) -> Reply | None:
        """The reply of that frame, if it is flying."""
        return self.flying[seq - self.ack].reply if 0 <= seq - self.ack < len(self.flying) else None

    def land(self, seq: int | None) -> Pending:
        """The server has answered this frame."""
        if seq != self.ack or not self.flying:
            raise errors.BadMessage(f"the server answered frame {seq} where {self.ack} was due")
        pending = self.flying.popleft()
        self.ack += 1
        self._flying_bytes -= pending.size
        return pending

    def keep(self, frame: wire.Frame, durable: int | None) -> None:
        """Hold an answered frame, and let go of those that the server's store has."""
        kept = self.kept
        kept.append(frame)
        self._kept_bytes += len(frame.data)
        while kept and (
            kept[0].seq < (durable or 0) or len(kept) > MAX_KEPT_FRAMES or self._kept_bytes > MAX_KEPT_BYTES
        ):
            self._kept_bytes -= len(kept.popleft().data)

    def start_at(self, seq: int) -> None:
        """The frames before this one were another client's."""
        self.ack = seq
        self._renumber()

    def start_over(self) -> None:
        """The session is lost, and the unsent frames are to be the first of a new one."""
        for pending in self.flying:
            pending.reply.fail(errors.Dropped("the session was lost before the frame was answered"))
        self.flying.clear()
        self.kept.clear()
        self.ack = self._flying_bytes = self._kept_bytes = 0
        # A new session has not seen the start of the current group of pictures.
        cut = [] if self._shedder is None else self._shedder.cut()
        self._drop_unsent(cut, "the session was lost before the frame was sent")

    def fail(self, error: errors.Error) -> None:
        for pending in (*self.flying, *self.unsent):
            pending.reply.fail(error)
        self.clear()

    def clear(self) -> None:
        """The session is over."""
        for queue in self.flying, self.unsent, self.kept:
            queue.clear()

    def _drop_unsent(self, dropped: list[Pending], reason: str) -> None:
        for pending in dropped:
            pending.reply.seq = None
            pending.reply.fail(errors.Dropped(reason))
        self._renumber()

    def _renumber(self) -> None:
        """The unsent frames that remain close up, and each is told of the drops just before it."""
        queue, self.unsent, skipped = self.unsent, deque(), 0
        for pending in queue:
            skipped += pending.frame.skipped
            if pending.reply.done:
                skipped += 1
                continue
            pending.frame.seq = pending.reply.seq = self.ack + len(self.flying) + len(self.unsent)
            pending.frame.skipped, skipped = skipped, 0
            self.unsent.append(pending)
        self._skipped += skipped

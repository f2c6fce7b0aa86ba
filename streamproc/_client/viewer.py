"""The client's side of `/v1/watch` for one viewer. No I/O."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Raw

from streamproc import errors
from streamproc._client.core import unreadable, worth_waiting_for
from streamproc._client.reply import Backlog, Outcome
from streamproc._protocol import codec, wire

#: Outcomes and frames that are held for a slow reader; the oldest go first.
MAX_UNREAD_BYTES = 16 * 2**20


class _Unread(NamedTuple):
    #: Its place among all the outcomes since the viewer began, the missed ones included.
    place: int
    frame: Raw
    outcome: wire.Outcome


class ViewerCore:
    """A `Core`, as `SessionCore` is. It always reads, so what waits for a slow user is the newest."""

    # It has a connection of its own, and should notice soon when that dies.
    large = waiting = True
    must_move = impatient = False

    def __init__(self, doubts: Callable[[errors.Error, bool], bool]) -> None:
        self.outgoing: list[bytes | wire.Split] = []
        self.opened: wire.StreamOptions | None = None
        self.attached = self.done = False
        self.final: Any = None
        self.error: errors.Error | None = None
        self.refusal: errors.Error | None = None
        #: Outcomes that the user has missed, up to the last that was taken or, after that, to the end.
        self.skipped = 0
        self.unread: Backlog[_Unread] = Backlog(MAX_UNREAD_BYTES)
        self._doubts = doubts
        self._frame = wire.NIL
        self._next_seq: int | None = None
        #: Outcomes made since it began, those of them that are taken or missed, and those missed of late.
        self._made = self._passed = self._missed = 0

    @property
    def resumes(self) -> bool:
        return self.opened is not None

    def take(self) -> Outcome | None:
        """For the user's thread, which does the decoding."""
        done = self.done
        if (unread := self.unread.take()) is None:
            if done:
                self._pass(self._made + self._missed)
            return None
        skipped = self._pass(unread.place)
        self._passed += 1
        message, frame, result = unread.outcome, None, None
        seq, error = message.seq or 0, wire.exception(message) if isinstance(message, wire.Failure) else None
        if isinstance(message, wire.Result):
            try:
                frame, result = codec.decode(unread.frame), codec.decode(message.data)
            except codec.DECODE_ERRORS as cause:
                error = unreadable(seq, cause)
        return Outcome(seq, frame, result, error, isinstance(message, wire.FrameDropped), skipped)

    def _pass(self, place: int) -> int:
        skipped, self._passed = place - self._passed, place
        self.skipped += skipped
        return skipped

    def end(self) -> None:
        self.done, self.attached = True, False

    def abort(self, reason: errors.Error) -> None:
        self.end()

    def give_up(self, error: errors.Error) -> None:
        self.error = error
        self.end()

    def connected(self, shared: bool) -> None:
        self.attached, self.refusal, self._frame = False, None, wire.NIL

    def disconnected(self) -> None:
        self.attached = False

    def receive(self, data: bytes | bytearray) -> None:
        if self.done or self.refusal is not None:
            return
        try:
            match message := wire.to_viewer(data):
                case wire.StreamOptions():
                    if self.opened is not None and self.opened.uid != message.uid:
                        self._next_seq = 0
                    self.opened, self.attached = message, True
                case wire.SourceFrame():
                    self._frame = message.data
                case wire.Skipped():
                    self._missed += message.count
                case wire.Failure() if message.seq is None:
                    self._dismissed(wire.exception(message))
                case wire.Result() | wire.Failure() | wire.FrameDropped():
                    self._add(message, len(data))
                case wire.Closed():
                    self.final = codec.decode(message.data)
                    self.end()
        except errors.BadMessage as error:
            self.give_up(error)
        except codec.DECODE_ERRORS as error:
            self.give_up(errors.BadMessage(f"the server sent data that cannot be read: {error}"))

    def _add(self, outcome: wire.Outcome, size: int) -> None:
        # Unlike the server's count, a gap in `seq` also covers the time without a connection.
        seq = outcome.seq or 0
        self._made += self._missed if self._next_seq is None else max(0, seq - self._next_seq)
        self.unread.add(_Unread(self._made, self._frame, outcome), size + len(self._frame))
        self._made += 1
        self._next_seq, self._frame, self._missed = seq + 1, wire.NIL, 0

    def _dismissed(self, error: errors.Error) -> None:
        if (
            self._doubts(error, self.attached)
            or worth_waiting_for(error)
            or (error.retryable and self.opened)
        ):
            self.refusal, self.attached = error, False
        else:
            self.give_up(error)

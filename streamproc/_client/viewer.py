"""The client's side of `/v1/watch` for one viewer. No I/O."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Raw

from streamproc import errors
from streamproc._client.core import unreadable, worth_waiting_for
from streamproc._client.reply import NewestItems, Outcome
from streamproc._protocol import codec, wire

#: The most bytes of outcomes and frames that are held for a slow reader. The oldest are dropped first.
MAX_UNREAD_BYTES = 16 * 2**20


class _Unread(NamedTuple):
    #: Its index among all the outcomes since the viewer began, the missed ones included.
    position: int
    frame: Raw
    outcome: wire.Outcome


class ViewerCore:
    """A `Core`, as `SessionCore` is. It never stops reading, so a slow user misses the oldest outcomes."""

    # `large` gives a viewer a connection of its own, and `expects_answer` has it checked often.
    large = expects_answer = True
    dormant = False
    must_move = prefers_reopen = False

    def __init__(self, asks_again: Callable[[errors.Error, bool], bool]) -> None:
        self.outgoing: list[bytes | wire.Split] = []
        self.opened: wire.StreamOptions | None = None
        self.attached = self.done = False
        self.final: Any = None
        self.error: errors.Error | None = None
        self.refusal: errors.Error | None = None
        #: How many outcomes the user has missed, counted up to the last one taken or to the stream's end.
        self.skipped = 0
        self.unread: NewestItems[_Unread] = NewestItems(MAX_UNREAD_BYTES)
        self._asks_again = asks_again
        self._frame = wire.NIL
        self._next_seq: int | None = None
        #: Counts of outcomes: those the stream has produced since the viewer began, those of them that
        #: the user has taken or missed, and those the server has skipped since the last one it sent.
        self._produced = self._consumed = self._missed = 0

    @property
    def can_resume(self) -> bool:
        return self.opened is not None

    def take(self) -> Outcome | None:
        """The oldest unread outcome, or None. It is decoded here, on the user's thread."""
        done = self.done
        if (unread := self.unread.take()) is None:
            if done:
                self._skip_to(self._produced + self._missed)
            return None
        skipped = self._skip_to(unread.position)
        self._consumed += 1
        message, frame, result = unread.outcome, None, None
        seq, error = message.seq or 0, wire.exception(message) if isinstance(message, wire.Failure) else None
        if isinstance(message, wire.Result):
            try:
                frame, result = codec.decode(unread.frame), codec.decode(message.data)
            except codec.DECODE_ERRORS as cause:
                error = unreadable(seq, cause)
        else:
            with contextlib.suppress(*codec.DECODE_ERRORS):  # the error may be that it cannot be read
                frame = codec.decode(unread.frame)
        return Outcome(seq, frame, result, error, isinstance(message, wire.FrameDropped), skipped)

    def _skip_to(self, position: int) -> int:
        skipped, self._consumed = position - self._consumed, position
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
                    self._on_refusal(wire.exception(message))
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
        self._produced += self._missed if self._next_seq is None else max(0, seq - self._next_seq)
        self.unread.add(_Unread(self._produced, self._frame, outcome), size + len(self._frame))
        self._produced += 1
        self._next_seq, self._frame, self._missed = seq + 1, wire.NIL, 0

    def _on_refusal(self, error: errors.Error) -> None:
        if (
            self._asks_again(error, self.attached)
            or worth_waiting_for(error)
            or (error.retryable and self.opened)
        ):
            self.refusal, self.attached = error, False
        else:
            self.give_up(error)

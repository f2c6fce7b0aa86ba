"""The client's side of the wire protocol for one session. No I/O."""

import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec import Raw

from streamproc import errors
from streamproc._client.reply import NewestItems, Partial, Reply
from streamproc._client.window import Interruption, Pending, SendWindow
from streamproc._protocol import codec, wire
from streamproc._protocol.framing import LARGE_BYTES

logger = logging.getLogger("streamproc")

#: The most bytes of one frame's unread partials that are held. The oldest are dropped first.
MAX_PARTIAL_BYTES = 32 * 2**20
#: Room for a frame's other fields within the server's message limit.
_ENVELOPE_BYTES = 128
_ENDED = "the session has been ended, and takes no more frames"


def encode(value: Any, refusal: type[errors.Error]) -> bytes:
    try:
        return codec.encode(value)
    except codec.DECODE_ERRORS as error:
        raise refusal(str(error)) from None


def worth_waiting_for(refusal: errors.Error) -> bool:
    """Whether to retry a stream's first open: only while a handler loads or a gateway shuts down."""
    return isinstance(refusal, errors.Unavailable | errors.ShuttingDown) and bool(refusal.retry_after)


def unreadable(seq: int, cause: Exception) -> errors.Error:
    error = errors.HandlerError(f"the frame was applied, but its result cannot be read: {cause}")
    error.seq = seq
    return error


class SessionCore:
    """Call `connected`, `receive` and `disconnected` as those things happen, and send what is in `outgoing`.

    Only the event loop changes a core, and other threads may read it. `asks_again` is called with each
    refusal, and with whether the session was attached. If it returns True, only the connection ends.
    """

    def __init__(
        self,
        options: bytes,
        live: bool,
        reopen: bool,
        adopt: bool = False,
        asks_again: Callable[[errors.Error, bool], bool] = lambda error, attached: False,
    ) -> None:
        self.live = live
        self.outgoing: list[bytes | wire.Split] = []
        #: The latest `opened`; None before the first.
        self.opened: wire.Opened | None = None
        #: Whether the current connection has been answered with `opened`.
        self.attached = False
        self.ending = False
        self.done = False
        self.final: Any = None
        self.error: errors.Error | None = None
        #: Why the server ended the last connection, if the session should connect again.
        self.refusal: errors.Error | None = None
        #: Whether any of its messages was so large that it would delay others on a shared connection.
        self.large = len(options) >= LARGE_BYTES
        self._large_answers = self._has_had_partials = False
        self._options = Raw(options)
        self.adoptable = adopt
        self._reopen, self._adopt, self._asks_again = reopen, adopt, asks_again
        #: Whether the current connection is for small messages only.
        self._small_only = False
        self._detaching = False
        #: An `open` on an abandoned connection may arrive late and supersede the current connection.
        #: So this many `superseded` errors are our own doing, and do not end the session.
        self._unanswered_opens = 0
        self._window = SendWindow(live)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._nonce = Raw(codec.encode(secrets.token_urlsafe(24)))
        self._token: str | None = None
        #: None unless the gateway shares its store with other gateways.
        self._epoch: int | None = None
        self._close_sent = self._durable = False
        self._adopted_at: int | None = None

    @property
    def expects_answer(self) -> bool:
        return bool(self._window.in_flight) or self.ending or not self.attached

    @property
    def dormant(self) -> bool:
        """Whether the server has closed an idle connection, and there is no need for another yet."""
        return isinstance(self.refusal, errors.Idle) and self._window.empty and not self.ending

    @property
    def has_unsaved_answers(self) -> bool:
        """Whether the server's store may lack frames that were answered."""
        return bool(self._window.kept)

    @property
    def can_resume(self) -> bool:
        return self._token is not None

    @property
    def prefers_reopen(self) -> bool:
        """Whether to open a new session elsewhere rather than wait for a gateway that has no store."""
        return self._reopen and not self._durable and not self.ending

    @property
    def must_move(self) -> bool:
        """Whether to leave a shared connection now: messages have become large, and no partial is lost."""
        if not (self.large and self._small_only and self.attached):
            return False
        if not (in_flight := self._window.in_flight):
            return not self._close_sent
        # Large frames are held back until nothing is in flight. Large answers cannot be held back, so
        # they are a reason to move with frames in flight.
        return self._large_answers and not (
            self._has_had_partials and any(pending.reply.wants_partials for pending in in_flight)
        )

    @property
    def options(self) -> bytes:
        """The encoded options in force. An adopted session keeps those that it was opened with."""
        return bytes(self.opened.options if self.opened and self.opened.adopted else self._options)

    # From the user

    def has_room(self, size: int, ahead: int = 0) -> bool:
        """Whether a frame fits, after `ahead` frames of about its size that are yet to be submitted."""
        if self.opened is None or self.done:
            return self.done
        return self._window.has_room(self.opened, size, ahead)

    def check(self, size: int) -> None:
        """Raise an error if the session cannot take a frame of this size."""
        if self.error is not None:
            raise self.error
        if self.ending:
            raise errors.Error(_ENDED)
        limit = self.opened and self.opened.max_message_bytes
        if limit and size + _ENVELOPE_BYTES > limit:
            raise errors.TooLarge(f"the frame has {size} bytes; the server's limit for a message is {limit}")

    def submit(self, data: bytes, timeout: float | None, keep: bool, reply: Reply | None = None) -> Reply:
        """Take a frame that has passed `check`."""
        reply = reply or Reply()
        if self.ending or self.done:  # another thread ended the session after `check`
            reply.seq = None
            reply.fail(self.error or errors.Error(_ENDED))
            return reply
        if len(data) >= LARGE_BYTES:
            self.large = True
        self._window.add(data, timeout, keep, reply)
        self._send_what_fits()
        return reply

    def cancel(self, reply: Reply) -> None:
        self._interrupt(reply, wire.Cancel)

    def stop(self, reply: Reply) -> None:
        self._interrupt(reply, wire.Stop)

    def _interrupt(self, reply: Reply, how: Interruption) -> None:
        if self._window.interrupt(reply, how) and self.attached and reply.seq is not None:
            self.outgoing.append(wire.encode(how(reply.seq)))

    def end(self) -> None:
        self.ending = True
        self._send_what_fits()

    def detach(self) -> None:
        """End once the frames are answered and the server has saved the state, which it then keeps."""
        self._detaching = not self.ending or self._detaching
        self.end()

    def abort(self, reason: errors.Error) -> None:
        """Give up at once. The server frees the session, unless it was opened for clients to adopt."""
        if not self.done:
            if not self.adoptable:
                self.outgoing.append(wire.encode(wire.Abort()))
            self.fail(reason)

    def give_up(self, error: errors.Error) -> None:
        """Fail or reopen, because no server will take the session."""
        self.refusal = None
        if isinstance(error, errors.SessionLost):
            self._accept_refusal(error)
        else:
            self.fail(error)

    def fail(self, error: errors.Error) -> None:
        # `done` is set last, so that a thread that sees it also finds the errors.
        self.error = error
        self._window.fail(error)
        self.done, self.attached = True, False

    # To the server

    def _send_what_fits(self) -> None:
        window, opened = self._window, self.opened
        if not self.attached or opened is None:
            return
        while (
            window.unsent
            and not (self.large and self._small_only)
            and (pending := window.next_to_send(opened))
        ):
            self._send(pending)
        if self.ending and not self._close_sent and (window.empty if self._detaching else not window.unsent):
            self._close_sent = True
            self.outgoing.append(wire.encode(wire.Detach(window.ack) if self._detaching else wire.Close()))

    def _send(self, pending: Pending) -> None:
        pending.frame.ack = self._window.ack
        self.outgoing.append((wire.encode if pending.size < LARGE_BYTES else wire.split)(pending.frame))
        for how in pending.asked:
            self.outgoing.append(wire.encode(how(pending.frame.seq)))

    def connected(self, shared: bool = False) -> None:
        ack = None if self._token is None else self._window.ack
        mode: Literal["live"] | None = "live" if self.live else None
        self.disconnected()
        # A large session is given a shared connection only when nothing else reaches its gateway.
        # It then has to send its large frames there.
        self.refusal, self._small_only = None, shared and not self.large
        self._unanswered_opens += 1
        request = wire.Open(
            self._options, mode, self._nonce, token=self._token, ack=ack, epoch=self._epoch or 0
        )
        request.adopt = self._adopt and self._token is None
        self.outgoing.append(wire.encode(request))

    def disconnected(self) -> None:
        self.attached = self._close_sent = False
        self.outgoing.clear()

    # From the server

    def receive(self, data: bytes | bytearray) -> None:
        if self.done or self.refusal is not None:
            return
        if len(data) >= LARGE_BYTES:
            self.large = self._large_answers = True
        try:
            if type(message := wire.from_server(data)) is wire.Result:
                return self._result(message)
            match message:
                case wire.PartialResult():
                    self._partial(message)
                case wire.Opened():
                    self._opened(message)
                case wire.FrameDropped():
                    dropped = errors.Dropped("a newer frame took its place")
                    dropped.seq = message.seq
                    self._no_result(message, dropped)
                case wire.Failure() if message.seq is not None:
                    self._no_result(message, wire.exception(message))
                case wire.Failure():
                    self._on_refusal(wire.exception(message))
                case wire.Detached() if self._detaching and self._close_sent:
                    self.done, self.attached = True, False
                    self._window.clear()
                case wire.Closed() if not self._window.empty:
                    raise errors.BadMessage(f"the server closed where frame {self._window.ack} was due")
                case wire.Closed():
                    self.final, self.done, self.attached = codec.decode(message.data), True, False
                    self._window.clear()
        except errors.BadMessage as error:
            self.fail(error)
        except codec.DECODE_ERRORS as error:
            self.fail(errors.BadMessage(f"the server sent data that cannot be read: {error}"))

    def _opened(self, opened: wire.Opened) -> None:
        window = self._window
        if opened.next_seq < window.ack - len(window.kept):
            return self._accept_refusal(
                errors.SessionLost(f"the server needs frame {opened.next_seq}, which is no longer kept")
            )
        if self._token is None and opened.adopted:
            window.start_at(opened.next_seq)
            self._adopted_at = opened.next_seq
            if opened.missing_from is not None:
                what = "the adopted session %s was not saved, and may lack answered frames from %d on"
                logger.warning(what, opened.uid, opened.missing_from)
        self.opened, self._token, self.attached = opened, opened.token, True
        self._durable, self._epoch = opened.durable is not None, opened.epoch
        self._unanswered_opens -= 1
        self.outgoing += [wire.encode(frame) for frame in window.kept if frame.seq >= opened.next_seq]
        for pending in window.in_flight:
            if pending.frame.seq >= opened.next_seq:
                self._send(pending)
            else:
                self.outgoing += [wire.encode(how(pending.frame.seq)) for how in pending.asked]
        self._send_what_fits()

    def _partial(self, message: wire.PartialResult) -> None:
        self._has_had_partials = True
        if (reply := self._window.reply_in_flight(message.seq)) is None or not reply.wants_partials:
            return
        if reply.partials is None:
            reply.partials = NewestItems(MAX_PARTIAL_BYTES)
        # Partials may have gaps anyway, so one that cannot be decoded is left out.
        with contextlib.suppress(*codec.DECODE_ERRORS):
            partial = Partial(message.index, message.attempt, codec.decode(message.data))
            reply.partials.add(partial, len(message.data))

    def _result(self, message: wire.Result) -> None:
        pending = self._acknowledge(message.seq)
        try:
            pending.reply.value = codec.decode(message.data)
        except codec.DECODE_ERRORS as cause:
            pending.reply.error = unreadable(message.seq, cause)
        pending.reply.done = True
        # The server holds a result until it is acknowledged. A large one is acknowledged at once,
        # because the next frame, which would carry the acknowledgement, may come much later.
        if self.attached and len(message.data) >= LARGE_BYTES:
            self.outgoing.append(wire.encode(wire.Ping(self._window.ack)))
        if self._durable:
            pending.frame.backlog = message.backlog
            self._window.keep(pending.frame, message.durable)

    def _no_result(self, message: wire.Failure | wire.FrameDropped, error: errors.Error) -> None:
        pending = self._acknowledge(message.seq)
        pending.reply.fail(error)
        if self._durable:
            dropped = isinstance(message, wire.FrameDropped)
            void = msgspec.structs.replace(pending.frame, data=wire.NIL, void=True, dropped=dropped)
            self._window.keep(void, message.durable)

    def _acknowledge(self, seq: int | None) -> Pending:
        pending = self._window.acknowledge(seq)
        if self._window.unsent or self._detaching:
            self._send_what_fits()
        return pending

    def _on_refusal(self, error: errors.Error) -> None:
        if not self.attached and not isinstance(error, errors.Superseded):
            self._unanswered_opens -= 1
        # With a shared store, any gateway knows that a session is gone.
        certain = self._epoch is not None and isinstance(error, errors.SessionLost)
        if not certain and self._asks_again(error, self.attached):
            self.refusal = error
        else:
            self._accept_refusal(error)

    def _accept_refusal(self, error: errors.Error) -> None:
        gone = self._token is not None and (
            isinstance(error, errors.SessionLost)
            or (isinstance(error, errors.Idle) and not error.retryable)
            or (isinstance(error, errors.ShuttingDown) and not self._durable)
        )
        if gone and self._reopen and not self.ending:
            # A state that was lost as soon as it was adopted would be lost again, as when it cannot be read.
            self._adopt = self.adoptable and self._adopted_at != self._window.ack
            self._start_afresh()
            self._window.start_over()
        elif isinstance(error, errors.Superseded) and self._unanswered_opens:
            self._unanswered_opens -= 1
        elif gone or not error.retryable or (self.opened is None and not worth_waiting_for(error)):
            return self.fail(error)
        self.refusal, self.attached = error, False

"""The server's side of the wire protocol, for one client connection."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from streamproc import errors
from streamproc._protocol import wire
from streamproc._router.record import StreamName
from streamproc._router.session import Session

if TYPE_CHECKING:
    from streamproc._router.router import Router

_MAX_PADDING_BYTES = 1024


class Peer(Protocol):
    """A client, in whatever protocol it speaks. None of these may call back into the router."""

    #: False while it has not read what it was sent; call `Connection.deliver` once it has.
    writable: bool

    def send(self, message: wire.ServerMessage) -> None: ...
    def set_reading(self, reading: bool) -> None: ...
    def close(self) -> None: ...


class Connection:
    def __init__(
        self,
        router: Router,
        peer: Peer,
        name: StreamName,
        *,
        max_streams: int | None = None,
        options_are_text: bool = False,
    ) -> None:
        self.peer = peer
        self.name = name
        #: The most streams that this client's space may have.
        self.max_streams = max_streams
        self.options_are_text = options_are_text
        self.session: Session | None = None
        self.greeted = False
        self._router = router
        self._reading = True
        self._closed = False
        #: The session whose last message went out on this connection.
        self._finished: Session | None = None

    def receive_bytes(self, data: bytes | bytearray) -> None:
        try:
            message = wire.from_client(data)
        except errors.BadMessage as error:
            self.fail(wire.error(error.code, str(error)))
        else:
            # The data is a view of the message, so padding around it would stay in the log uncounted.
            if type(message) is wire.Frame and len(data) - len(message.data) > _MAX_PADDING_BYTES:
                message.data = message.data.copy()
            self.receive(message)

    def receive(self, message: wire.ClientMessage) -> None:
        if self._closed:
            return
        try:
            if type(message) is wire.Frame and self.session is not None:
                self._frame(self.session, message)
            else:
                self._control(message)
        except errors.Error as error:
            self.fail(wire.error(error.code, str(error), retry_after=error.retry_after))

    def _frame(self, session: Session, frame: wire.Frame) -> None:
        session.outcomes.acknowledge(frame.ack)
        next_seq = session.log.next_seq
        if frame.seq < next_seq or session.final is not None or self._router.stopping:
            return
        if frame.seq > next_seq:
            raise errors.OutOfOrder(f"frame {frame.seq} came where {next_seq} was expected")
        if session.closing is not None:
            raise errors.BadMessage(f"frame {frame.seq} came after close")
        if frame.void and frame.seq >= session.outcomes.count:
            raise errors.BadMessage(f"frame {frame.seq} is void, but has had no outcome")
        entry = session.accept(frame, self._router.clock())
        if entry.deadline is not None:
            self._router.watch_deadline(session, entry.deadline)
        self._pace(session)

    def _control(self, message: wire.ClientMessage) -> None:
        session = self.session
        if isinstance(message, wire.Ping):
            self.peer.send(wire.Pong())
        elif session is None:
            if not isinstance(message, wire.Open):
                raise errors.BadMessage("the first message must be open")
            # Paced at once, or each new connection would add a frame to a queue that is already full.
            self._pace(self._router.admission.attach(self, message))
            self.deliver()
        elif isinstance(message, wire.Open):
            raise errors.BadMessage("the stream is already open")
        elif isinstance(message, wire.Abort):
            self._router.discard(session, wire.error("session_lost", "the client aborted the session"))
        elif session.final is not None:
            pass
        elif isinstance(message, wire.Cancel):
            session.cancel(message.seq, "cancelled")
        elif self._router.stopping:
            pass  # frames before this close may have been ignored too
        elif session.log.next_seq < session.outcomes.count:
            raise errors.OutOfOrder(f"close came where frame {session.log.next_seq} was expected")
        else:
            session.close()

    def deliver(self) -> None:
        """Send whatever may go now."""
        session, peer = self.session, self.peer
        if session is None:
            return
        if not self.greeted:
            if session.opened and (session.durable is not None or not session.stored):
                self._greet(session)
            else:
                return self.fail(session.final) if isinstance(session.final, wire.Error) else None
        outcomes, window = session.outcomes, session.identity.window
        while peer.writable and (outcome := outcomes.take(window)) is not None:
            outcome.durable = session.durable
            peer.send(outcome)
        if session.final is not None and outcomes.sent == outcomes.count:
            self._finished = session
            self.fail(session.final)
        elif not self._reading:
            self._pace(session)

    def _greet(self, session: Session) -> None:
        self.greeted = True
        identity, limits = session.identity, self._router.limits
        self.peer.send(
            wire.Opened(
                token=identity.token,
                uid=identity.uid,
                next_seq=session.log.next_seq,
                window=identity.window,
                window_bytes=limits.window_bytes,
                worker=session.slot.id if session.slot else None,
                features=[],
                max_message_bytes=limits.max_message_bytes,
                durable=session.durable,
            )
        )

    def _pace(self, session: Session) -> None:
        """Read on while the client keeps to its window."""
        next_seq = session.log.next_seq
        reading = next_seq - min(session.outcomes.sent, session.settled) <= session.identity.window and (
            session.unsettled_bytes <= self._router.limits.window_bytes or next_seq - session.settled <= 1
        )
        if reading != self._reading:
            self._reading = reading
            self.peer.set_reading(reading)

    def keep_alive(self) -> None:
        """Count as activity, for protocols whose clients ask for that."""
        if self.session is not None:
            self.session.active_at = self._router.clock()

    def fail(self, last: wire.Error | wire.Closed) -> None:
        """End the connection with this message. The session stays, for a resume."""
        if not self._closed:
            self.peer.send(last)
            self._detach()
            self.peer.close()

    def lost(self, clean: bool) -> None:
        """The socket is gone. `clean` says that the client had read all that was sent."""
        self._detach()
        # A connection and its peer refer to each other, and results must not wait for the collector.
        finished, self._finished = self._finished, None
        if clean and finished is not None:
            self._router.forget(finished)

    def _detach(self) -> None:
        self._closed = True
        if (session := self.session) is not None:
            self.session = session.connection = None
            session.active_at = self._router.clock()

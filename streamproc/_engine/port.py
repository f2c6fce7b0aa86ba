"""The one way into the engine: open a stream, then submit, stop, cancel, close or detach; or watch one.

It knows no transport.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from msgspec import Raw

from streamproc import errors
from streamproc._engine.directory import Claim, Directory
from streamproc._engine.viewer import ViewerConnection, ViewerPeer
from streamproc._protocol import wire
from streamproc._router.attachment import Farewell
from streamproc._router.record import Caller, StreamName
from streamproc._router.router import Router
from streamproc._router.session import ServerSession

_MAX_PADDING_BYTES = 1024


class Peer(Protocol):
    """A client, in whatever protocol it speaks. None of these may call back into its connection."""

    @property
    def writable(self) -> bool:
        """False while it has not read what it was sent. Call `StreamConnection.deliver` once it has."""

    def send(self, message: wire.ServerMessage) -> None: ...
    def set_reading(self, reading: bool) -> None: ...

    def close(self) -> None:
        """It has been sent its last message."""


class Observer(Protocol):
    """Hears how each connection begins and ends. Frames do not pass through it."""

    def attached(self, name: StreamName, worker: str | None) -> None: ...
    def dismissed(self, name: StreamName, worker: str | None, last: Farewell, had_session: bool) -> None: ...
    def lost(self, name: StreamName, worker: str | None) -> None: ...


class Port:
    def __init__(self, router: Router, directory: Directory) -> None:
        self.limits = router.limits
        self._router, self._directory = router, directory
        self._observers: list[Observer] = []

    def observe(self, observer: Observer) -> None:
        self._observers.append(observer)

    def connect(
        self,
        peer: Peer,
        caller: Caller,
        handler: str,
        stream_id: str,
        *,
        options_are_text: bool = False,
        resumable: bool = True,
        traceparent: str = "",
    ) -> "StreamConnection":
        """A session that is not `resumable` ends with its connection. `traceparent` is for `submit_next`."""
        name = StreamName(caller.space, handler, stream_id)
        connection = StreamConnection(
            self._router, self._directory, self._observers, peer, caller, name, options_are_text, resumable
        )
        connection.traceparent = traceparent
        return connection

    def watch(
        self,
        peer: ViewerPeer,
        caller: Caller,
        handler: str,
        stream_id: str,
        *,
        space: str | None = None,
        frames: bool = False,
        partials: bool = False,
        options: bool = False,
    ) -> ViewerConnection:
        """A refusal is raised, or sent. Only an admin may name another `space` than its own."""
        if space is not None and space != caller.space and not caller.admin:
            raise errors.Unauthorized("only an admin key may watch another key's streams")
        name = StreamName(caller.space if space is None else space, handler, stream_id)
        view = ViewerConnection(peer, frames, partials, options)
        view.start(partial(self._directory.watch, name))
        return view


class StreamConnection:
    """One peer's connection to one stream. A refusal or a protocol error is sent, and ends it."""

    def __init__(
        self,
        router: Router,
        directory: Directory,
        observers: list[Observer],
        peer: Peer,
        caller: Caller,
        name: StreamName,
        options_are_text: bool,
        resumable: bool,
    ) -> None:
        self.name = name
        self.next_seq, self.traceparent = 0, ""
        self._router, self._observers, self._peer, self._caller = router, observers, peer, caller
        self._options_are_text, self.resumable = options_are_text, resumable
        self._session: ServerSession | None = None
        self._over = False
        #: Whether the peer was sent all there was of an ended session.
        self._finished = False
        self._directory = directory
        #: While the store is asked for the stream: that claim, and the peer's calls that came behind `open`.
        self._claim: Claim | None = None
        self._early: list[Callable[[], None]] = []
        self._reading = True

    @property
    def is_open(self) -> bool:
        return (self._session is not None or self._claim is not None) and not self._over

    # For the peer

    def receive(self, data: bytes | bytearray) -> None:
        """One message of the native protocol."""
        try:
            message = wire.from_client(data)
        except errors.BadMessage as error:
            return self.fail(error)
        if type(message) is wire.Frame:
            # The data is a view of the message, so padding around it would stay in the log uncounted.
            if len(data) - len(message.data) > _MAX_PADDING_BYTES:
                message.data = message.data.copy()
            return self.submit(message)
        match message:
            case wire.Open():
                self.open(message)
            case wire.Cancel():
                self.cancel(message.seq)
            case wire.Stop():
                self.stop(message.seq)
            case wire.Ping():
                self.ping(message.ack)
            case wire.Close():
                self.close()
            case wire.Detach():
                self.begin_detach(message.ack)
            case wire.Abort():
                self.abort()

    def open(self, request: wire.Open) -> None:
        if self._over:
            return
        if self.is_open:
            return self.fail(errors.BadMessage("the stream is already open"))
        self._claim = Claim(self._caller, self.name, request, self, self._options_are_text, self._answered)
        self._directory.open(self._claim)

    def _answered(self, answer: ServerSession | errors.Error) -> None:
        self._claim = None
        if isinstance(answer, errors.Error):
            return self.fail(answer)
        self._session = answer
        self.deliver()
        if self._early:
            for call in self._early:
                call()
            self._early = []
            if not self._over:
                self._peer.set_reading(self._reading)

    def submit(self, frame: wire.Frame) -> None:
        session = None if self._over else self._session
        if session := session or self._opened(self.submit, frame):
            try:
                self._router.submit(session, frame)
            except errors.Error as error:
                self.fail(error)

    def submit_next(self, data: bytes) -> None:
        """Submit encoded data as frame `next_seq`, for a protocol whose clients do not number frames."""
        seq, self.next_seq = self.next_seq, self.next_seq + 1
        # Such a client does not say what it has read. Only one that can resume needs an outcome again.
        self.submit(
            wire.Frame(seq, Raw(data), ack=0 if self.resumable else seq, traceparent=self.traceparent)
        )

    def cancel(self, seq: int) -> None:
        if session := self._opened(self.cancel, seq):
            self._router.cancel(session, seq)

    def stop(self, seq: int | None) -> None:
        """None stands for the oldest frame that has no outcome."""
        if session := self._opened(self.stop, seq):
            session.stop(session.answered if seq is None else seq)

    def close(self) -> None:
        """No more frames will come."""
        if session := self._opened(self.close):
            try:
                self._router.close(session)
            except errors.Error as error:
                self.fail(error)

    def begin_detach(self, ack: int) -> None:
        if session := self._opened(self.begin_detach, ack):
            try:
                self._router.begin_detach(session, ack)
            except errors.Error as error:
                self.fail(error)

    def abort(self) -> None:
        if session := self._opened(self.abort):
            self._router.discard(session, wire.error("session_lost", "the client aborted the session"))

    def keep_alive(self) -> None:
        if session := self._opened(self.keep_alive):
            session.keep_alive()

    def ping(self, ack: int = 0) -> None:
        if not self._over:
            if self._session is not None:
                self._session.acknowledge(ack)
            self._peer.send(wire.Pong())

    def deliver(self) -> None:
        """Send whatever may go now."""
        if self._session is not None and not self._over:
            self._router.deliver(self._session)

    def fail(self, error: errors.Error) -> None:
        """End the connection with this error. The session stays, for a resume."""
        if not self._over:
            if self._session is not None:
                self._router.detach(self._session)
            self.dismiss(wire.failure(error), finished=False)

    def detach(self, clean: bool) -> None:
        """The peer is gone. `clean` says that it had read all that was sent."""
        # This connection and its peer form a cycle, which would keep the session until garbage collection.
        session, self._session = self._session, None
        was_over, self._over = self._over, True
        self._abandon_claim()
        if session is None:
            return
        if not was_over:
            self._router.detach(session)
            for observer in self._observers:
                observer.lost(self.name, session.worker)
        if clean and self._finished:
            self._router.forget(session)
        elif not self.resumable and not session.attached:
            self._router.discard(session, wire.error("session_lost", "its client cannot resume"))

    def _abandon_claim(self) -> None:
        claim, self._claim, self._early = self._claim, None, []
        if claim is not None:
            claim.abandon()

    def _opened(self, call: Callable[..., None], *arguments: object) -> ServerSession | None:
        """The session, if the call can be made now. While `open` waits for the store, the call is queued."""
        if self._claim is not None:
            self._early.append(partial(call, *arguments))
            self._peer.set_reading(False)
        elif self._session is None:
            self.fail(errors.BadMessage("the first message must be open"))
        return None if self._over else self._session

    # For the router, to which this is an `AttachedClient`

    @property
    def writable(self) -> bool:
        return self._peer.writable

    def greet(self, opened: wire.Opened) -> None:
        self._peer.send(opened)
        for observer in self._observers:
            observer.attached(self.name, opened.worker)

    def send(self, message: wire.Outcome | wire.PartialResult) -> None:
        self._peer.send(message)

    def set_reading(self, reading: bool) -> None:
        self._reading = reading
        if not self._early:
            self._peer.set_reading(reading)

    def dismiss(self, last: Farewell, finished: bool) -> None:
        self._over, self._finished = True, finished
        self._abandon_claim()
        session = self._session
        for observer in self._observers:
            observer.dismissed(self.name, session.worker if session else None, last, session is not None)
        self._peer.send(last)
        self._peer.close()

"""The client that sends a session its frames: its greeting, its place among the outcomes, and its window."""

from typing import Protocol

from msgspec import Raw
from msgspec.structs import replace

from streamproc._protocol import wire
from streamproc._router.limits import Limits
from streamproc._router.log import Log
from streamproc._router.outcomes import Cursor, Outcomes
from streamproc._router.persistence import Persistence
from streamproc._router.record import Identity

Last = wire.Closed | wire.Failure
#: What ends a connection, whether or not the session goes on.
Farewell = Last | wire.Detached


class AttachedClient(Protocol):
    """One connection, as the router sees it. None of these may call back into the router."""

    @property
    def writable(self) -> bool:
        """False while it has not read what it was sent."""

    @property
    def resumable(self) -> bool:
        """Whether its protocol lets it come back on another connection."""

    def greet(self, opened: wire.Opened) -> None: ...
    def send(self, message: wire.Outcome | wire.PartialResult) -> None: ...
    def set_reading(self, reading: bool) -> None: ...

    def dismiss(self, last: Farewell, finished: bool) -> None:
        """It is detached. `finished` says that it has been sent all there was of an ended session."""


class Attachment:
    """It outlasts the client's connections, so that what one has left unread is there for the next."""

    def __init__(
        self,
        log: Log,
        outcomes: Outcomes,
        persistence: Persistence,
        window: int,
        limits: Limits,
        restored: bool,
    ) -> None:
        self.cursor = Cursor(outcomes, outcomes.count)
        self.client: AttachedClient | None = None
        self.greeted = False
        #: Whether a client has been given a token, and whether the latest client could use one.
        self.has_token, self.resumable = restored, True
        #: Whether an adopter waits for its greeting, and whether a client waits for `detached`.
        self.adopting = self.detaching = False
        self._reading = True
        self._log, self._outcomes, self._persistence = log, outcomes, persistence
        self._window, self._limits = window, limits

    @property
    def has_left_too_much_unread(self) -> bool:
        return self.cursor.behind > 1 and self.cursor.bytes_behind > self._limits.max_unread_bytes

    @property
    def can_be_sent_away(self) -> bool:
        """Whether there is a client that would lose nothing by it."""
        return self.client is not None and (not self.greeted or (self.resumable and self._persistence.on))

    def attach(self, client: AttachedClient, ack: int) -> None:
        self.dismiss(wire.error("superseded", "another connection resumed the session"))
        self._outcomes.forget_before(ack)
        self.join(client, ack)

    def join(self, client: AttachedClient, position: int) -> None:
        """The outcomes before `position` are not sent, but stay for a client that repeats its frame."""
        self.cursor = Cursor(self._outcomes, position)
        self.client, self.greeted, self._reading = client, False, True
        self.resumable = client.resumable
        # Without this check, each new connection could add one more frame to a full window.
        self.pace()

    def adopt(self, client: AttachedClient) -> None:
        self.adopting = True
        self.attach(client, self._outcomes.first)

    def detach(self) -> None:
        self.client, self.greeted, self.detaching = None, False, False

    def dismiss(self, last: Farewell, finished: bool = False) -> None:
        if (client := self.client) is not None:
            self.detach()
            client.dismiss(last, finished)

    def greet(self, identity: Identity, worker: str | None) -> None:
        assert self.client is not None
        if self.adopting:  # the outcomes so far were another client's
            self._outcomes.forget_before(self._outcomes.count)
            self.cursor = Cursor(self._outcomes, self._outcomes.count)
        self.greeted, self.has_token, self.adopting = True, True, False
        persistence = self._persistence
        opened = wire.Opened(
            token=identity.token,
            uid=identity.uid,
            next_seq=self._log.next_seq,
            window=self._window,
            window_bytes=self._limits.window_bytes,
            worker=worker,
            max_message_bytes=self._limits.max_message_bytes,
            durable=persistence.durable if persistence.on else None,
            epoch=persistence.epoch if persistence.shared else None,
            adopted=identity.adopted,
            missing_from=identity.gap[0] if identity.gap else None,
            options=Raw(identity.options) if identity.adopted else wire.NIL,
        )
        self.client.greet(opened)

    def acknowledge(self, ack: int) -> None:
        self._outcomes.forget_before(ack if ack < self.cursor.position else self.cursor.position)

    def send_partial(self, partial: wire.PartialResult) -> None:
        if self.greeted and self.client is not None and self.client.writable:
            self.client.send(partial)

    def send_outcomes(self) -> None:
        client, cursor, outcomes, durable = (
            self.client,
            self.cursor,
            self._outcomes,
            self._persistence.durable,
        )
        assert client is not None
        while cursor.position < outcomes.count and client.writable and (outcome := cursor.take()) is not None:
            client.send(outcome if durable is None else replace(outcome, durable=durable))
        # A client that keeps to its window has read all but that many, whether it says so or not.
        if cursor.position - self._window > outcomes.first:
            outcomes.forget_before(cursor.position - self._window)
        # A socket cannot buffer that many bytes, so the client has read the oldest outcomes.
        if outcomes.size > self._limits.max_unread_bytes:
            self.forget_sent(self._limits.max_unread_bytes)
        if not self._reading:
            self.pace()

    def forget_sent(self, most_bytes: int) -> None:
        """The last two outcomes are kept in any case, since one alone may be over the limit."""
        outcomes = self._outcomes
        while outcomes.size > most_bytes and outcomes.first < self.cursor.position - 2:
            outcomes.forget_before(outcomes.first + 1)

    def pace(self) -> None:
        """Stop reading from a client that is past its window, and start again once it is within it."""
        log = self._log
        reading = log.next_seq - min(self.cursor.position, log.settled) <= self._window and (
            log.unsettled_bytes <= self._limits.window_bytes or log.next_seq - log.settled <= 1
        )
        if reading != self._reading and self.client is not None:
            self._reading = reading
            self.client.set_reading(reading)

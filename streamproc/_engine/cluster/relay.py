"""Viewers, where the store is shared. They follow their stream from gateway to gateway."""

import contextlib
import math
import zlib
from collections.abc import Callable
from functools import partial

from streamproc import errors
from streamproc._engine.cluster.membership import Membership
from streamproc._engine.cluster.messages import MessageBus, Relayed, Subscribe, Subscribed
from streamproc._engine.stores.backend import CallQueue, StoreError
from streamproc._engine.stores.store_calls import Grouped, start
from streamproc._engine.stores.table import Query, SessionRow, SessionTable
from streamproc._engine.viewer import ViewerConnection
from streamproc._protocol import wire
from streamproc._router import admission
from streamproc._router.attachment import Last
from streamproc._router.record import Identity, StreamName
from streamproc._router.router import Router
from streamproc._router.session import ServerSession

#: How often a stream that is not here is looked for, which also renews the request to its owner.
_SEEK_SECONDS = 0.25
#: How long the owner goes on relaying after the last such request.
_LAPSE_SECONDS = 3.0
#: How long a stream's last message is waited for, once its row has gone.
_LAST_MESSAGE_SECONDS = 1.0
#: These errors mean that a session has left one gateway, and may go on at another.
_MOVES = ("superseded", "unavailable", "shutting_down")


def _sender(session: ServerSession) -> int:
    """A number that changes when the stream is adopted, and does not reveal its token."""
    return zlib.crc32(session.identity.token.encode())


class _LocalViewers:
    """One stream's viewers on this gateway. While the session is here too, this is its `Viewer`."""

    def __init__(self, name: StreamName, on_end: Callable[["_LocalViewers"], None]) -> None:
        self.name = name
        self.identity: Identity | None = None
        self.session: ServerSession | None = None
        #: The gateway whose relayed outcomes are believed.
        self.owner: str | None = None
        self.seek_at, self.gone_at = 0.0, math.inf
        #: Each viewer, with whether it has been greeted.
        self.views: dict[ViewerConnection, bool] = {}
        self._on_end = on_end
        self._next_seq: int | None = None
        self._sender = 0

    @property
    def wants_frames(self) -> bool:
        return any(view.wants_frames for view in self.views)

    def greet(self) -> None:
        for view, greeted in self.views.items():
            if not greeted and self.identity is not None:
                self.views[view] = True
                view.greet(self.identity)

    def show(self, outcome: wire.Outcome, frame: memoryview | None) -> None:
        assert self.session is not None
        self.pass_on(outcome, frame, _sender(self.session))

    def pass_on(self, outcome: wire.Outcome, frame: memoryview | None, sender: int) -> None:
        assert outcome.seq is not None
        missed = 0 if self._next_seq is None else outcome.seq - self._next_seq
        if missed < 0 and sender == self._sender:
            return  # a new owner repeats the outcomes that the client had not read yet
        if sender != self._sender:  # an adoption, which may skip numbers
            missed = 0
        self._next_seq, self._sender = outcome.seq + 1, sender
        for view in self.views:
            view.miss(missed)
            view.show(outcome, frame)

    def show_partial(self, partial: wire.PartialResult) -> None:
        if partial.seq >= (self._next_seq or 0):
            for view in self.views:
                view.show_partial(partial)

    def miss(self, count: int) -> None:
        """Nothing to do, since `pass_on` finds gaps by `seq`."""

    def dismiss(self, last: Last) -> None:
        self.session = None
        if isinstance(last, wire.Failure) and last.code in _MOVES:
            self.owner, self.seek_at = None, 0.0
        else:
            self.end(last)

    def end(self, last: Last) -> None:
        views, self.views = self.views, {}
        self._on_end(self)
        for view in views:
            view.dismiss(last)


class _RemoteViewers:
    """A `Viewer` of a session that is here, which relays it to another gateway's viewers."""

    def __init__(self, session: ServerSession, bus: MessageBus, recipient: str) -> None:
        self.session = session
        self.wants_frames = False
        self.lapses_at = 0.0
        self._bus, self._recipient = bus, recipient

    def show(self, outcome: wire.Outcome | wire.PartialResult, frame: memoryview | None) -> None:
        if not self._bus.congested:
            self._send(outcome, bytes(frame) if frame is not None and self.wants_frames else None)

    def show_partial(self, partial: wire.PartialResult) -> None:
        self.show(partial, None)

    def miss(self, count: int) -> None:
        """Nothing to do, since the other gateway finds gaps by `seq`."""

    def dismiss(self, last: Last) -> None:
        self._send(last, None)

    def _send(self, message: wire.ServerMessage, frame: bytes | None) -> None:
        relayed = Relayed(self.session.identity.uid, _sender(self.session), wire.encode(message), frame)
        self._bus.send(self._recipient, relayed)


class ViewerRelay:
    def __init__(
        self,
        router: Router,
        calls: CallQueue[SessionTable],
        members: Membership,
        bus: MessageBus,
        clock: Callable[[], float],
    ) -> None:
        self._router, self._members, self._bus, self._clock = router, members, bus, clock
        self._find: Grouped[SessionTable, Query, SessionRow | None] = Grouped(
            calls, lambda table, some: table.find(some)
        )
        self._identity: Grouped[SessionTable, str, Identity | None]
        self._identity = Grouped(calls, lambda table, some: table.identities(some))
        self._local_viewers: dict[StreamName, _LocalViewers] = {}
        self._local_by_uid: dict[str, _LocalViewers] = {}
        self._seeking: set[_LocalViewers] = set()
        #: By the other gateway and the uid.
        self._remote_viewers: dict[tuple[str, str], _RemoteViewers] = {}
        bus.on(Subscribe, self._asked)
        bus.on(Subscribed, self._confirmed)
        bus.on(Relayed, self._relayed)

    def tick(self) -> None:
        now = self._clock()
        for local in list(self._local_viewers.values()):
            if local.session is None and now >= local.seek_at:
                self._seek_soon(local)
        for key, remote in list(self._remote_viewers.items()):
            if now > remote.lapses_at:
                self._remote_viewers.pop(key).session.unwatch(remote)

    def send_away(self, last: wire.Failure) -> None:
        """Dismiss all viewers, except those of streams whose client is attached here."""
        for local in list(self._local_viewers.values()):
            if local.session is None or not local.session.attached:
                local.end(last)

    # For viewers here

    def watch(self, name: StreamName, view: ViewerConnection) -> Callable[[], None]:
        """Returns how to stop. A refusal is raised, or comes later as the view's last message."""
        admission.check_handler(self._router.pools, name.handler, self._router.stopping)
        session, local = self._router.registry.named(name), self._local_viewers.get(name)
        if session is None and self._router.store_error:
            raise admission.retry_after(0.25, errors.Unavailable(self._router.store_error))
        if (
            local is not None
            and session is not None
            and local.identity
            and local.identity.uid != session.identity.uid
        ):
            local.end(wire.error("session_lost", "a new session took the stream's ID"))
        if (local := self._local_viewers.get(name)) is None:
            local = self._local_viewers[name] = _LocalViewers(name, self._close)
        local.views[view] = False
        if session is not None:
            self._join(local, session)
        else:
            self._seek_soon(local)
        return partial(self._unwatch, local, view)

    def _unwatch(self, local: _LocalViewers, view: ViewerConnection) -> None:
        if local.views.pop(view, None) is not None and not local.views:
            self._close(local)

    def _close(self, local: _LocalViewers) -> None:
        if self._local_viewers.get(local.name) is local:
            del self._local_viewers[local.name]
            if local.identity is not None:
                del self._local_by_uid[local.identity.uid]
            if local.session is not None:
                local.session.unwatch(local)

    def _identify(self, local: _LocalViewers, identity: Identity) -> None:
        local.identity, self._local_by_uid[identity.uid] = identity, local

    def _join(self, local: _LocalViewers, session: ServerSession) -> None:
        self._identify(local, session.identity)
        if local.session is None:
            local.session, local.owner = self._router.watch(local.name, local), None
        local.greet()

    def _seek_soon(self, local: _LocalViewers) -> None:
        if local not in self._seeking:
            self._seeking.add(local)
            start(self._seek(local))

    async def _seek(self, local: _LocalViewers) -> None:
        try:
            row = await self._find(Query(local.name))
            if row is not None and local.identity is None:
                identity = await self._identity(row.uid)
                if local.views and local.identity is None and identity and identity.uid == row.uid:
                    self._identify(local, identity)
            if local.views and local.session is None:
                self._follow(local, row)
        except StoreError as error:
            if local.identity is None:
                local.end(wire.error("unavailable", str(error), retry_after=0.25))
        except errors.ShuttingDown as error:
            local.end(wire.error(error.code, str(error)))
        finally:
            self._seeking.discard(local)
            local.seek_at = self._clock() + _SEEK_SECONDS

    def _follow(self, local: _LocalViewers, row: SessionRow | None) -> None:
        now, name = self._clock(), local.name
        if local.identity is None:
            return local.end(wire.error("unknown_stream", str(admission.unknown_stream(name))))
        if row is None or row.uid != local.identity.uid:
            local.gone_at = min(local.gone_at, now)
            if now >= local.gone_at + _LAST_MESSAGE_SECONDS:
                if not any(local.views.values()):
                    return local.end(wire.error("unknown_stream", str(admission.unknown_stream(name))))
                local.end(wire.error("session_lost", "the stream has ended, expired or been replaced"))
            return
        session = self._router.registry.named(name)
        if session is not None and (session.identity.uid, session.epoch) == (row.uid, row.epoch):
            return self._join(local, session)
        local.owner = row.owner
        if row.owner is not None and row.owner != self._members.id:
            self._bus.send(row.owner, Subscribe(row.uid, local.wants_frames))
        if not self._members.owner_lives(row):
            local.greet()  # nothing can be missed until somebody claims it

    def _subscribed_to(self, sender: str, uid: str) -> _LocalViewers | None:
        local = self._local_by_uid.get(uid)
        return local if local is not None and local.owner == sender else None

    def _confirmed(self, sender: str, message: Subscribed) -> None:
        if local := self._subscribed_to(sender, message.uid):
            local.greet()

    def _relayed(self, sender: str, relayed: Relayed) -> None:
        if not (local := self._subscribed_to(sender, relayed.uid)):
            return
        local.greet()
        message = wire.from_server(relayed.message)
        if isinstance(message, wire.PartialResult):
            local.show_partial(message)
        elif isinstance(message, wire.Outcome) and message.seq is not None:
            local.pass_on(
                message, None if relayed.frame is None else memoryview(relayed.frame), relayed.sender
            )
        elif isinstance(message, Last):
            local.dismiss(message)

    # For viewers elsewhere

    def _asked(self, sender: str, message: Subscribe) -> None:
        session, key = self._router.registry.session(message.uid), (sender, message.uid)
        if session is None or self._router.registry.named(session.identity.name) is not session:
            return
        if (remote := self._remote_viewers.get(key)) is None or remote.session is not session:
            remote = self._remote_viewers[key] = _RemoteViewers(session, self._bus, sender)
            with contextlib.suppress(errors.ShuttingDown):
                self._router.watch(session.identity.name, remote)
        remote.wants_frames, remote.lapses_at = message.frames, self._clock() + _LAPSE_SECONDS
        self._bus.send(sender, Subscribed(message.uid))

"""Finding a stream by its name, when it may be in the store and not in this process. No I/O.

This has what every store does, and the directory of a single server. `cluster/` has that of several.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from streamproc import errors
from streamproc._engine import exports, listing
from streamproc._engine.frame_request import Submit
from streamproc._engine.stores.backend import RETURN_SECONDS, Backend, CallQueue, StoreError
from streamproc._engine.stores.health import StoreHealth
from streamproc._engine.stores.sqlite.table import SqliteTable
from streamproc._engine.stores.store_calls import Grouped, ask, start
from streamproc._engine.stores.writer import StoreWriter
from streamproc._engine.viewer import ViewerConnection
from streamproc._protocol import wire
from streamproc._router import admission
from streamproc._router.attachment import AttachedClient
from streamproc._router.record import Caller, Record, StreamName
from streamproc._router.router import Router
from streamproc._router.session import ServerSession

logger = logging.getLogger("streamproc")

_EXPIRED_AT_ONCE = 1000
#: Bounds the opens that wait for a slow disk, since one shared connection could send any number.
_MAX_WAITING_OPENS = 2**14


@dataclass(eq=False)
class Claim:
    """An `open` that is waiting for the store."""

    caller: Caller
    name: StreamName
    request: wire.Open
    client: AttachedClient
    options_are_text: bool
    #: Called at most once, with the session or the refusal.
    then: Callable[[ServerSession | errors.Error], None]
    over: bool = False

    def open(self, router: Router) -> None:
        """Call once the router has the stream, if there is one to have."""
        self.finish(router.open(self.caller, self.name, self.request, self.client, self.options_are_text))

    def finish(self, result: ServerSession | errors.Error) -> None:
        if not self.over:
            self.over = True
            self.then(result)

    def abandon(self) -> None:
        self.over = True


class OwnedElsewhere(errors.Unavailable):
    """The answer to an `open` that asks to be redirected. `forward` has that gateway answer a request."""

    def __init__(self, forward: Submit) -> None:
        super().__init__("another gateway has the stream")
        self.forward = forward


def try_later(message: str) -> errors.Error:
    return admission.retry_after(0.25, errors.Unavailable(message))


class Directory(Protocol):
    @property
    def calls(self) -> CallQueue[Backend]: ...
    @property
    def health(self) -> StoreHealth: ...

    @property
    def expired(self) -> int:
        """How many sleeping sessions this gateway has deleted for their age."""

    def open(self, claim: Claim) -> None: ...

    def watch(self, name: StreamName, viewer: ViewerConnection) -> Callable[[], None]:
        """Returns how to stop. A refusal is raised, or comes later as the viewer's last message."""

    def streams(self, query: listing.StreamQuery, then: Callable[[list[listing.Page]], None]) -> None:
        """Each gateway's page of the streams that it has in memory."""

    def export(self, query: exports.ExportQuery, then: Callable[[exports.InMemory], None]) -> None:
        """What all gateways have in memory of the stream."""

    def answer_forwarded(self, submit: Submit) -> None:
        """Give `submit` the requests that other gateways forward to this one."""

    def tick(self) -> None:
        """Call about ten times a second."""


class LocalDirectory:
    """It shares `calls` with the writer, so an answer lacks only the changes that the writer has pending."""

    def __init__(
        self, router: Router, calls: CallQueue[SqliteTable], writer: StoreWriter, clock: Callable[[], float]
    ) -> None:
        self.calls, self.health = calls, StoreHealth(router, clock, shared=False)
        self.expired = 0
        self._router, self._writer, self._clock = router, writer, clock
        self._find: Grouped[SqliteTable, StreamName, Record | None]
        self._find = Grouped(calls, lambda table, names: table.find(names))
        self._ready_since = self._expire_at = clock()
        writer.attach(router, self.health)

    def open(self, claim: Claim) -> None:
        start(self._open(claim))

    async def _open(self, claim: Claim) -> None:
        router, name = self._router, claim.name
        try:
            router.admission.check_caller(claim.caller, name)
            if self._find.waiting >= _MAX_WAITING_OPENS:
                raise admission.retry_after(
                    1.0, errors.Overloaded("too many opens are waiting for the store")
                )
            if router.registry.find(name, claim.request) is None and (record := await self._stored(name)):
                resumes = claim.request.token is not None or isinstance(claim.request, wire.OpenWriteThrough)
                router.admission.check_room(claim.caller, name, resumes)
                if not claim.over:
                    router.restore(record)
            if not claim.over:
                claim.open(router)
        except errors.Error as error:
            claim.finish(error)

    async def _stored(self, name: StreamName) -> Record | None:
        """The stream's record, unless the router has a session that is newer."""
        registry = self._router.registry
        try:
            record = None if registry.named(name) else await self._find(name)
        except StoreError as error:
            raise try_later(str(error)) from None
        if record is None or registry.named(name) or registry.session(record.identity.uid):
            return None
        pending = self._writer.pending(record.identity.uid)
        if pending is not None and pending.size:
            raise try_later("the stream is being saved")
        return None if pending is not None and pending.to is None else record

    def watch(self, name: StreamName, viewer: ViewerConnection) -> Callable[[], None]:
        router, stopped = self._router, False
        session: ServerSession | None = None

        async def join() -> None:
            nonlocal session
            try:
                admission.check_handler(router.pools, name.handler, router.stopping)
                if (record := await self._stored(name)) and not stopped:
                    router.restore(record)
                if not stopped:
                    session = router.watch(name, viewer)
                    viewer.greet(session.identity)
            except errors.Error as error:
                if not stopped:
                    viewer.dismiss(wire.failure(error))

        def stop() -> None:
            nonlocal stopped
            stopped = True
            if session is not None:
                session.unwatch(viewer)

        start(join())
        return stop

    def streams(self, query: listing.StreamQuery, then: Callable[[list[listing.Page]], None]) -> None:
        then([listing.page(self._router, query)])

    def export(self, query: exports.ExportQuery, then: Callable[[exports.InMemory], None]) -> None:
        then(exports.InMemory(exports.in_memory(self._router, query), []))

    def answer_forwarded(self, submit: Submit) -> None:
        pass

    def tick(self) -> None:
        self._writer.tick()
        self.health.tick()
        if any(pool.traits is None for pool in self._router.pools.values()):
            self._ready_since = self._clock()
        elif self._clock() >= self._expire_at:
            start(self._expire())

    async def _expire(self) -> None:
        self._expire_at, registry = math.inf, self._router.registry
        served, keep = self._clock() - self._ready_since, self._router.keep_seconds
        due = {name: seconds for name, seconds in keep.items() if served > min(seconds, RETURN_SECONDS)}
        limit = _EXPIRED_AT_ONCE + registry.streams_by_space.total()
        overdue: list[tuple[str, str]] = []
        try:
            if due and self._writer.usage.bytes:
                overdue = await ask(self.calls, lambda table: table.overdue(due, limit))
        except StoreError:
            pass  # the next write says why
        for uid, id in overdue:
            if registry.session(uid) is None and self._writer.pending(uid) is None:
                self._writer.delete(uid, 0)
                self.expired += 1
                logger.debug("stream %r expired: no client came back in time", id)
        self._expire_at = self._clock() + min(1.0, min(keep.values()) / 4)

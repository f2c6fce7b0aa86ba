"""The `Directory` of a gateway that shares its store with others."""

from collections.abc import Callable
from typing import Any

from streamproc._engine.cluster.claims import Claims
from streamproc._engine.cluster.forwarding import Forwarding
from streamproc._engine.cluster.membership import Membership
from streamproc._engine.cluster.messages import MessageBus
from streamproc._engine.cluster.queries import ClusterQueries
from streamproc._engine.cluster.relay import ViewerRelay
from streamproc._engine.stores.backend import CallQueue
from streamproc._engine.stores.health import StoreHealth
from streamproc._engine.stores.table import SessionTable
from streamproc._engine.stores.writer import StoreWriter
from streamproc._router.router import Router


class Cluster:
    """`calls` is not the writer's, so that no claim waits behind a commit."""

    def __init__(
        self,
        id: str,
        router: Router,
        calls: CallQueue[SessionTable],
        writer: StoreWriter,
        clock: Callable[[], float],
        summarise: Callable[[], dict[str, Any]],
    ) -> None:
        self.health = StoreHealth(router, clock, shared=True)
        self.bus = bus = MessageBus(calls)
        self.members = members = Membership(id, router, calls, writer, self.health, bus, clock, summarise)
        self.forwarding = Forwarding(bus, clock)
        self.claims = Claims(router, writer, calls, members, bus, self.forwarding, clock)
        self.relay = ViewerRelay(router, calls, members, bus, clock)
        self.queries = ClusterQueries(router, members, bus, clock)
        self.calls, self._writer = calls, writer
        self.open, self.watch = self.claims.begin, self.relay.watch
        self.streams, self.export = self.queries.streams, self.queries.export
        self.answer_forwarded = self.forwarding.answer_with
        writer.attach(router, self.health, members.reconcile)

    @property
    def expired(self) -> int:
        return self.members.expired

    def tick(self) -> None:
        self._writer.tick()
        self.members.tick()
        if self.health.tick():
            self.relay.send_away(self.health.refusal)
        self.claims.tick()
        self.forwarding.tick()
        self.relay.tick()
        self.queries.tick()

"""All that a gateway does because it shares its store, put together."""

from collections.abc import Callable
from typing import Any

from streamproc._engine.cluster.claims import Claims
from streamproc._engine.cluster.membership import Membership
from streamproc._engine.cluster.messages import MessageBus
from streamproc._engine.cluster.relay import ViewerRelay
from streamproc._engine.cluster.stream_list import ClusterStreamList
from streamproc._engine.stores.backend import CallQueue
from streamproc._engine.stores.health import StoreHealth
from streamproc._engine.stores.table import SessionTable
from streamproc._engine.stores.writer import StoreWriter
from streamproc._router.router import Router


class Cluster:
    """`lane` is not the writer's, so that no claim waits behind a commit."""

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
        self.claims = Claims(router, writer, calls, members, bus, clock)
        self.relay = ViewerRelay(router, calls, members, bus, clock)
        self.stream_list = ClusterStreamList(router, members, bus, clock)
        self._writer = writer
        writer.attach(router, self.health, members.reconcile)

    def tick(self) -> None:
        """Call about ten times a second."""
        self._writer.tick()
        self.members.tick()
        if self.health.tick():
            self.relay.send_away(self.health.refusal)
        self.claims.tick()
        self.relay.tick()
        self.stream_list.tick()

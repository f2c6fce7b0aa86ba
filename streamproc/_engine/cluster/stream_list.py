"""The pages of streams of every gateway that answers."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from streamproc._engine import listing
from streamproc._engine.cluster.membership import Membership
from streamproc._engine.cluster.messages import ListReply, ListRequest, MessageBus
from streamproc._engine.listing import Page, StreamQuery
from streamproc._engine.stores.table import LEASE_SECONDS
from streamproc._router.router import Router

_PATIENCE_SECONDS = 1.0


@dataclass
class _Gathering:
    then: Callable[[list[Page]], None]
    deadline: float
    awaited: set[str]
    #: By gateway.
    pages: dict[str, Page]


class ClusterStreamList:
    def __init__(
        self, router: Router, members: Membership, bus: MessageBus, clock: Callable[[], float]
    ) -> None:
        self._router, self._members, self._bus, self._clock = router, members, bus, clock
        self._tickets = itertools.count()
        self._gatherings: dict[int, _Gathering] = {}
        bus.on(ListRequest, self._asked)
        bus.on(ListReply, self._answered)

    def ask(self, query: StreamQuery, then: Callable[[list[Page]], None]) -> None:
        ticket, own = next(self._tickets), self._members.id
        living = [each for each in self._members.gateways if each.summary and each.silence < LEASE_SECONDS]
        others = set() if self._router.store_error else {each.id for each in living} - {own}
        pages = {own: listing.page(self._router, query)}
        self._gatherings[ticket] = _Gathering(then, self._clock() + _PATIENCE_SECONDS, others, pages)
        for other in others:
            self._bus.send(other, ListRequest(ticket, *query))
        self.tick()

    def tick(self) -> None:
        for ticket, gathering in list(self._gatherings.items()):
            if not gathering.awaited or self._clock() > gathering.deadline:
                del self._gatherings[ticket]
                for gateway, page in gathering.pages.items():
                    page["streams"] = [stream | {"gateway": gateway} for stream in page["streams"]]
                gathering.then(list(gathering.pages.values()))

    def _asked(self, sender: str, asked: ListRequest) -> None:
        query = StreamQuery(asked.caller, asked.handler, asked.search, asked.limit, asked.after)
        self._bus.send(sender, ListReply(asked.ticket, listing.page(self._router, query)))

    def _answered(self, sender: str, reply: ListReply) -> None:
        if (gathering := self._gatherings.get(reply.ticket)) is not None:
            gathering.pages[sender] = reply.page
            gathering.awaited.discard(sender)
            self.tick()

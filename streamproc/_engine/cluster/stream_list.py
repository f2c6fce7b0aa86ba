"""The list of streams, from every gateway that answers."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamproc._engine import listing
from streamproc._engine.cluster.membership import Membership
from streamproc._engine.cluster.messages import ListReply, ListRequest, MessageBus
from streamproc._engine.stores.table import LEASE_SECONDS
from streamproc._router.record import Caller
from streamproc._router.router import Router

_PATIENCE_SECONDS = 1.0

Page = dict[str, Any]


@dataclass
class _Gathering:
    question: ListRequest
    then: Callable[[Page], None]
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
        self._counts: dict[int, _Gathering] = {}
        bus.on(
            ListRequest,
            lambda sender, message: bus.send(sender, ListReply(message.ticket, self._page(message))),
        )
        bus.on(ListReply, self._listed)

    def ask(
        self, caller: Caller, handler: str, search: str, limit: int, after: str, then: Callable[[Page], None]
    ) -> None:
        question, own = (
            ListRequest(next(self._tickets), caller, handler, search, limit, after),
            self._members.id,
        )
        living = [each for each in self._members.gateways if each.summary and each.silence < LEASE_SECONDS]
        others = set() if self._router.store_error else {each.id for each in living} - {own}
        pages = {own: self._page(question)}
        self._counts[question.ticket] = _Gathering(
            question, then, self._clock() + _PATIENCE_SECONDS, others, pages
        )
        for other in others:
            self._bus.send(other, question)
        self.tick()

    def tick(self) -> None:
        for ticket, count in list(self._counts.items()):
            if not count.awaited or self._clock() > count.deadline:
                del self._counts[ticket]
                count.then(listing.merge(count.pages, count.question.caller, count.question.limit))

    def _page(self, asked: ListRequest) -> Page:
        return listing.page(self._router, asked.caller, asked.handler, asked.search, asked.limit, asked.after)

    def _listed(self, sender: str, message: ListReply) -> None:
        if (count := self._counts.get(message.ticket)) is not None:
            count.pages[sender] = message.page
            count.awaited.discard(sender)
            self.tick()

"""Asks every gateway what it has in memory: a page of its streams, or its part of an export."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamproc._engine import exports, listing
from streamproc._engine.cluster.membership import Membership
from streamproc._engine.cluster.messages import (
    ExportReply,
    ExportRequest,
    GatewayMessage,
    ListReply,
    ListRequest,
    MessageBus,
)
from streamproc._engine.listing import Page, StreamQuery
from streamproc._engine.stores.table import LEASE_SECONDS
from streamproc._router.router import Router

#: After this long, a gateway that has not answered is left out.
_LIST_SECONDS, _EXPORT_SECONDS = 1.0, 20.0
#: A larger message would hold up the claims and leases that share its connection.
_MAX_MAIL_BYTES = 16 * 2**20


@dataclass
class _Gathering:
    then: Callable[[dict[str, Any]], None]
    deadline: float
    awaited: set[str]
    #: By gateway.
    answers: dict[str, Any]


class ClusterQueries:
    def __init__(
        self, router: Router, members: Membership, bus: MessageBus, clock: Callable[[], float]
    ) -> None:
        self._router, self._members, self._bus, self._clock = router, members, bus, clock
        self._tickets = itertools.count()
        self._gatherings: dict[int, _Gathering] = {}
        bus.on(ListRequest, self._list)
        bus.on(ExportRequest, self._export)
        bus.on(ListReply, lambda sender, reply: self._answered(sender, reply.ticket, reply.page))
        bus.on(ExportReply, lambda sender, reply: self._answered(sender, reply.ticket, reply.found))

    def streams(self, query: StreamQuery, then: Callable[[list[Page]], None]) -> None:
        def name_gateways(pages: dict[str, Page]) -> None:
            for gateway, page in pages.items():
                page["streams"] = [stream | {"gateway": gateway} for stream in page["streams"]]
            then(list(pages.values()))

        own, ticket = listing.page(self._router, query), next(self._tickets)
        self._gather(ticket, ListRequest(ticket, *query), own, _LIST_SECONDS, name_gateways)

    def export(self, query: exports.ExportQuery, then: Callable[[exports.InMemory], None]) -> None:
        def join(answers: dict[str, list[exports.Found] | None]) -> None:
            urls = {each.id: each.summary["url"] for each in self._members.gateways if each.summary}
            omissions = [
                f"{urls.get(id, id)} has too much of it to pass on, or did not answer: export it there"
                for id in asked
                if answers.get(id) is None
            ]
            then(exports.InMemory([each for answer in answers.values() for each in answer or ()], omissions))

        asked = self._living() - {self._members.id}
        own, ticket = exports.in_memory(self._router, query), next(self._tickets)
        self._gather(ticket, ExportRequest(ticket, query), own, _EXPORT_SECONDS, join)

    def _gather(
        self, ticket: int, request: GatewayMessage, own: Any, seconds: float, then: Callable[[Any], None]
    ) -> None:
        others = self._living() - {self._members.id}
        self._gatherings[ticket] = _Gathering(then, self._clock() + seconds, others, {self._members.id: own})
        for other in others:
            self._bus.send(other, request)
        self.tick()

    def _living(self) -> set[str]:
        gateways = [] if self._router.store_error else self._members.gateways
        return {each.id for each in gateways if each.summary and each.silence < LEASE_SECONDS}

    def tick(self) -> None:
        for ticket, gathering in list(self._gatherings.items()):
            if gathering.awaited.isdisjoint(self._living()) or self._clock() > gathering.deadline:
                del self._gatherings[ticket]
                gathering.then(gathering.answers)

    def _list(self, sender: str, asked: ListRequest) -> None:
        query = StreamQuery(asked.caller, asked.handler, asked.search, asked.limit, asked.after, asked.errors)
        self._bus.send(sender, ListReply(asked.ticket, listing.page(self._router, query)))

    def _export(self, sender: str, asked: ExportRequest) -> None:
        found = exports.in_memory(self._router, asked.query)
        self._bus.send(
            sender, ExportReply(asked.ticket, found if exports.size(found) <= _MAX_MAIL_BYTES else None)
        )

    def _answered(self, sender: str, ticket: int, answer: Any) -> None:
        if (gathering := self._gatherings.get(ticket)) is not None:
            gathering.answers[sender] = answer
            gathering.awaited.discard(sender)
            self.tick()

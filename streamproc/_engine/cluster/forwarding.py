"""A request for a stream that another gateway has is answered by that gateway.

Moving the session instead would cost a restore for each request behind a load balancer, and requests that
reach two gateways at once would have no one queue in which to be ordered.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from streamproc._engine.cluster.messages import (
    ForwardedReply,
    ForwardedRequest,
    MessageBus,
    PendingQuery,
    PendingReply,
)
from streamproc._engine.frame_request import FrameReply, FrameRequest, Requester, Submit
from streamproc._engine.stores.store_calls import Resume, wait
from streamproc._engine.stores.table import LEASE_SECONDS
from streamproc._protocol import wire

#: Mail can be lost, so this often the owners are asked whether they still have the requests.
_QUERY_SECONDS = 0.5
#: An owner that has been silent for this long has lost its lease, so the client's next try takes the stream.
_SILENCE_SECONDS = LEASE_SECONDS + 2 * _QUERY_SECONDS
#: A sender's last ticket is forgotten after this long, by which time no copy of its mail is left.
_REMEMBER_SECONDS = 60.0
_NO_ANSWER = wire.error(
    "unavailable",
    "the gateway that has the stream did not answer, so the frame may or may not have been applied",
    retry_after=0.25,
)


@dataclass
class _SentRequest:
    owner: str
    requester: Requester
    heard_at: float


class Forwarding:
    def __init__(self, bus: MessageBus, clock: Callable[[], float]) -> None:
        self._bus, self._clock = bus, clock
        self._tickets = itertools.count()
        self._sent: dict[int, _SentRequest] = {}
        #: By ticket: when an owner was asked for a sign of life, and who waits for it.
        self._pings: dict[int, tuple[float, Resume]] = {}
        self._query_at = 0.0
        #: As the owner: the requests without a reply, and each sender's last ticket with its time.
        self._pending: set[tuple[str, int]] = set()
        self._last_ticket: dict[str, tuple[int, float]] = {}
        bus.on(ForwardedReply, self._replied)
        bus.on(PendingQuery, self._queried)
        bus.on(PendingReply, self._told_pending)

    # As the gateway that forwards

    async def answers(self, owner: str) -> bool:
        """Ask this before a request is sent. Afterwards, silence would not tell whether it was applied."""
        ticket = next(self._tickets)
        self._bus.send(owner, PendingQuery([ticket]))
        return bool(await wait(lambda resume: self._pings.update({ticket: (self._clock(), resume)})))

    def send(self, owner: str, request: FrameRequest, requester: Requester) -> None:
        ticket = next(self._tickets)
        self._sent[ticket] = _SentRequest(owner, requester, self._clock())
        self._bus.send(owner, ForwardedRequest(ticket, request))

    def _replied(self, sender: str, message: ForwardedReply) -> None:
        if message.reply is not None:
            self._finish(message.ticket, message.reply)
        elif message.partial is not None and (sent := self._sent.get(message.ticket)):
            sent.requester.partial(message.partial)

    def _told_pending(self, sender: str, message: PendingReply) -> None:
        for ticket, is_pending in message.pending.items():
            if ticket in self._pings:
                self._pings.pop(ticket)[1](True)
            elif not is_pending:
                self._finish(ticket, FrameReply(_NO_ANSWER))
            elif sent := self._sent.get(ticket):
                sent.heard_at = self._clock()

    def _finish(self, ticket: int, reply: FrameReply) -> None:
        if sent := self._sent.pop(ticket, None):
            sent.requester.reply(reply)

    def tick(self) -> None:
        if (now := self._clock()) < self._query_at:
            return
        self._query_at, overdue = now + _QUERY_SECONDS, defaultdict(list)
        for ticket, sent in list(self._sent.items()):
            if now > sent.heard_at + _SILENCE_SECONDS:
                self._finish(ticket, FrameReply(_NO_ANSWER))
            elif now > sent.heard_at + _QUERY_SECONDS:
                overdue[sent.owner].append(ticket)
        for ticket in [each for each, (at, _) in self._pings.items() if now > at + _QUERY_SECONDS]:
            self._pings.pop(ticket)[1](False)
        for owner, tickets in overdue.items():
            self._bus.send(owner, PendingQuery(tickets))
        recent = now - _REMEMBER_SECONDS
        self._last_ticket = {sender: last for sender, last in self._last_ticket.items() if last[1] > recent}

    # As the owner

    def answer_with(self, submit: Submit) -> None:
        def received(sender: str, message: ForwardedRequest) -> None:
            # Mail can come twice.
            if message.ticket > self._last_ticket.get(sender, (-1, 0.0))[0]:
                self._last_ticket[sender] = message.ticket, self._clock()
                self._pending.add((sender, message.ticket))
                submit(message.request, _RemoteRequester(self._bus, self._pending, sender, message.ticket))

        self._bus.on(ForwardedRequest, received)

    def _queried(self, sender: str, message: PendingQuery) -> None:
        self._bus.send(
            sender, PendingReply({each: (sender, each) in self._pending for each in message.tickets})
        )


class _RemoteRequester(NamedTuple):
    bus: MessageBus
    pending: set[tuple[str, int]]
    sender: str
    ticket: int

    def partial(self, partial: wire.PartialResult) -> None:
        if not self.bus.congested:
            self.bus.send(self.sender, ForwardedReply(self.ticket, partial=partial))

    def reply(self, reply: FrameReply) -> None:
        self.pending.discard((self.sender, self.ticket))
        self.bus.send(self.sender, ForwardedReply(self.ticket, reply))

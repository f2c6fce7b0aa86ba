"""Which of a client's servers a stream goes to: at first, and after a cut or a refusal."""

import asyncio
import itertools
import random
import time
import zlib
from collections.abc import Sequence

from streamproc import errors
from streamproc._client.endpoint import Channel, Endpoint, Target

#: A dial that has had no answer for this long goes on, and the next begins beside it.
PATIENCE_SECONDS = 1.0
#: Dials of one round beyond one for each server, since an address may have several gateways behind it.
_SPARE_DIALS = 3
#: How long a server that failed is asked last.
_SHUN_SECONDS = 10.0
#: How often a stream's own address must say that it is gone, for the same reason.
_LOSSES_TO_BELIEVE = 12


class Endpoints:
    """A client's servers, and what its streams have learnt of them."""

    def __init__(self, servers: Sequence[Endpoint]) -> None:
        self.all = list(servers)
        self._turns = itertools.count(random.randrange(len(servers)))
        self._failed_at: dict[Endpoint, float] = {}

    def order(self, target: Target, steady: bool) -> list[Endpoint]:
        """Streams take turns. A `steady` one goes where any client with the same list would send it."""
        name = f"{target.handler}/{target.stream_id}".encode(errors="replace")
        turn, order = zlib.crc32(name) if steady else next(self._turns), []
        # Second choices take turns too, so that one gateway does not inherit all of another's streams.
        rest = list(self.all)
        while rest:
            turn, place = divmod(turn, len(rest))
            order.append(rest.pop(place))
        return order

    def note(self, server: Endpoint, answers: bool) -> None:
        if answers:
            self._failed_at.pop(server, None)
        else:
            self._failed_at[server] = time.monotonic()

    def shuns(self, server: Endpoint) -> bool:
        return server in self._failed_at and time.monotonic() - self._failed_at[server] < _SHUN_SECONDS


class Failover:
    """One stream's way to a server.

    Gateways with a shared store can all resume a session, and without one only its home can.
    So it tries any gateway, and believes only the home that a session is gone.
    """

    def __init__(self, servers: Endpoints, target: Target, steady: bool) -> None:
        self._servers, self._target = servers, target
        self._order = servers.order(target, steady)
        #: Where the stream was last open, and whether it was on a shared connection.
        self._home: Endpoint | None = None
        self._home_shared = False
        #: Of the latest channel.
        self._server, self._shared = self._order[0], False
        self._forget_search()

    def _forget_search(self) -> None:
        #: The latest word that the stream is gone, as long as it is doubted.
        self.loss: errors.Error | None = None
        self._losses_at_home = 0
        #: The servers that have refused it, or not answered, in this round of asking them all.
        self._asked: set[Endpoint] = set()
        #: Those that cannot resume the session.
        self._ruled_out: set[Endpoint] = set()

    def arrived(self) -> None:
        """The stream is open on the latest channel."""
        self._home, self._home_shared = self._server, self._shared
        self._order.sort(key=lambda server: server is not self._home)
        self._forget_search()

    def start_afresh(self) -> None:
        """The stream has no session to come back to."""
        if self._home is not None:
            self._home = None
            self._forget_search()

    def doubts(self, error: errors.Error, greeted: bool) -> bool:
        """Whether to ask again before taking the latest channel's refusal for the answer."""
        server, unknown = self._server, isinstance(error, errors.UnknownStream)
        lost = unknown or isinstance(error, errors.SessionLost)
        self._asked.add(server)
        if greeted:
            return False
        if self._home is None:
            passing = error.retryable and not isinstance(error, errors.StreamBusy)
            return (passing or lost) and not self._asked.issuperset(self._order)
        if lost:
            self.loss = error
        if server is not self._home:
            # A viewer's stream may yet come here, when its sender does.
            if not (error.retryable or unknown):
                self._ruled_out.add(server)
            return True
        self._losses_at_home += lost
        return lost and self._losses_at_home < _LOSSES_TO_BELIEVE * (1 + self._may_go_back)

    @property
    def _may_go_back(self) -> bool:
        """A proxy that routes by path sends a stream's own connection elsewhere than the shared one."""
        return self._home_shared and (not self._shared or self._losses_at_home > _LOSSES_TO_BELIEVE)

    async def dial(self, share: bool, impatient: bool) -> Channel:
        """One round of the servers. An `impatient` stream takes a loss for true if its home is not there."""
        if self._losses_at_home >= _LOSSES_TO_BELIEVE:
            share = True
        order = [server for server in self._order if server not in self._ruled_out]
        if self._asked.issuperset(order):
            self._asked.clear()
        order.sort(key=lambda server: (server in self._asked, self._servers.shuns(server)))
        if not (impatient and self.loss and self._ruled_out and self._home):
            return await self._first_to_answer(order, share)
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                return await self._first_to_answer([self._home], share)
        except (errors.Unavailable, TimeoutError):
            raise self.loss from None

    async def _first_to_answer(self, order: list[Endpoint], share: bool) -> Channel:
        dials: dict[asyncio.Task[Channel], Endpoint] = {}
        failures: dict[Endpoint, errors.Error] = {}
        try:
            for turn in itertools.count():
                if turn >= len(order) and not dials:
                    break
                if turn < len(order) + _SPARE_DIALS:
                    server = order[turn % len(order)]
                    dials[asyncio.create_task(server.dial(self._target, share))] = server
                done, slow = await asyncio.wait(
                    dials, timeout=PATIENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                for dial in () if done else slow:
                    self._servers.note(dials[dial], answers=False)
                    self._asked.add(dials[dial])
                for dial in done:
                    server = dials.pop(dial)
                    self._servers.note(server, answers=dial.exception() is None)
                    try:
                        channel = dial.result()
                    except errors.Error as error:
                        failures[server] = error
                        self._asked.add(server)
                    else:
                        self._server, self._shared = server, channel.shared
                        return channel
        finally:
            for dial in dials:
                dial.cancel()
                dial.add_done_callback(_discard)
        raise all_failed(list(failures.values()))


def _discard(dial: asyncio.Task[Channel]) -> None:
    if not dial.cancelled() and dial.exception() is None:
        dial.result().abort()


def all_failed(failures: Sequence[errors.Error]) -> errors.Error:
    """One error that names each cause. It is `Unavailable` if any server may yet answer."""
    if len(failures) == 1:
        return failures[0]
    passing = any(isinstance(failure, errors.Unavailable) for failure in failures)
    kind = errors.Unavailable if passing else type(failures[0])
    return kind("; ".join(dict.fromkeys(map(str, failures))))

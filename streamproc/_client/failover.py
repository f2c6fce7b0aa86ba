"""Chooses the endpoint that a stream connects to: at first, and after a cut or a refusal."""

import asyncio
import itertools
import random
import time
import zlib
from collections.abc import Sequence

from streamproc import errors
from streamproc._client.endpoint import Channel, Endpoint, Target

#: If a dial has had no answer for this long, the next endpoint is dialled in parallel.
NEXT_DIAL_SECONDS = 1.0
#: A round has one dial for each endpoint and this many more, since an address may be a load balancer.
_SPARE_DIALS = 3
#: For this long after a failure, an endpoint is tried after the others.
_FAILED_SECONDS = 10.0
#: How often a stream's home must report it lost, since a load balancer may pick the wrong gateway.
_LOSSES_TO_BELIEVE = 12


class Endpoints:
    """A client's endpoints, and which of them have failed recently."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self.all = list(endpoints)
        self._round_robin = itertools.count(random.randrange(len(endpoints)))
        self._failed_at: dict[Endpoint, float] = {}

    def order(self, target: Target, by_hash: bool) -> list[Endpoint]:
        """The order in which a stream tries them: round-robin, or `by_hash` the same for every client."""
        name = f"{target.handler}/{target.stream_id}".encode(errors="replace")
        number, order = zlib.crc32(name) if by_hash else next(self._round_robin), []
        # Second choices are spread too, so that one gateway does not inherit all of another's streams.
        rest = list(self.all)
        while rest:
            number, index = divmod(number, len(rest))
            order.append(rest.pop(index))
        return order

    def note(self, endpoint: Endpoint, answers: bool) -> None:
        if answers:
            self._failed_at.pop(endpoint, None)
        else:
            self._failed_at[endpoint] = time.monotonic()

    def failed_recently(self, endpoint: Endpoint) -> bool:
        return endpoint in self._failed_at and time.monotonic() - self._failed_at[endpoint] < _FAILED_SECONDS


class Failover:
    """Finds an endpoint for one stream. The stream's "home" is the endpoint where it was last attached.

    With a shared store any gateway can resume a session, and without one only its home can. So every
    endpoint is tried, but only the home is believed when it says that the session is gone.
    """

    def __init__(self, endpoints: Endpoints, target: Target, by_hash: bool) -> None:
        self._endpoints, self.target = endpoints, target
        self._order = endpoints.order(target, by_hash)
        #: The home, and whether the stream was on a shared connection there.
        self._home: Endpoint | None = None
        self._home_shared = False
        #: The same for the latest channel.
        self._endpoint, self._shared = self._order[0], False
        self._forget_search()

    def _forget_search(self) -> None:
        #: The latest error that said the stream is gone, while that is not yet believed.
        self.loss: errors.Error | None = None
        self._losses_at_home = 0
        #: The endpoints that have refused the stream, or not answered, in this round of asking them all.
        self._asked: set[Endpoint] = set()
        #: The endpoints that cannot resume the session.
        self._ruled_out: set[Endpoint] = set()

    def note_attached(self) -> None:
        """Make the latest channel's endpoint the home."""
        self._home, self._home_shared = self._endpoint, self._shared
        self._order.sort(key=lambda endpoint: endpoint is not self._home)
        self._forget_search()

    def start_afresh(self) -> None:
        """Forget the home, because the stream has no session to resume."""
        if self._home is not None:
            self._home = None
            self._forget_search()

    def asks_again(self, error: errors.Error, attached: bool) -> bool:
        """Note a refusal on the latest channel. Returns True to dial again, and False to accept it."""
        endpoint, unknown = self._endpoint, isinstance(error, errors.UnknownStream)
        lost = unknown or isinstance(error, errors.SessionLost)
        self._asked.add(endpoint)
        if attached:
            return False
        if self._home is None:
            transient = error.retryable and not isinstance(error, errors.StreamBusy)
            return (transient or lost) and not self._asked.issuperset(self._order)
        if lost:
            self.loss = error
        if endpoint is not self._home:
            # An unknown stream does not rule the endpoint out, because its sender may still move there.
            if not (error.retryable or unknown):
                self._ruled_out.add(endpoint)
            return True
        self._losses_at_home += lost
        return lost and self._losses_at_home < _LOSSES_TO_BELIEVE * (1 + self._may_retry_shared)

    @property
    def _may_retry_shared(self) -> bool:
        """Whether the home gets a second round of tries, on a shared connection as before.

        A proxy that routes by path may send a stream's own connection to a different gateway.
        """
        return self._home_shared and (not self._shared or self._losses_at_home > _LOSSES_TO_BELIEVE)

    async def dial(self, share: bool, prefers_reopen: bool) -> Channel:
        """Try each endpoint once. `prefers_reopen` accepts a reported loss if the home is unreachable."""
        if self._losses_at_home >= _LOSSES_TO_BELIEVE:
            share = True
        order = [endpoint for endpoint in self._order if endpoint not in self._ruled_out]
        if self._asked.issuperset(order):
            self._asked.clear()
        order.sort(key=lambda endpoint: (endpoint in self._asked, self._endpoints.failed_recently(endpoint)))
        if not (prefers_reopen and self.loss and self._ruled_out and self._home):
            return await self._first_to_answer(order, share)
        try:
            async with asyncio.timeout(NEXT_DIAL_SECONDS):
                return await self._first_to_answer([self._home], share)
        except (errors.Unavailable, TimeoutError):
            raise self.loss from None

    async def _first_to_answer(self, order: list[Endpoint], share: bool) -> Channel:
        dials: dict[asyncio.Task[Channel], Endpoint] = {}
        failures: dict[Endpoint, errors.Error] = {}
        try:
            for attempt in itertools.count():
                if attempt >= len(order) and not dials:
                    break
                if attempt < len(order) + _SPARE_DIALS:
                    endpoint = order[attempt % len(order)]
                    dials[asyncio.create_task(endpoint.dial(self.target, share))] = endpoint
                done, slow = await asyncio.wait(
                    dials, timeout=NEXT_DIAL_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                for dial in () if done else slow:
                    self._endpoints.note(dials[dial], answers=False)
                    self._asked.add(dials[dial])
                for dial in done:
                    endpoint = dials.pop(dial)
                    self._endpoints.note(endpoint, answers=dial.exception() is None)
                    try:
                        channel = dial.result()
                    except errors.Error as error:
                        failures[endpoint] = error
                        self._asked.add(endpoint)
                    else:
                        self._endpoint, self._shared = endpoint, channel.shared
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
    """One error that names each cause. It is `Unavailable` if any endpoint may yet answer."""
    if len(failures) == 1:
        return failures[0]
    transient = any(isinstance(failure, errors.Unavailable) for failure in failures)
    kind = errors.Unavailable if transient else type(failures[0])
    return kind("; ".join(dict.fromkeys(map(str, failures))))

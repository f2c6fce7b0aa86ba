"""Keeps one session or viewer connected: dials, notices a dead link, and dials again."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Protocol

from streamproc import errors
from streamproc._backoff import Backoff
from streamproc._client.endpoint import Channel
from streamproc._client.failover import Failover
from streamproc._client.waiting import TaskWaiting
from streamproc._protocol import wire

#: While an answer is due: silence before a ping, and after it before a second link is tried.
_QUIET_SECONDS = 0.2
_ANSWER_SECONDS = 0.3
_MAX_QUIET_SECONDS = 5.0
_IDLE_QUIET_SECONDS = 15.0
#: A link that is only silent is not given up sooner than this, whatever `reconnect_for` says.
_MIN_SILENCE_SECONDS = 40.0
_CLOSE_SECONDS = 1.0
_FIRST_TRIES = 3


class Core(Protocol):
    """The client's side of a protocol, without I/O. `SessionCore` says what each of these means."""

    outgoing: list[bytes | wire.Split]
    attached: bool
    done: bool
    refusal: errors.Error | None
    large: bool

    @property
    def waiting(self) -> bool: ...
    @property
    def resumes(self) -> bool: ...
    @property
    def impatient(self) -> bool: ...
    @property
    def must_move(self) -> bool: ...

    def connected(self, shared: bool) -> None: ...
    def disconnected(self) -> None: ...
    def receive(self, data: bytes | bytearray) -> None: ...
    def end(self) -> None: ...
    def abort(self, reason: errors.Error) -> None: ...
    def give_up(self, error: errors.Error) -> None: ...


class Connector:
    """Every method runs on the event loop. `crowded` says whether the client has other streams."""

    def __init__(
        self,
        core: Core,
        waiting: TaskWaiting,
        route: Failover,
        reconnect_for: float,
        crowded: Callable[[], bool],
        on_finished: Callable[["Connector"], None],
    ) -> None:
        #: The core is done, and the server has been told or cannot be.
        self.finished = False
        self._core, self._waiting, self._route = core, waiting, route
        self._reconnect_for, self._crowded, self._on_finished = reconnect_for, crowded, on_finished
        self._channel: Channel | None = None
        self._dialling: asyncio.Task[None] | None = None
        self._ever_connected = self._attached = False
        self._down_since: float | None = None
        self._tries = self._heard = 0
        self._backoff = Backoff(0.02, 2.0)
        self._silent = self._unanswered = self._closing = 0.0
        self._pinged_at: float | None = None
        #: Doubles each time a silent link is replaced, in case the link was only slow.
        self._patience = 1.0

    def end(self, abort: errors.Error | None = None) -> None:
        if not self._core.done:
            self._core.end() if abort is None else self._core.abort(abort)
            self.flush()

    def flush(self) -> None:
        """Call after any change of the core."""
        core, channel = self._core, self._channel
        messages, core.outgoing = core.outgoing, []
        if channel is not None:
            for message in messages:
                if isinstance(message, bytes):
                    channel.send(message)
                else:
                    channel.send_split(*message)
        if core.done:
            self._stop_dialling()
            if channel is None:
                self._finish()
            else:
                channel.close()
        elif core.large and core.must_move and self._dialling is None:
            self.connect()
        self._waiting.notify()

    def _finish(self) -> None:
        self.finished = True
        self._on_finished(self)

    # The channel

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        core = self._core
        self._unanswered = 0.0
        core.receive(data)
        if core.attached and not self._attached:
            self._attached, self._down_since = True, None
            self._route.arrived()
        if core.refusal is not None and not core.done:
            self._hang_up()
            self.on_closed(clean=False)
        elif core.outgoing or core.done or core.large:
            self.flush()
        else:
            self._waiting.notify()

    def on_writable(self) -> None:
        """The window already bounds what can pile up."""

    def on_closed(self, clean: bool) -> None:
        self._channel = None
        self._stop_dialling()
        self._core.disconnected()
        if not self._core.done:
            self.connect()
        self.flush()

    def _hang_up(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.listener = None
            channel.abort()

    # Dialling

    def connect(self) -> None:
        self._dialling = self._waiting.loop.create_task(self._connect())

    def _stop_dialling(self) -> None:
        if self._dialling is not None:
            self._dialling.cancel()
            self._dialling = None

    async def _connect(self) -> None:
        core, route = self._core, self._route
        if not core.resumes:
            route.start_afresh()
        if self._down_since is None:
            self._down_since, self._tries = time.monotonic(), 0
            self._backoff.reset()
        cause = core.refusal or errors.Unavailable("the connection was cut")
        try:
            while True:
                await self._pause(time.monotonic() - self._down_since, cause)
                try:
                    return self._use(await route.dial(self._crowded() and not core.large, core.impatient))
                except errors.Unavailable as error:
                    # A balancer may have picked a dead gateway, so a quick failure is tried again.
                    quick = self._tries < _FIRST_TRIES and time.monotonic() - self._down_since < 1
                    if not (self._ever_connected or quick):
                        raise
                    cause = error
        except errors.Error as error:
            self._dialling = self._down_since = None
            self._hang_up()
            core.give_up(error)
            self.on_closed(clean=False)

    async def _pause(self, down_for: float, cause: errors.Error) -> None:
        limit = (
            self._reconnect_for if self._channel is None else max(self._reconnect_for, _MIN_SILENCE_SECONDS)
        )
        # Another gateway, or the same address again, is asked at once.
        if isinstance(cause, errors.SessionLost):
            return
        if self._ever_connected and down_for >= limit:
            cause = self._route.loss or cause
            raise type(cause)(f"gave up after {limit:g} s: {cause}")
        if self._tries:
            await asyncio.sleep(self._backoff.next(at_most=0.2 + down_for / 20) * random.uniform(0.5, 1))
        self._tries += 1

    def _use(self, channel: Channel) -> None:
        self._dialling = None
        if self._channel is not None and not self._core.must_move:
            if self._channel.signs_of_life() != self._heard:  # the old link spoke first, so it was only slow
                self._down_since = None
                return channel.abort()
            self._patience = min(2 * self._patience, 64)
        self._hang_up()
        self._channel, self._ever_connected, self._attached = channel, True, False
        self._heard, self._silent, self._pinged_at = channel.signs_of_life(), 0.0, None
        self._core.connected(channel.shared)
        channel.start(self)
        self.flush()

    def watch(self, seconds: float) -> None:
        """Call every `seconds`. A silent link is kept until a new one is up, in case it is only slow."""
        if (channel := self._channel) is None:
            return
        waiting = self._core.waiting
        self._unanswered = self._unanswered + seconds if waiting else 0.0
        if self._core.done:
            self._closing += seconds
            if self._closing > _CLOSE_SECONDS:
                channel.abort()
        elif (heard := channel.signs_of_life()) != self._heard:
            # Patience fades while the link is prompt, and stays for one that has just needed it.
            needed = (
                0.0 if self._pinged_at is None else 2 * (self._silent - self._pinged_at) / _ANSWER_SECONDS
            )
            self._patience = max(1.0, min(needed, self._patience), self._patience * 0.5 ** (seconds / 2))
            self._heard, self._silent, self._pinged_at = heard, 0.0, None
            if self._dialling is not None and not self._core.must_move:
                self._stop_dialling()
                self._down_since = None
        else:
            self._silent += seconds
            self._probe(channel, waiting)

    def _probe(self, channel: Channel, waiting: bool) -> None:
        if self._pinged_at is None:
            # A model that is known to be slow needs fewer pings.
            quiet = min(max(_QUIET_SECONDS, self._unanswered / 4), _MAX_QUIET_SECONDS)
            if self._silent >= (quiet if waiting else _IDLE_QUIET_SECONDS):
                self._pinged_at = self._silent
                channel.ping()
        elif self._dialling is None and self._silent - self._pinged_at >= _ANSWER_SECONDS * self._patience:
            self.connect()

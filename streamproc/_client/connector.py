"""Keeps sessions and viewers connected: dials, notices a dead connection, and dials again."""

import asyncio
import contextlib
import os
import random
import time
from typing import Protocol

from streamproc import errors
from streamproc._backoff import Backoff
from streamproc._client.endpoint import Channel
from streamproc._client.failover import Endpoints, Failover
from streamproc._client.waiting import TaskWaiting
from streamproc._protocol import wire

_CHECK_SECONDS = 0.1
#: The silence after which a ping is sent: the least and most while an answer is due, and while none is.
_QUIET_SECONDS = 0.2
_MAX_QUIET_SECONDS = 5.0
_IDLE_QUIET_SECONDS = 15.0
#: How long a ping may go unanswered before a second connection is dialled.
_ANSWER_SECONDS = 0.3
#: A connection that is open but silent is not given up sooner than this, whatever `reconnect_for` says.
_MIN_SILENCE_SECONDS = 40.0
_CLOSE_SECONDS = 1.0
_FIRST_TRIES = 3


class Core(Protocol):
    """The client's side of a protocol, without I/O. `SessionCore` says what each of these means."""

    outgoing: list[bytes | wire.Split]
    attached: bool
    done: bool
    error: errors.Error | None
    refusal: errors.Error | None
    large: bool

    @property
    def opened(self) -> object: ...
    @property
    def expects_answer(self) -> bool: ...
    @property
    def can_resume(self) -> bool: ...
    @property
    def prefers_reopen(self) -> bool: ...
    @property
    def must_move(self) -> bool: ...
    @property
    def dormant(self) -> bool: ...

    def connected(self, shared: bool) -> None: ...
    def disconnected(self) -> None: ...
    def receive(self, data: bytes | bytearray) -> None: ...
    def end(self) -> None: ...
    def abort(self, reason: errors.Error) -> None: ...
    def give_up(self, error: errors.Error) -> None: ...


class Connector:
    """Drives one core over one channel after another. Every method runs on the event loop."""

    def __init__(self, siblings: "Connectors", core: Core, waiting: TaskWaiting, failover: Failover) -> None:
        #: Whether the core is done and its channel has closed.
        self.finished = False
        self._siblings, self._core, self._waiting, self._failover = siblings, core, waiting, failover
        self._channel: Channel | None = None
        self._dialling: asyncio.Task[None] | None = None
        self._ever_connected = self._attached = False
        self._down_since: float | None = None
        self._tries = self._signs = 0
        self._backoff = Backoff(0.02, 2.0)
        self._silent = self._unanswered = self._closing = 0.0
        self._pinged_at: float | None = None
        #: Multiplies `_ANSWER_SECONDS`. It doubles when a silent channel is replaced, which may have been
        #: only slow.
        self._answer_factor = 1.0

    def end(self, abort: errors.Error | None = None) -> None:
        if not self._core.done:
            self._core.end() if abort is None else self._core.abort(abort)
            self.flush()

    def flush(self) -> None:
        """Send what the core has queued, and wake whoever waits on it. Call this after changing the core."""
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
                self.finished = True
                self._siblings.remove(self)
            else:
                channel.close()
        elif self._dialling is None and (
            core.large and core.must_move if channel else self._ever_connected and not core.dormant
        ):
            self.start_dialling()
        self._waiting.notify()

    # As the channel's `Listener`

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        core = self._core
        self._unanswered = 0.0
        core.receive(data)
        if core.attached and not self._attached:
            self._attached, self._down_since = True, None
            self._failover.note_attached()
        if core.refusal is not None and not core.done:
            self._drop_channel()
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
        if not (self._core.done or self._core.dormant):
            self.start_dialling()
        self.flush()

    def _drop_channel(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.listener = None
            channel.abort()

    # Dialling

    def start_dialling(self) -> None:
        self._dialling = self._waiting.loop.create_task(self._dial())

    def _stop_dialling(self) -> None:
        if self._dialling is not None:
            self._dialling.cancel()
            self._dialling = None

    async def _dial(self) -> None:
        core, failover = self._core, self._failover
        if not core.can_resume:
            failover.start_afresh()
        if self._down_since is None:
            self._down_since, self._tries = time.monotonic(), 0
            self._backoff.reset()
        cause = core.refusal or errors.Unavailable("the connection was cut")
        try:
            while True:
                await self._back_off(time.monotonic() - self._down_since, cause)
                share = len(self._siblings.open) > 1 and not core.large
                try:
                    return self._use(await failover.dial(share, core.prefers_reopen))
                except errors.Unavailable as error:
                    # A balancer may have picked a dead gateway, so a quick failure is tried again.
                    quick = self._tries < _FIRST_TRIES and time.monotonic() - self._down_since < 1
                    if not (self._ever_connected or quick):
                        raise
                    cause = error
        except errors.Error as error:
            self._dialling = self._down_since = None
            self._drop_channel()
            core.give_up(error)
            self.on_closed(clean=False)

    async def _back_off(self, down_for: float, cause: errors.Error) -> None:
        limit = max(self._siblings.reconnect_for, 0 if self._channel is None else _MIN_SILENCE_SECONDS)
        # A reported loss is checked at once, with another gateway or with the same address again.
        # A connection that was closed for idleness is no sign of trouble either.
        if isinstance(cause, errors.SessionLost | errors.Idle):
            return
        if self._ever_connected and down_for >= limit:
            cause = self._failover.loss or cause
            raise type(cause)(f"gave up after {limit:g} s: {cause}")
        if self._tries:
            await asyncio.sleep(self._backoff.next(at_most=0.2 + down_for / 20) * random.uniform(0.5, 1))
        self._tries += 1

    def _use(self, channel: Channel) -> None:
        self._dialling = None
        if self._channel is not None and not self._core.must_move:
            if self._channel.signs_of_life() != self._signs:  # the old channel was only slow
                self._down_since = None
                return channel.abort()
            self._answer_factor = min(2 * self._answer_factor, 64)
        self._drop_channel()
        self._channel, self._ever_connected, self._attached = channel, True, False
        self._signs, self._silent, self._pinged_at = channel.signs_of_life(), 0.0, None
        self._core.connected(channel.shared)
        channel.start(self)
        self.flush()

    def check_liveness(self, seconds: float) -> None:
        """Call every `seconds`. A silent channel is kept until a new one is up, in case it is only slow."""
        if (channel := self._channel) is None:
            return
        expects_answer = self._core.expects_answer
        self._unanswered = self._unanswered + seconds if expects_answer else 0.0
        if self._core.done:
            self._closing += seconds
            if self._closing > _CLOSE_SECONDS:
                channel.abort()
        elif (signs := channel.signs_of_life()) != self._signs:
            # The factor halves every 2 s, but stays high enough to allow twice the last ping's delay.
            needed = (
                0.0 if self._pinged_at is None else 2 * (self._silent - self._pinged_at) / _ANSWER_SECONDS
            )
            self._answer_factor = max(
                1.0, min(needed, self._answer_factor), self._answer_factor * 0.5 ** (seconds / 2)
            )
            self._signs, self._silent, self._pinged_at = signs, 0.0, None
            if self._dialling is not None and not self._core.must_move:
                self._stop_dialling()
                self._down_since = None
        else:
            self._silent += seconds
            self._probe(channel, expects_answer)

    def _probe(self, channel: Channel, expects_answer: bool) -> None:
        if self._pinged_at is None:
            # A model that is known to be slow needs fewer pings.
            quiet = min(max(_QUIET_SECONDS, self._unanswered / 4), _MAX_QUIET_SECONDS)
            if self._silent >= (quiet if expects_answer else _IDLE_QUIET_SECONDS):
                self._pinged_at = self._silent
                channel.ping()
        elif (
            self._dialling is None and self._silent - self._pinged_at >= _ANSWER_SECONDS * self._answer_factor
        ):
            self.start_dialling()


class Connectors:
    """A client's open connectors on one event loop, which are checked by one timer and closed together.

    It refers to nothing that the user holds, so that a dropped client or session is garbage collected.
    """

    def __init__(self, endpoints: Endpoints, reconnect_for: float, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.reconnect_for = loop, reconnect_for
        self.open: dict[Connector, None] = {}
        self.closed = asyncio.Event()
        self._endpoints = endpoints
        self._pid = os.getpid()
        self._timer: asyncio.TimerHandle | None = None
        self._emptied = asyncio.Event()
        self._closing: asyncio.Task[None] | None = None

    def add(self, connector: Connector) -> None:
        """Start the connector, unless it has been started before."""
        if self._closing is not None:
            connector.end(errors.Error("the client is closed"))
        elif not connector.finished and connector not in self.open:
            self.open[connector] = None
            if self._timer is None:
                self._check_liveness()
            connector.start_dialling()

    def remove(self, connector: Connector) -> None:
        self.open.pop(connector, None)
        if self._closing is not None and not self.open:
            self._emptied.set()

    def _check_liveness(self) -> None:
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check_liveness) if self.open else None
        for connector in list(self.open):
            connector.check_liveness(_CHECK_SECONDS)

    def close(self, abort: bool = False) -> asyncio.Task[None]:
        self._closing = self._closing or self.loop.create_task(self._close())
        for connector in list(self.open):
            connector.end(errors.Cancelled("the session was aborted") if abort else None)
        return self._closing

    async def _close(self) -> None:
        try:
            if self.open:
                await self._emptied.wait()
            for endpoint in self._endpoints.all:
                await endpoint.close()
        finally:
            self.closed.set()

    def close_soon(self) -> None:
        """Safe on any thread at any time, so that the client's finalizer may call it."""
        if os.getpid() == self._pid and self._closing is None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self.close)

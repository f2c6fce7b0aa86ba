"""Clients that share connections, through the real `ClientMultiplexer` and `ServerMultiplexer`."""

import math
from collections import deque
from types import SimpleNamespace

from streamproc._client.endpoint import Target
from streamproc._client.multiplex import ClientMultiplexer
from streamproc._engine import multiplex
from streamproc._protocol import wire
from streamproc._protocol.multiplex import from_server
from streamproc._router.record import Caller
from tests.simulation.client import BACKOFF_SECONDS, Client

#: No message of the simulation is longer, and no channel is sent more than this many at once.
MESSAGE_BYTES, BURST = 600, 3
SWEEP_SECONDS = 10


class SharedSocket:
    """A shared connection. To the world it is a `Link`, and to the multiplexers a socket."""

    history = ()

    def __init__(self, world):
        self.world = world
        self.to_server, self.to_client, self._soon = deque(), deque(), deque()
        self.capacity = world.random.choice([1, 2, math.inf])
        self.writable = self.client_is_on = self.server_is_on = True
        self.uplink_stalled = self.downlink_stalled = self.was_cut = self.answered = self._woken = False
        self._sweep_at = world.now + SWEEP_SECONDS
        self.server_end = multiplex.ServerMultiplexer(world.server.port, Caller(), self, self._wake)
        self.client_end = ClientMultiplexer(self._soon.append, lambda shares: setattr(self, "answered", True))
        self.client_end.connect(
            SimpleNamespace(
                start=lambda listener: None,
                send=self.to_server.append,
                close=lambda: None,
                abort=lambda: setattr(self, "client_is_on", False),
            )
        )
        self.server_end.greet()

    def _wake(self):
        self._woken = True

    def send(self, data):
        self.to_client.append(data)
        self.writable = len(self.to_client) < self.capacity
        if len({number for number, _ in from_server(data)}) > 1:
            self.world.reach("one message served several streams")

    def close(self):
        raise AssertionError("a stream's trouble ended the shared connection")

    def moves(self):
        if self.server_is_on:
            self._check_bounds()
            if self._woken:
                yield self._flush
            if self.world.now >= self._sweep_at:
                yield self._sweep
            if self.to_server and not self.uplink_stalled:
                yield lambda: self.server_end.receive(self.to_server.popleft())
            if not (self.client_is_on or self.uplink_stalled) and (self.was_cut or not self.to_server):
                yield self.drop_server_end
        if self.client_is_on:
            if self._soon:
                yield lambda: self._soon.popleft()()
            if not self.downlink_stalled and (self.to_client or not self.server_is_on):
                yield self._client_reads if self.to_client else self.drop_client_end

    def _flush(self):
        self._woken = False
        self.server_end.flush()

    def _sweep(self):
        self._sweep_at = self.world.now + SWEEP_SECONDS
        self.server_end.sweep()

    def _client_reads(self):
        self.client_end.on_message(self.to_client.popleft(), False)
        if not (self.writable or self.to_client) and self.server_is_on:
            self.writable = self._woken = True

    def drop_client_end(self):
        if len(self.client_end._users) > 1:
            self.world.reach("a cut took several streams")
        self.client_is_on = False
        self.client_end.on_closed(False)

    def drop_server_end(self):
        self.server_is_on = False
        for _ in range(self.world.random.randint(0, len(self.to_client))):
            self.to_client.pop()
        self.server_end.detach()

    def _check_bounds(self):
        for channel in self.server_end._channels.values():
            assert channel._held_bytes < multiplex.CREDIT_BYTES + MESSAGE_BYTES, "a channel holds too much"
            if channel._held:
                self.world.reach("a channel was held back")
            if not channel.writable:
                self.world.reach("a channel used up its share")
        shares = self.server_end._outbox._shares.values()
        assert max(shares, default=0) < multiplex.SHARE_BYTES + BURST * MESSAGE_BYTES, "a share is too large"


class SharingClient(Client):
    """It shares, until at some point it counts as large and moves to a `Link` of its own."""

    channel = None

    def moves(self):
        if self.channel is None or self.channel.listener is not None:
            yield from super().moves()
            if self.core.must_move and not self.dead:
                yield self._move
        elif not self.done and self.link.answered:
            yield self._start

    def _dial(self):
        if self.core.large:
            return super()._dial()
        sockets = [link for link in self.world.links if isinstance(link, SharedSocket) and link.client_is_on]
        if not sockets:
            self.world.links.append(SharedSocket(self.world))
        self.link = sockets[0] if sockets else self.world.links[-1]
        self.channel = self.link.client_end.channel(Target("ledger", self.id))

    def _start(self):
        self.core.connected(shared=True)
        self.channel.start(self)
        self._flush()

    def die(self):
        channel, self.link = self.channel, self.link if self.channel is None else None
        super().die()
        if channel is not None:
            channel.abort()

    def _move(self):
        self.world.reach("a stream moved to its own connection")
        self.channel.abort()

    def _submit(self):
        self.core.large |= self.world.random.random() < 0.01
        super()._submit()

    def _flush(self):
        if (channel := self.channel) is None:
            return super()._flush()
        messages, self.core.outgoing = self.core.outgoing, []
        for message in messages if channel.listener else ():
            channel.send(message)
        if channel._queue:
            self.world.reach("a channel waited for credit")
        if self.core.done:
            channel.close()

    def on_message(self, data, text):
        if self.core.done:
            return
        self.core.receive(data)
        message = wire.from_server(data)
        if self.world.code_lost_recovery and "new code is not recoverable" in getattr(message, "message", ""):
            self.world.excuse(self.id, "session_lost")
        if self.world.code_has_changed and "cannot be replayed through" in getattr(message, "message", ""):
            self.world.excuse(self.id, "session_lost")
        self._check()
        if self.core.refusal is None:
            return self._flush()
        self._dial_at = self.world.now + (self.core.refusal.retry_after or BACKOFF_SECONDS)
        self.channel.abort()

    def on_closed(self, clean):
        self.channel = None
        self.disconnected()

"""The client's end of a shared connection: many channels, and many messages in each write. No I/O."""

import itertools
from collections import deque
from collections.abc import Callable

from streamproc import errors
from streamproc._client.endpoint import Channel, Target
from streamproc._protocol import multiplex, wire
from streamproc._protocol.multiplex import BATCH_BYTES, CONNECTION, ENTRY_BYTES
from streamproc._websocket import Listener

#: The streams' messages are sent in about this many lists. In a single list they would all move together,
#: and only one of client, gateway and worker would have work at a time.
_GROUPS = 4
#: Fewer messages than this are not worth a write of their own.
_MIN_GROUP = 8


class ClientMultiplexer:
    """It is its socket's `Listener`, and closes the socket when the last channel has left.

    `soon` runs a function on the loop's next pass. `on_answer` is told whether the server has greeted it.
    """

    def __init__(
        self, soon: Callable[[Callable[[], None]], object], on_answer: Callable[[bool], None]
    ) -> None:
        self.closed = False
        self._soon, self._on_answer = soon, on_answer
        self._socket: Channel | None = None
        #: What each channel may send before it hears from the server; None before the greeting.
        self._credit: int | None = None
        self._numbers = itertools.count(CONNECTION + 1)
        self._channels: dict[int, ClientChannel] = {}
        #: Channels that have been handed out and not ended, whether or not they have a number yet.
        self._users: dict[ClientChannel, None] = {}
        self._entries: list[multiplex.FromClient] = []
        self._bytes = 0
        self._group = _MIN_GROUP
        self._pinged_at: int | None = None

    def connect(self, socket: Channel) -> None:
        self._socket = socket
        socket.start(self)

    def channel(self, target: Target) -> "ClientChannel":
        channel = ClientChannel(self, target)
        self._users[channel] = None
        return channel

    # For its channels

    def signs_of_life(self) -> int:
        return self._socket.signs_of_life() if self._socket else 0

    def ping(self) -> None:
        """All channels share one ping: no other is sent until something arrives."""
        if self._socket is not None and self._pinged_at != self._socket.signs_of_life():
            self._pinged_at = self._socket.signs_of_life()
            self._socket.ping()

    def join(self, channel: "ClientChannel", join: multiplex.Join) -> tuple[int, int]:
        """Returns the channel's number and its credit."""
        number = next(self._numbers)
        self._channels[number] = channel
        self._group = min(max(_MIN_GROUP, len(self._channels) // _GROUPS), multiplex.MAX_ENTRIES)
        self.add(number, join, len(join.open) + len(join.handler) + 4 * len(join.stream_id))
        return number, self._credit or 0

    def add(self, number: int, message: bytes | multiplex.Join | multiplex.Leave, size: int) -> None:
        entries = self._entries
        entries.append((number, message))
        self._bytes += size
        if len(entries) >= self._group or self._bytes >= BATCH_BYTES:
            self.flush()
        elif len(entries) == 1:
            self._soon(self.flush)

    def flush(self) -> None:
        entries, self._entries, self._bytes = self._entries, [], 0
        if entries and self._socket is not None:
            self._socket.send(wire.encode(entries))

    def remove(self, channel: "ClientChannel", number: int | None) -> None:
        self._users.pop(channel, None)
        self._channels.pop(number or CONNECTION, None)
        if not self._users:
            self._hang_up()

    def _hang_up(self) -> None:
        socket, self._socket = self._socket, None
        if socket is not None:
            socket.listener = None
            socket.close()
            socket.abort()
        self.on_closed(False)

    # For the socket

    def on_message(self, data: bytes | bytearray, text: bool) -> None:
        try:
            entries = multiplex.from_server(data)
        except errors.BadMessage:
            return self._hang_up()
        channels = self._channels
        for number, message in entries:
            if (channel := channels.get(number)) is not None:
                if isinstance(message, bytes):
                    if channel.listener is not None:
                        channel.listener.on_message(message, False)
                elif isinstance(message, multiplex.Credit):
                    channel.grant(message.bytes)
                else:
                    channel.end()
            elif number == CONNECTION:
                if not isinstance(message, multiplex.Credit) or self._credit is not None:
                    return self._hang_up()
                self._credit = message.bytes
                self._on_answer(True)

    def on_writable(self) -> None:
        """Credit already bounds what can pile up."""

    def on_closed(self, clean: bool) -> None:
        if self.closed:
            return
        self.closed, self._socket = True, None
        if self._credit is None:
            self._on_answer(False)
        for channel in list(self._users):
            channel.end()


class ClientChannel:
    """One stream's `Channel` on a shared connection."""

    shared = True

    def __init__(self, multiplexer: ClientMultiplexer, target: Target) -> None:
        self.listener: Listener | None = None
        self.signs_of_life, self.ping = multiplexer.signs_of_life, multiplexer.ping
        self._multiplexer, self._target = multiplexer, target
        #: None until the channel's first message is sent.
        self._number: int | None = None
        self._credit = 0
        #: Messages that wait for credit.
        self._queue: deque[bytes] = deque()
        self._closing = self._ended = False

    def start(self, listener: Listener) -> None:
        self.listener = listener
        if self._ended:
            self.end()

    def send(self, data: bytes) -> None:
        if self._ended or self._closing:
            return
        if self._number is None:
            join = multiplex.Join(self._target.handler, self._target.stream_id, data)
            self._number, credit = self._multiplexer.join(self, join)
            self._credit = credit - len(data) - ENTRY_BYTES
        elif self._credit > 0:
            self._credit -= len(data) + ENTRY_BYTES
            self._multiplexer.add(self._number, data, len(data))
        else:
            self._queue.append(data)

    def send_split(self, head: bytes, rest: memoryview) -> None:
        self.send(head + rest)

    def grant(self, credit: int) -> None:
        self._credit += credit
        if self._queue:
            closing, self._closing = self._closing, False
            while self._queue and self._credit > 0:
                self.send(self._queue.popleft())
            if closing:
                self.close()

    def close(self) -> None:
        """Leave after the queued messages. The listener is told once the server has confirmed that."""
        if self._closing or self._ended:
            return
        self._closing = True
        if self._number is None:
            self.end()
        elif not self._queue:
            self._multiplexer.add(self._number, multiplex.Leave(clean=True), 0)

    def abort(self) -> None:
        if self._number is not None and not self._ended:
            self._multiplexer.add(self._number, multiplex.Leave(), 0)
            self._multiplexer.flush()
        self.end()

    def end(self) -> None:
        self._ended = True
        self._queue.clear()
        self._multiplexer.remove(self, self._number)
        listener, self.listener = self.listener, None
        if listener is not None:
            listener.on_closed(False)

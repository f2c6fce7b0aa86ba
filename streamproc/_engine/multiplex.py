"""The server's end of a shared connection: each channel is one peer of the port. No I/O.

The socket is never paused for one stream's sake. Instead each channel has a bounded share of what
waits, in either direction.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from streamproc import errors
from streamproc._engine.port import Port
from streamproc._protocol import multiplex, wire
from streamproc._protocol.multiplex import BATCH_BYTES, CONNECTION, ENTRY_BYTES
from streamproc._router.record import Caller

#: What a channel may have sent that its stream has not taken.
CREDIT_BYTES = 2**18
#: What a channel may have waiting for a client that is slow to read, before it stops being writable.
SHARE_BYTES = 2**16
#: Channels that have ended and not left, past which a new one displaces the oldest.
MAX_LINGERING = 64


class MultiplexedSocket(Protocol):
    @property
    def writable(self) -> bool: ...

    def send(self, data: bytes) -> None: ...
    def close(self) -> None: ...


class _SendBuffer:
    """Gathers the entries of one turn of the loop into one message."""

    def __init__(self, socket: MultiplexedSocket, wake: Callable[[], None]) -> None:
        self._socket, self._wake = socket, wake
        self._entries: list[multiplex.FromServer] = []
        self._bytes = 0
        #: By channel, the bytes that it has added since the list was full and the socket stopped taking data.
        self._shares: dict[int, int] = {}

    def add(self, number: int, message: bytes) -> bool:
        """False if the channel has used up its share."""
        if not self._entries:
            self._wake()
        self._entries.append((number, message))
        self._bytes += len(message)
        if self._bytes < BATCH_BYTES:
            return True
        if self._socket.writable:
            self.send()
            return True
        self._shares[number] = self._shares.get(number, 0) + len(message) + ENTRY_BYTES
        return self._shares[number] < SHARE_BYTES

    def add_control(self, number: int, message: multiplex.Credit | multiplex.Leave) -> None:
        if not self._entries:
            self._wake()
        self._entries.append((number, message))

    def send(self) -> None:
        if self._entries:
            entries, self._entries, self._bytes, self._shares = self._entries, [], 0, {}
            self._socket.send(wire.encode(entries))


class _ServerChannel:
    """The port's `Peer`. `attend` asks the multiplexer to call `catch_up` soon."""

    def __init__(
        self,
        number: int,
        outbox: _SendBuffer,
        attend: Callable[["_ServerChannel"], None],
        on_ended: Callable[[int], None],
        port: Port,
        caller: Caller,
        join: multiplex.Join,
    ) -> None:
        self.connection = port.connect(self, caller, join.handler, join.stream_id)
        self._number, self._outbox, self._attend, self._on_ended = number, outbox, attend, on_ended
        self._max_bytes = port.limits.max_message_bytes
        self.writable = self._reading = True
        #: What came while the stream was past its window.
        self._held: deque[bytes] = deque()
        self._held_bytes = 0
        #: The bytes that the stream has taken since the channel was last given credit.
        self._taken_bytes = 0

    def receive(self, data: bytes) -> None:
        if len(data) > self._max_bytes:
            reason = f"a message is over the limit of {self._max_bytes} bytes (--max-message-bytes)"
            self.connection.fail(errors.TooLarge(reason))
        elif self._reading and not self._held:
            self._take(data)
        elif self._held_bytes >= CREDIT_BYTES:
            self.connection.fail(errors.BadMessage("the channel has sent past its window and its credit"))
        else:
            self._held.append(data)
            self._held_bytes += len(data) + ENTRY_BYTES

    def _take(self, data: bytes) -> None:
        self._taken_bytes += len(data) + ENTRY_BYTES
        if self._taken_bytes >= CREDIT_BYTES // 2:
            self._outbox.add_control(self._number, multiplex.Credit(self._taken_bytes))
            self._taken_bytes = 0
        self.connection.receive(data)

    def catch_up(self) -> None:
        self.writable = True
        self.connection.deliver()
        while self._reading and self._held:
            data = self._held.popleft()
            self._held_bytes -= len(data) + ENTRY_BYTES
            self._take(data)

    def detach(self, clean: bool) -> None:
        self._held.clear()
        self.connection.detach(clean)

    # For the port

    def send(self, message: wire.ServerMessage) -> None:
        if not self._outbox.add(self._number, wire.encode(message)):
            self.writable = False
            self._attend(self)

    def set_reading(self, reading: bool) -> None:
        self._reading = reading
        if reading and self._held:
            self._attend(self)

    def close(self) -> None:
        self._held.clear()
        self._reading = True
        self._on_ended(self._number)


class ServerMultiplexer:
    """`wake` asks for a call of `flush` soon. Call that too when the socket becomes writable."""

    def __init__(
        self, port: Port, caller: Caller, socket: MultiplexedSocket, wake: Callable[[], None]
    ) -> None:
        self._port, self._caller, self._socket, self._wake = port, caller, socket, wake
        self._outbox = _SendBuffer(socket, wake)
        self._channels: dict[int, _ServerChannel] = {}
        self._behind: dict[_ServerChannel, None] = {}
        #: Channels whose `leave` is awaited, oldest first, and whether each has seen a sweep.
        self._lingering: dict[int, bool] = {}
        self._last_number = CONNECTION
        self._failed = False

    @property
    def has_stream(self) -> bool:
        return len(self._channels) > len(self._lingering)

    def greet(self) -> None:
        self._outbox.add_control(CONNECTION, multiplex.Credit(CREDIT_BYTES))

    def receive(self, data: bytes | bytearray) -> None:
        if self._failed:
            return
        try:
            for number, message in multiplex.from_client(data):
                if isinstance(message, bytes):
                    # A channel that has just been refused may still have messages on their way.
                    if (channel := self._channels.get(number)) is not None:
                        channel.receive(message)
                elif isinstance(message, multiplex.Join):
                    self._join(number, message)
                else:
                    self._drop(number, message.clean)
                    self._outbox.add_control(number, message)
        except errors.BadMessage as error:
            self.fail(error)

    def _join(self, number: int, join: multiplex.Join) -> None:
        if number <= self._last_number:
            raise errors.BadMessage(f"channel {number} joins after {self._last_number}; numbers must rise")
        self._last_number = number
        if len(self._lingering) >= MAX_LINGERING:
            self._drop(next(iter(self._lingering)), clean=False)
        channel = _ServerChannel(
            number, self._outbox, self._attend, self._note_ended, self._port, self._caller, join
        )
        self._channels[number] = channel
        channel.receive(join.open)
        if not channel.connection.is_open:
            # This does nothing if the `open` has been refused already.
            channel.connection.fail(errors.BadMessage("the first message must be open"))

    def _note_ended(self, number: int) -> None:
        self._lingering[number] = False

    def _drop(self, number: int, clean: bool) -> None:
        if (channel := self._channels.pop(number, None)) is not None:
            self._behind.pop(channel, None)
            channel.detach(clean)
            self._lingering.pop(number, None)

    def _attend(self, channel: _ServerChannel) -> None:
        self._behind[channel] = None
        self._wake()

    def flush(self) -> None:
        """Each channel that was held back gets one more share, so a heavy one cannot crowd the rest out."""
        if self._socket.writable:
            self._outbox.send()
            behind, self._behind = self._behind, {}
            for channel in behind:
                channel.catch_up()

    def sweep(self) -> None:
        """Call every few seconds. It lets go of the channels that ended a while ago, and did not leave."""
        for number in [number for number, swept in self._lingering.items() if swept]:
            self._drop(number, clean=False)
        self._lingering = dict.fromkeys(self._lingering, True)

    def fail(self, error: errors.Error) -> None:
        """End the whole connection. Its sessions stay, for a resume."""
        self._failed = True
        last = wire.failure(error)
        self._outbox.add(CONNECTION, wire.encode(last))
        self._outbox.send()
        self.detach()
        self._socket.close()

    def detach(self) -> None:
        """The client is gone."""
        for number in list(self._channels):
            self._drop(number, clean=False)

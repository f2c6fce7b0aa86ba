"""One connection: two ordered queues, and two ends that each learn of a cut in their own time."""

from collections import deque

from streamproc._protocol import wire
from streamproc._router.record import Caller


class Link:
    """To the port it is a `Peer`."""

    def __init__(self, world, client, capacity):
        self.world = world
        self.client = client
        self.server = world.choose_server(client)
        self.connection = self.server.port.connect(self, Caller(), "ledger", client.id)
        self.to_server, self.to_client = deque(), deque()
        #: What the server has read since `open`, any of which may come again.
        self.history = []
        self.capacity = capacity
        self.writable = self.reading = True
        self.client_is_on = self.server_is_on = True
        #: The server has sent its last message.
        self.closed = False
        #: Nothing moves in this direction for now.
        self.uplink_stalled = self.downlink_stalled = False
        self.was_cut = False

    def send(self, message):
        self.to_client.append(wire.encode(message))
        if len(self.to_client) >= self.capacity:
            self.writable = False
            self.world.reach("a peer was not writable")
        if isinstance(message, wire.Failure) and message.seq is None:
            self.world.reach(f"a connection ended with {message.code}")

    def set_reading(self, reading):
        self.reading = reading
        if not reading:
            self.world.reach("the server stopped reading")

    def close(self):
        self.closed = self.reading = True

    def moves(self):
        if self.server_is_on and not self.uplink_stalled and not self.server.frozen:
            if self.to_server and self.reading:
                yield self._server_reads
            if not self.client_is_on and (self.was_cut or not self.to_server or not self.reading):
                yield self.drop_server_end
        if self.client_is_on and not self.downlink_stalled:
            if self.to_client:
                yield self._client_reads
            elif self.closed or not self.server_is_on:
                yield self.drop_client_end

    def drop_client_end(self):
        self.client_is_on = False
        self.client.disconnected()

    def drop_server_end(self):
        """What the client has not read yet may be lost."""
        self.server_is_on = False
        clean = self.closed and not self.client_is_on and not self.to_client and not self.was_cut
        for _ in range(self.world.random.randint(0, len(self.to_client))):
            if isinstance(wire.from_server(self.to_client.pop()), wire.Closed):
                self.world.reach("the final result was lost in a cut")
        self.connection.detach(clean)

    def _server_reads(self):
        self.history.append(data := self.to_server.popleft())
        self.connection.receive(data)

    def _client_reads(self):
        self.client.receive(self.to_client.popleft())
        if not self.server.frozen:
            self.note_room()

    def note_room(self):
        if not self.writable and not self.to_client and self.server_is_on:
            self.writable = True
            self.connection.deliver()

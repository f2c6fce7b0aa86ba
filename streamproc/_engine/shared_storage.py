"""Postgres on the event loop, with a connection each for writes, for claims, and for gateways' messages."""

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from streamproc._engine.cluster.cluster import Cluster
from streamproc._engine.storage import TICK_SECONDS
from streamproc._engine.stores.backend import StoreError
from streamproc._engine.stores.call_queue import ThreadCallQueue
from streamproc._engine.stores.postgres import schema
from streamproc._engine.stores.postgres.connection import PostgresConnection, failure
from streamproc._engine.stores.postgres.table import PostgresTable
from streamproc._engine.stores.signing import Signer
from streamproc._engine.stores.writer import StoreWriter
from streamproc._protocol import wire
from streamproc._router.router import Router

#: When a running statement is reported as slow, and when its connection is cut.
_SLOW_SECONDS, _HUNG_SECONDS = 2.0, 30.0
#: How long a server that stops waits for each of its last steps.
_CLOSE_SECONDS = 3.0


class SharedStorage:
    """Blocks until the database has answered, and raises `SetupError` if it does not."""

    def __init__(self, parameters: dict[str, Any], signer: Signer) -> None:
        self._id = secrets.token_hex(6)
        self._connections = writes, claims = PostgresConnection(parameters), PostgresConnection(parameters)
        self._listener = PostgresConnection(parameters)
        schema.set_up(claims)
        self._writes = ThreadCallQueue(PostgresTable(writes, signer, self._id))
        self._claims = ThreadCallQueue(PostgresTable(claims, signer, self._id))
        self.writer = StoreWriter(self._writes, time.monotonic, shared=True)
        #: The statements that were running at the last tick, and for how long.
        self._running: dict[object, float] = {}
        self._closed = threading.Event()

    def attach(self, router: Router, summarise: Callable[[], dict[str, Any]]) -> Cluster:
        self._cluster = Cluster(self._id, router, self._claims, self.writer, time.monotonic, summarise)
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._listen, args=[loop], name="store-mail", daemon=True).start()
        return self._cluster

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        """This only saves time, since messages are also collected at each renewal of the lease."""
        with contextlib.closing(self._listener), contextlib.suppress(RuntimeError):  # the loop has ended
            while not self._closed.is_set():
                try:
                    if self._listener.listen(f"streamproc_{self._id}", 1.0):
                        loop.call_soon_threadsafe(self._cluster.bus.collect)
                except StoreError:
                    self._closed.wait(1.0)

    def tick(self) -> None:
        self._time_statements()
        self._cluster.tick()

    def _time_statements(self) -> None:
        # Counted in ticks, so that a stall of this process is not taken for one of the database.
        before, self._running = self._running, {}
        for connection in self._connections:
            if (statement := connection.waiting_on) is not None:
                self._running[statement] = seconds = before.get(statement, 0.0) + TICK_SECONDS
                if seconds > _HUNG_SECONDS:
                    connection.cut()
        if (longest := max(self._running.values(), default=0.0)) > _SLOW_SECONDS:
            self._cluster.health.report("waits", failure("slow", f"no answer for {longest:.0f} s"), longest)
        else:
            self._cluster.health.clear("waits")

    async def close(self) -> None:
        self._cluster.relay.send_away(wire.error("shutting_down", "the server is stopping"))
        deadline = time.monotonic() + _CLOSE_SECONDS
        while not self.writer.settled and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        self._closed.set()
        await asyncio.gather(
            self._writes.finish(lambda table: table.connection.close(), _CLOSE_SECONDS),
            self._claims.finish(_leave, _CLOSE_SECONDS),
        )


def _leave(table: PostgresTable) -> None:
    with contextlib.closing(table.connection):
        table.leave()

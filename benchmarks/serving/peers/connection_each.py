"""streamproc with the yardstick's client: bare `websockets`, and a connection for each stream."""

import contextlib
import itertools
from collections.abc import AsyncIterator

from msgspec import Raw
from websockets.asyncio.client import ClientConnection, connect

import streamproc
from benchmarks.serving.peers import streamproc as server
from benchmarks.serving.peers.yardstick import SOCKET
from streamproc._bench.load import Call
from streamproc._bench.models import Array
from streamproc._protocol import codec, wire

TITLE = "streamproc, a connection each"
REQUIREMENTS, ENVIRONMENT, command = server.REQUIREMENTS, server.ENVIRONMENT, server.command


@contextlib.asynccontextmanager
async def streams(workload: str, port: int, count: int) -> AsyncIterator[list[Call]]:
    def caller(socket: ClientConnection) -> Call:
        numbers = itertools.count()

        async def call(frame: Array) -> Array:
            seq = next(numbers)
            await socket.send(wire.encode(wire.Frame(seq, Raw(codec.encode(frame)), ack=seq)))
            return codec.decode(wire.from_server(await socket.recv()).data)

        return call

    url, calls = f"ws://127.0.0.1:{port}", []
    async with contextlib.AsyncExitStack() as stack:
        async with streamproc.connect_async(url) as client:
            await (await client.session(workload)).close()  # waits for the worker
        for number in range(count):
            address = f"{url}/v1/streams/{workload}/{count}-{number}"
            socket = await stack.enter_async_context(connect(address, proxy=None, **SOCKET))
            await socket.send(wire.encode(wire.Open()))
            assert isinstance(wire.from_server(await socket.recv()), wire.Opened)
            calls.append(caller(socket))
        yield calls

"""The least that a batching server on `websockets` can do: one process, raw bytes, no guarantees.

It has no message format, log, snapshot, window or worker process, and one bad frame stops it.
Whatever one turn of the event loop has read is a batch.
"""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from websockets.asyncio.client import ClientConnection, connect
from websockets.asyncio.server import ServerConnection, broadcast, serve

from benchmarks.serving.peers import KEEP_LARGE_BUFFERS
from streamproc._bench.load import Call
from streamproc._bench.models import GRU_WIDTH, IMAGE_SHAPE, Array, FramesModel, GruModel

TITLE = "Yardstick"
REQUIREMENTS: list[str] = []
ENVIRONMENT = KEEP_LARGE_BUFFERS

SOCKET: dict[str, Any] = {"compression": None, "max_size": None, "ping_interval": None}
# The model, the frame's dtype and shape, and the reply's dtype.
WORKLOADS: dict[str, tuple[Any, Any, tuple[int, ...], Any]] = {
    "gru": (GruModel, np.float32, (GRU_WIDTH,), np.float32),
    "frames": (FramesModel, np.uint8, IMAGE_SHAPE, np.int64),
}


def command(workload: str, port: int, folder: Path) -> list[str]:
    return [sys.executable, "-m", __name__, workload, str(port)]


@contextlib.asynccontextmanager
async def streams(workload: str, port: int, count: int) -> AsyncIterator[list[Call]]:
    reply_dtype = WORKLOADS[workload][3]

    def caller(socket: ClientConnection) -> Call:
        async def call(frame: Array) -> Array:
            await socket.send(frame.data.cast("B"))
            return np.frombuffer(await socket.recv(decode=False), reply_dtype)

        return call

    async with contextlib.AsyncExitStack() as stack:
        url = f"ws://127.0.0.1:{port}"
        yield [
            caller(await stack.enter_async_context(connect(url, proxy=None, **SOCKET))) for _ in range(count)
        ]


async def run_server(workload: str, port: int) -> None:
    model_class, dtype, shape, _ = WORKLOADS[workload]
    model = model_class()
    loop = asyncio.get_running_loop()
    states: dict[ServerConnection, Array] = {}
    waiting: list[tuple[ServerConnection, Array]] = []

    def run_batch() -> None:
        replies = model.step([(frame, states[socket]) for socket, frame in waiting])
        for (socket, _), reply in zip(waiting, replies, strict=True):
            states[socket] = reply
            # The only send that does not have to be awaited.
            broadcast([socket], reply.tobytes())
        waiting.clear()

    async def read(socket: ServerConnection) -> None:
        states[socket] = model.first_state()
        async for message in socket:
            if not waiting:
                loop.call_soon(run_batch)
            waiting.append((socket, np.ndarray(shape, dtype, message)))  # type: ignore[arg-type]

    async with serve(read, "127.0.0.1", port, **SOCKET) as server:
        await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(run_server(sys.argv[1], int(sys.argv[2])))

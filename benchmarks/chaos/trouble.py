"""What a client with a key of its own does to the server: fatal frames, and as much work as it may send."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import streamproc

#: Each gets `worker_crashed`.
FATAL = {
    "frames that crash": {"crash": "process"},
    "frames that crash a batch": {"crash": "batch"},
    "frames that hang a thread": {"hang": "thread"},
    "frames that hang the loop": {"hang": "process"},
}
FATAL_IN_DECODE = {
    "frames that crash decode": {"crash": "decode"},
    "frames that hang decode": {"hang": "decode"},
}
#: How many streams keep their windows full, and of what.
GREEDY = {
    "a greedy key: 200 streams, 50 ms of Python a frame": (200, {"spin": 0.05}),
    "a greedy key: 2 streams, 300 ms of Python a frame": (2, {"spin": 0.3}),
    "a greedy key: 20 streams, 20,000 items a frame": (20, {"items": 20_000}),
    "a greedy key: 200 streams, 1 s on a thread a frame": (200, {"thread": 1.0}),
    "a greedy key: 2 streams, 20 MB of partials a frame": (2, {"partials": 200}),
}
GREEDY_IN_DECODE = {"a greedy key: 50 streams, 0.5 s of decoding a frame": (50, {"decode": 0.5})}
_IN_FLIGHT = 4


async def send_fatal(client: streamproc.AsyncClient, frame: dict[str, str]) -> None:
    with contextlib.suppress(streamproc.WorkerCrashed):
        await client.call("tally", frame)
        raise SystemExit(f"the frame {frame} got a result")


@contextlib.asynccontextmanager
async def greed(client: streamproc.AsyncClient, streams: int, frame: dict[str, Any]) -> AsyncIterator[None]:
    async def flood() -> None:
        async with client.session("tally") as session:  # leaving it by a cancel aborts it
            futures = [await session.submit(frame) for _ in range(_IN_FLIGHT)]
            while True:
                await futures.pop(0)
                futures.append(await session.submit(frame))

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(flood()) for _ in range(streams)]
        yield
        for task in tasks:
            task.cancel()

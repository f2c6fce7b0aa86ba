"""What sleeping sessions cost a server, beside the same server with none, and how fast one wakes. Linux only.

python -m benchmarks.sleep [--sessions 100000] [--postgres]
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from typing import Any

import streamproc
from benchmarks import processes
from benchmarks.postgres import Postgres
from streamproc._children import STATE_SECRET, server_environment

AT_ONCE, WAKES, STARTS = 64, 200, 3
CONVERSATIONS, CONVERSATION_BYTES = 200, 5_000_000


class Memory(streamproc.Handler):
    """A frame says how many random bytes to add to the state."""

    sleep_seconds = 0.5

    def open(self) -> bytes:
        return b""

    async def process(self, stream: streamproc.Stream, frame: int) -> int:
        stream.state += os.urandom(frame)
        return len(stream.state)


@contextlib.asynccontextmanager
async def serving(store: str) -> AsyncIterator[tuple[streamproc.AsyncClient, int, float]]:
    """A client, the gateway's pid, and the seconds that it took to start."""
    command = [
        sys.executable,
        "-m",
        "streamproc",
        "serve",
        f"m={__file__}:Memory",
        "--port=0",
        "--device=cpu",
    ]
    began, env = time.perf_counter(), server_environment() | {STATE_SECRET: "for one run"}
    with subprocess.Popen(
        [*command, "--log-level=warning", store], stdout=subprocess.PIPE, env=env
    ) as server:
        try:
            assert server.stdout is not None
            url, seconds = server.stdout.readline().split()[-1].decode(), time.perf_counter() - began
            async with streamproc.connect_async(url) as client:
                yield client, server.pid, seconds
        finally:
            server.terminate()


def megabytes(*pids: int) -> float:
    return processes.memory_bytes(pids) / 1e6


async def start_up(store: str) -> str:
    runs = []
    for _ in range(STARTS):
        async with serving(store) as (client, pid, seconds):
            await client.status()
            runs.append((seconds, megabytes(pid)))
    seconds, size = map(statistics.median, zip(*runs, strict=True))
    return f"starts in {seconds:.2f} s, and its gateway holds {size:.0f} MB"


async def all_asleep(client: streamproc.AsyncClient) -> None:
    while (await client.status())["handlers"]["m"]["streams"]:
        await asyncio.sleep(0.1)


async def timed(work: Any) -> float:
    began = time.perf_counter()
    await work
    return 1000 * (time.perf_counter() - began)


def spread(times: list[float]) -> str:
    tail = statistics.quantiles(times, n=20)[-1]
    return f"median {statistics.median(times):.1f} ms, 95th percentile {tail:.1f} ms"


async def small_sessions(store: str, count: int) -> None:
    async def fill(first: int) -> None:
        for number in range(first, count, AT_ONCE):
            session = await client.session("m", str(number))
            await frame(session, 1000)
            await session.detach()

    async def frame(session: streamproc.AsyncSession, size: int = 0) -> None:
        assert await (await session.submit(size)) == 1000

    async def adopt(number: int) -> None:
        sessions.append(await client.session("m", str(number), adopt=True))
        await frame(sessions[-1])

    print(f"with no sessions, a server {await start_up(store)}", flush=True)
    async with serving(store) as (client, pid, _):
        await asyncio.gather(*map(fill, range(AT_ONCE)))
        print(
            f"having put {count:,} sessions to sleep, its gateway holds {megabytes(pid):.0f} MB", flush=True
        )
    print(f"with {count:,} asleep, a server {await start_up(store)}")
    async with serving(store) as (client, _, _):
        sessions: list[streamproc.AsyncSession] = []
        adoptions = [await timed(adopt(number)) for number in random.sample(range(count), min(count, WAKES))]
        print(f"adopting one and its first frame: {spread(adoptions)}")
        await all_asleep(client)
        times = [(await timed(frame(each)), await timed(frame(each))) for each in sessions]
        print(f"a frame that wakes a connected one: {spread([each[0] for each in times])}")
        print(f"the next frame: {spread([each[1] for each in times])}")
        print(f"searching the list of streams: {await timed(client.streams(search='no such')):.0f} ms")


async def conversations(store: str) -> None:
    async with serving(store) as (client, pid, _):
        worker, sessions = (await client.status())["workers"][0]["pid"], []
        before = megabytes(pid), megabytes(worker)
        for number in range(CONVERSATIONS):
            sessions.append(await client.session("m", f"conversation-{number}"))
            await (await sessions[-1].submit(CONVERSATION_BYTES))
        await all_asleep(client)
        await asyncio.sleep(5)  # for the last commits
        grown = megabytes(pid) - before[0], megabytes(worker) - before[1]
        print(
            f"{CONVERSATIONS} idle conversations of 5 MB add {grown[0]:.0f} MB to the gateway, "
            f"and {grown[1]:.0f} MB to the worker"
        )


async def main(args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        if args.postgres:
            store = f"--state-db={stack.enter_context(Postgres()).url()}"
        else:
            store = f"--state-dir={stack.enter_context(tempfile.TemporaryDirectory())}"
        await small_sessions(store, args.sessions)
        await conversations(store)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sessions", type=int, default=100_000)
    parser.add_argument("--postgres", action="store_true", help="keep sessions there, not in a folder")
    asyncio.run(main(parser.parse_args()))

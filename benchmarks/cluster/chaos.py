"""Kills, freezes and cuts off three gateways, restarts their database, and checks every result.

    python -m benchmarks.cluster.chaos [--frames 1000000] [--rounds 6]

It needs Linux, root, nginx and Postgres, and exits with 1 if a frame was lost, doubled or wrong.
"""

import argparse
import asyncio
import random
import signal
import statistics
import sys
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

import streamproc
from benchmarks.cluster.rig import NETWORKS, Gateway, isolate, start_nginx
from benchmarks.postgres import Postgres
from streamproc._runtime import new_event_loop

STREAMS = 48
#: Each stream sends this many frames at a time, this often.
BURST, BURST_SECONDS = 6, 0.05
#: These frames fail after they have changed the state, and a replay on another gateway must leave them out.
FAIL_EVERY = 499
FAULTS = {
    "killed": lambda gateway: gateway.ended(signal.SIGKILL),
    "frozen": Gateway.frozen,
    "cut off": lambda gateway: gateway.cut_off("front", "back"),
    "cut off from clients": lambda gateway: gateway.cut_off("front"),
    "cut off from the database": lambda gateway: gateway.cut_off("back"),
    "SIGTERM": lambda gateway: gateway.ended(signal.SIGTERM),
}


class Stream:
    def __init__(self, id: str, route: str, faults: Counter[str]) -> None:
        self.id, self.route, self.answered = id, route, 0
        #: Between two outcomes, since this was last set to 0.
        self.longest_wait = 0.0
        self.running = True
        self._faults, self._count, self._checksum = faults, 0, 0

    def frame(self, seq: int) -> bytes:
        return b"" if seq % FAIL_EVERY == FAIL_EVERY - 1 else f"{self.id}/{seq}".encode().ljust(256)

    async def frames(self) -> AsyncIterator[bytes]:
        await asyncio.sleep(random.uniform(0, BURST_SECONDS))
        seq = 0
        while self.running:
            yield self.frame(seq)
            if (seq := seq + 1) % BURST == 0:
                await asyncio.sleep(BURST_SECONDS)

    async def run(self, client: streamproc.AsyncClient) -> None:
        async with client.session("lottery", self.id) as session:
            last = time.monotonic()
            async for outcome in session.outcomes(self.frames()):
                now = time.monotonic()
                self.longest_wait, last = max(self.longest_wait, now - last), now
                self.check(outcome.result)
        self._faults["wrong"] += session.final != self._count

    def check(self, result: list[int] | None) -> None:
        frame, self.answered = self.frame(self.answered), self.answered + 1
        if not frame or result is None:
            self._faults["lost" if frame else "wrong"] += bool(frame) or result is not None
            return
        count, checksum, draw = result
        self._count, self._checksum = self._count + 1, zlib.crc32(frame, self._checksum ^ draw)
        if (count, checksum) != (self._count, self._checksum):
            self._faults[
                "lost" if count < self._count else "doubled" if count > self._count else "wrong"
            ] += 1


async def advance(streams: list[Stream], frames: int) -> None:
    marks = [stream.answered + frames for stream in streams]
    async with asyncio.timeout(60):
        while any(stream.answered < mark for stream, mark in zip(streams, marks, strict=True)):
            await asyncio.sleep(0.02)


async def whereabouts(gateways: list[Gateway]) -> list[set[str]]:
    """Each one's streams, once the last victim has found out which it has lost."""
    async with asyncio.timeout(60):
        while True:
            statuses = [await asyncio.to_thread(each.status) for each in gateways]
            held = [set(status["workers"][0]["stream_ids"]) for status in statuses]
            if sum(map(len, held)) == len(set().union(*held)) == STREAMS:
                return held
            await asyncio.sleep(0.1)


async def break_things(
    gateways: list[Gateway], postgres: Postgres, streams: list[Stream], rounds: int
) -> None:
    pauses: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    events = [*FAULTS] * rounds + ["database restarted"] * max(1, rounds // 2)
    random.shuffle(events)
    for event in events:
        await advance(streams, 5 * BURST)
        held = await whereabouts(gateways)
        await advance(streams, BURST)
        for stream in streams:
            stream.longest_wait = 0.0
        if event in FAULTS:
            gateway, ids = max(zip(gateways, held, strict=True), key=lambda pair: len(pair[1]))
            hit = [stream for stream in streams if stream.id in ids]
            # The fault lasts until every stream has got past a checkpoint somewhere else.
            with FAULTS[event](gateway):
                await advance(hit, 200)
        else:
            hit = streams
            await asyncio.to_thread(postgres.stop)
            await asyncio.sleep(random.uniform(0, 3))
            await asyncio.to_thread(postgres.start)
            await advance(hit, 200)
        for stream in hit:
            pauses[event, stream.route].append(stream.longest_wait)
        worst, total = max(each.longest_wait for each in hit), sum(each.answered for each in streams)
        print(
            f"{total:>9,} frames; {event}: {len(hit)} streams, which waited up to {worst:.2f} s", flush=True
        )
    print("\n| Fault | Times | Clients have | Median pause, s | Longest |\n|---|--:|---|--:|--:|")
    for (event, route), each in sorted(pauses.items()):
        print(
            f"| {event} | {events.count(event)} | {route} | {statistics.median(each):.2f} | {max(each):.2f} |"
        )


async def run(postgres: Postgres, folder: Path, args: argparse.Namespace) -> int:
    gateways = [Gateway(number, postgres.url(), folder) for number in range(3)]
    for gateway in gateways:
        gateway.status()
    routes = {"three URLs": [gateway.url for gateway in gateways], "nginx": start_nginx(gateways, folder)}
    faults: Counter[str] = Counter()
    streams = [Stream(f"stream-{n}", list(routes)[n % 2], faults) for n in range(STREAMS)]

    async def serve(some: list[Stream]) -> None:
        async with streamproc.connect_async(routes[some[0].route]) as client:
            await asyncio.gather(*(stream.run(client) for stream in some))

    async with asyncio.TaskGroup() as group:
        for first in range(12):  # twelve clients of four streams
            group.create_task(serve(streams[first::12]))
        await break_things(gateways, postgres, streams, args.rounds)
        while sum(stream.answered for stream in streams) < args.frames:
            await advance(streams, 100)
        for stream in streams:
            stream.running = False
    broken = sum(gateway.log.read_text().count("Traceback") for gateway in gateways)
    print(f"\n{sum(stream.answered for stream in streams):,} frames; {broken} tracebacks in the logs")
    print(f"lost {faults['lost']}, doubled {faults['doubled']}, wrong {faults['wrong']}")
    return int(faults.total() + broken > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--frames", type=int, default=1_000_000, help="at least this many in all")
    parser.add_argument("--rounds", type=int, default=6, help="how often each fault befalls a gateway")
    args = parser.parse_args()
    isolate()
    with (
        Postgres(f"{NETWORKS['back']}.1") as postgres,
        tempfile.TemporaryDirectory() as folder,
        asyncio.Runner(loop_factory=new_event_loop) as runner,
    ):
        failed = 1
        try:
            return (failed := runner.run(run(postgres, Path(folder), args)))
        finally:
            for log in sorted(Path(folder).glob("gateway-*.log")) if failed else ():
                print(f"== {log.name}\n{log.read_text()[-3000:]}")


if __name__ == "__main__":
    sys.exit(main())

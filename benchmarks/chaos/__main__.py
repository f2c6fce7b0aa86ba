"""Kills and freezes workers, cuts connections and floods the server, and checks every result. Linux only.

    python -m benchmarks.chaos [survive] [handover] [sessions] [pause] [neighbours] [--frames 1000000]
        [--postgres]

It exits with 1 if a frame was lost, doubled or wrong. docs/performance.md explains the method.
"""

import argparse
import asyncio
import contextlib
import os
import random
import signal
import statistics
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
from websockets.asyncio.client import connect

import streamproc
from benchmarks.chaos.handover import handover
from benchmarks.chaos.rig import KEY, RIVAL_KEY, Relay, Server, resident_mib, until
from benchmarks.chaos.trouble import FATAL, FATAL_IN_DECODE, GREEDY, GREEDY_IN_DECODE, greed, send_fatal
from benchmarks.postgres import Postgres
from streamproc._runtime import new_event_loop

STREAMS = 64
#: A client's streams share a connection, so this many are cut at a time.
STREAMS_PER_CLIENT = 8
FRAME_BYTES = 256
ROUNDS = 100
#: The server is killed in each of these first rounds, and then lives on, so that growth shows.
SERVER_KILL_ROUNDS = 5
#: A fatal frame goes from worker to worker. After these rounds, worker 0 lives on too.
FATAL_ROUNDS = range(SERVER_KILL_ROUNDS, 25)
FREEZE_ROUNDS, GREEDY_ROUNDS = range(5, ROUNDS, 10), range(3, ROUNDS, 5)
WORKER_KILL_ROUNDS = [number for number in range(ROUNDS) if number % 5 in (1, 2, 4)]
CUTS_PER_ROUND = 10
SESSIONS = 2000
SESSIONS_AT_ONCE = 100
PAUSE_KILLS = 20
LIGHT_STREAMS = 8


class Checked:
    """One stream's frames, and what each result must be."""

    def __init__(self, number: int, faults: Counter[str]) -> None:
        self.id = f"stream-{number}"
        self.answered = 0
        #: The longest that it has gone without a result while it was owed one.
        self.longest_wait = 0.0
        self._faults = faults
        self._checksum = 0
        self._prefix = self.id.encode().ljust(FRAME_BYTES - 8)
        self._since = 0.0

    def frame(self, seq: int) -> bytes:
        return self._prefix + seq.to_bytes(8)

    def send(self, seq: int) -> bytes:
        if seq == self.answered:
            self._since = time.perf_counter()
        return self.frame(seq)

    def check(self, result: list[int] | None) -> None:
        since, self._since = self._since, time.perf_counter()
        if self._since - since > self.longest_wait:
            self.longest_wait = self._since - since
        self._checksum = zlib.crc32(self.frame(self.answered), self._checksum)
        self.answered += 1
        if result is None or result[0] < self.answered:
            self._faults["lost"] += 1
        elif result[0] > self.answered:
            self._faults["doubled"] += 1
        elif result[1] != self._checksum:
            self._faults["wrong"] += 1


class Traffic:
    """Streams that send as fast as their windows allow, up to a limit that rises round by round."""

    def __init__(self, length: int, faults: Counter[str]) -> None:
        self.streams = [Checked(number, faults) for number in range(STREAMS)]
        self._length = length
        self._limit = 0
        self._raised = asyncio.Event()

    @property
    def answered(self) -> int:
        return sum(stream.answered for stream in self.streams)

    def allow(self, frames_each: int) -> None:
        self._limit = frames_each
        self._raised.set()

    async def reach(self, frames: int) -> None:
        await until(lambda: self.answered >= frames)

    async def run(self, client: streamproc.AsyncClient, stream: Checked) -> None:
        async with client.session("tally", stream.id) as session:
            async for outcome in session.outcomes(self._frames(stream)):
                stream.check(outcome.result)
        if not session.final == stream.answered == self._length:
            raise SystemExit(f"{stream.id}: {stream.answered} outcomes, {session.final} frames applied")

    async def _frames(self, stream: Checked) -> AsyncIterator[bytes]:
        # The last wait keeps the session open while memory is read.
        for seq in range(self._length + 1):
            while seq >= self._limit:
                self._raised.clear()
                await self._raised.wait()
            if seq < self._length:
                yield stream.send(seq)


async def memory(server: Server) -> str:
    worker = (await server.status(lambda status: status["workers"][0]["pid"]))["workers"][0]["pid"]
    pids = {"server": server.process.pid, "worker 0": worker, "SDK": os.getpid()}
    return ", ".join(f"{name} {resident_mib(pid):.1f} MiB (pid {pid})" for name, pid in pids.items())


async def survive(server: Server, faults: Counter[str], args: argparse.Namespace) -> None:
    relay, traffic = Relay(server), Traffic(length := args.frames // STREAMS, faults)
    done: Counter[str] = Counter()
    url, started = await relay.listen(), time.perf_counter()
    async with contextlib.AsyncExitStack() as stack:
        rival = await stack.enter_async_context(streamproc.connect_async(server.url, api_key=RIVAL_KEY))
        clients = [
            await stack.enter_async_context(streamproc.connect_async(url, api_key=KEY))
            for _ in range(STREAMS // STREAMS_PER_CLIENT)
        ]
        group = await stack.enter_async_context(asyncio.TaskGroup())
        for number, stream in enumerate(traffic.streams):
            group.create_task(traffic.run(clients[number % len(clients)], stream))
        for number in range(0, ROUNDS, args.every):
            workers = await server.share_out(STREAMS)
            start, end = traffic.answered, length * min(number + args.every, ROUNDS) // ROUNDS
            events = ["closed connections"] * (CUTS_PER_ROUND - 2) + ["silenced connections"] * 2
            events += ["worker kills"] * (number in WORKER_KILL_ROUNDS)
            events += ["frozen workers"] * (number in FREEZE_ROUNDS)
            events += [list(FATAL)[number % len(FATAL)]] * (number in FATAL_ROUNDS)
            events += ["greedy bursts"] * (number in GREEDY_ROUNDS)
            random.shuffle(events)
            events += ["server kills"] * (number < SERVER_KILL_ROUNDS)
            traffic.allow(end)
            # Each fault comes at a random frame of the round's first half, so that it meets traffic.
            marks = sorted(random.randint(start, (start + end * STREAMS) // 2) for _ in events)
            for mark, event in zip(marks, events, strict=True):
                await traffic.reach(mark)
                done[event] += 1
                if event == "server kills":
                    await server.kill()
                    await server.start()
                elif event == "worker kills":
                    await server.kill_worker(workers[0 if number < SERVER_KILL_ROUNDS else 1])
                elif event == "frozen workers":
                    await server.kill_worker(workers[1], signal.SIGSTOP)
                elif event in FATAL:
                    await send_fatal(rival, FATAL[event])
                elif event == "greedy bursts":
                    async with greed(rival, *list(GREEDY.values())[done[event] % len(GREEDY)]):
                        await asyncio.sleep(1)
                else:
                    await relay.cut(silently=event == "silenced connections")
            # A round does not wait for the few streams that have yet to notice their silent link.
            await traffic.reach(end * STREAMS - (end * STREAMS - start) // 8)
            if (number + args.every) // 10 > number // 10:
                await traffic.reach(end * STREAMS)
                print(f"{traffic.answered:>9,} frames: {await memory(server)}", flush=True)
        traffic.allow(length + 1)
    print(
        f"{STREAMS} streams, {traffic.answered:,} frames;", ", ".join(f"{n:,} {e}" for e, n in done.items())
    )
    longest, minutes = (
        max(stream.longest_wait for stream in traffic.streams),
        (time.perf_counter() - started) / 60,
    )
    print(f"longest wait of a well-behaved stream: {longest:.1f} s, in a run of {minutes:.1f} minutes")


async def sessions(server: Server, faults: Counter[str], args: argparse.Namespace) -> None:
    async def finish(stream: Checked) -> None:
        async with client.session("tally", stream.id) as session:
            async for result in session.map([stream.frame(seq) for seq in range(10)]):
                stream.check(result)

    async def abandon(stream: Checked) -> None:
        url, headers = f"{server.url}/v1/streams/tally/{stream.id}", {"Authorization": f"Bearer {KEY}"}
        socket = await connect(url, additional_headers=headers, proxy=None)
        await socket.send(msgspec.msgpack.encode({"type": "open"}))
        if (opened := msgspec.msgpack.decode(await socket.recv(decode=False)))["type"] != "opened":
            raise SystemExit(f"{stream.id} did not open: {opened}")
        for seq in range(10):
            await socket.send(
                msgspec.msgpack.encode({"type": "frame", "seq": seq, "data": stream.frame(seq)})
            )
        socket.transport.abort()

    print(f"{0:>9,} sessions: {await memory(server)}")
    async with streamproc.connect_async(server.url, api_key=KEY) as client:
        # The first wave sets the allocator's high-water mark. A leak would show in each of the next.
        for wave in range(3):
            for first in range(wave * SESSIONS, (wave + 1) * SESSIONS, SESSIONS_AT_ONCE):
                streams = [Checked(first + number, faults) for number in range(SESSIONS_AT_ONCE)]
                await asyncio.gather(*map(finish, streams[::2]), *map(abandon, streams[1::2]))
                await server.status(lambda status: not status["handlers"]["tally"]["streams"])
            print(f"{(wave + 1) * SESSIONS:>9,} sessions: {await memory(server)}", flush=True)


async def pause(server: Server, faults: Counter[str], args: argparse.Namespace) -> None:
    streams, waits, running = [Checked(number, faults) for number in range(STREAMS)], [0.0], True

    async def run(stream: Checked) -> None:
        async with client.session("tally", stream.id) as session:
            while running:
                started = time.perf_counter()
                stream.check(await (await session.submit(stream.frame(stream.answered))))
                waits[-1] = max(waits[-1], time.perf_counter() - started)

    async def longest_wait(frames_each: int) -> float:
        marks = [stream.answered + frames_each for stream in streams]
        await until(lambda: all(stream.answered >= mark for stream, mark in zip(streams, marks, strict=True)))
        waits.append(0.0)
        return 1000 * waits[-2]

    calm, killed = [], []
    async with streamproc.connect_async(server.url, api_key=KEY) as client, asyncio.TaskGroup() as group:
        for stream in streams:
            group.create_task(run(stream))
        for kill in range(PAUSE_KILLS):
            workers = await server.share_out(STREAMS)
            await longest_wait(2)
            # A stream that has just moved has an empty log. The kills meet logs of all lengths up to full.
            calm.append(await longest_wait(240 * (kill + 1) // PAUSE_KILLS))
            await server.kill_worker(workers[1])
            killed.append(await longest_wait(2))
        running = False
    for name, each in (("with no kill", calm), ("across a kill", killed)):
        median = statistics.median(each)
        print(f"longest wait of any stream {name}: median {median:.0f} ms, most {max(each):.0f} ms")


async def neighbours(server: Server, faults: Counter[str], args: argparse.Namespace) -> None:
    streams, running = [Checked(number, faults) for number in range(LIGHT_STREAMS)], True

    async def run(stream: Checked) -> None:
        async with client.session("tally", stream.id) as session:
            while running:
                stream.check(await (await session.submit(stream.send(stream.answered))))
                await asyncio.sleep(0.05)

    async def report(trouble: str) -> None:
        marks = [stream.answered for stream in streams]
        await until(lambda: all(stream.answered > mark for stream, mark in zip(streams, marks, strict=True)))
        print(f"{max(stream.longest_wait for stream in streams):5.2f} s  {trouble}", flush=True)
        await server.share_out(LIGHT_STREAMS)
        await asyncio.sleep(0.5)
        for stream in streams:
            stream.longest_wait = 0

    print("the longest wait of a light stream, beside:")
    async with (
        streamproc.connect_async(server.url, api_key=KEY) as client,
        streamproc.connect_async(server.url, api_key=RIVAL_KEY) as rival,
        asyncio.TaskGroup() as group,
    ):
        for stream in streams:
            group.create_task(run(stream))
        await asyncio.sleep(1)
        await report("nothing")
        for trouble, (count, frame) in (GREEDY | GREEDY_IN_DECODE).items():
            async with greed(rival, count, frame):
                await asyncio.sleep(args.seconds)
            await report(trouble)
        for trouble, fatal in (FATAL | FATAL_IN_DECODE).items():
            await send_fatal(rival, fatal)
            await report(trouble)
        await server.kill_worker((await server.share_out(LIGHT_STREAMS))[1], signal.SIGSTOP)
        await report("a frozen worker")
        running = False


PARTS = {
    "survive": survive,
    "handover": handover,
    "sessions": sessions,
    "pause": pause,
    "neighbours": neighbours,
}
FLAGS = {
    "sessions": {"detached-seconds": 0.5},
    "handover": {"set": "tally.sleep_seconds=0.2", "idle-seconds": 1},
}


async def main(args: argparse.Namespace) -> int:
    faults: Counter[str] = Counter()
    # Then a SIGTERM ends the server too, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    for name in args.parts or PARTS:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            server = Server(
                Path(folder),
                "FullTally" if name == "neighbours" else "Tally",
                FLAGS.get(name, {}),
                stack.enter_context(Postgres()).url() if args.postgres else None,
            )
            await server.start()
            try:
                await PARTS[name](server, faults, args)
            except (Exception, SystemExit):
                print(server.log.read_text()[-4000:])
                raise
            finally:
                await server.kill()
    print(f"lost {faults['lost']}, doubled {faults['doubled']}, wrong {faults['wrong']}")
    return int(faults.total() > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--frames", type=int, default=1_000_000, help="in all, for `survive` and `handover`")
    parser.add_argument("--postgres", action="store_true", help="keep sessions there, not in a folder")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="a rehearsal: only every Nth round")
    parser.add_argument("--seconds", type=float, default=4, help="of each greedy key, for `neighbours`")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part {unknown.pop()!r}; there are: {', '.join(PARTS)}")
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        raise SystemExit(runner.run(main(arguments)))

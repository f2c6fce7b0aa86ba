"""Streams that pass from client to client and in and out of sleep, while servers and workers are killed."""

import argparse
import asyncio
import contextlib
import copy
import random
import time
import zlib
from collections import Counter

import streamproc
from benchmarks.chaos.rig import KEY, Relay, Server, until

STREAMS, CLIENTS = 64, 8
#: The most frames between two events of a stream.
RUN_FRAMES = 600
#: How long a stream is quiet to fall asleep, and to lose its connection too. The server's flags set both.
PAUSES = {"sleeps": 0.5, "idle connections closed": 1.8}
FAULTS = ["cuts"] * 4 + ["worker kills", "worker kills", "server kills", "server stops"]
FRAMES_BETWEEN_FAULTS = 5000


class Stream:
    """What its results must be, through any number of clients."""

    def __init__(self, number: int, faults: Counter[str], done: Counter[str]) -> None:
        self.id, self.answered = f"stream-{number}", 0
        self._faults, self._done = faults, done
        #: The `seq` of each frame that the state must hold, and the checksum after it.
        self._history: list[tuple[int, int]] = []
        self._next_seq = 0

    async def run(self, clients: list[streamproc.AsyncClient], length: int) -> None:
        kills_at_open, detached = None, False
        while True:
            kills, session = self._done["server kills"], await self._adopt(random.choice(clients))
            if kills_at_open is not None:
                self._check_adoption(
                    session, may_miss=not detached and self._done["server kills"] > kills_at_open
                )
            kills_at_open = kills
            while True:
                await self._send(session, min(random.randint(1, RUN_FRAMES), length - self.answered))
                if self.answered == length:
                    self._faults["wrong"] += await session.close() != len(self._history)
                    return
                self._done[event := random.choice([*PAUSES, "detaches", "detaches", "client deaths"])] += 1
                if event not in PAUSES:
                    break
                await asyncio.sleep(PAUSES[event])
            if detached := event == "detaches":
                await session.detach()
            else:
                session._abort()  # of an adoptable session, this only hangs up
            await asyncio.sleep(random.choice([0, 0, 0.5]))

    async def _adopt(self, client: streamproc.AsyncClient) -> streamproc.AsyncSession:
        while True:
            # The server may be down, or may not have noticed yet that the last client has gone.
            with contextlib.suppress(streamproc.StreamBusy, streamproc.Unavailable, streamproc.ShuttingDown):
                return await client.session("tally", self.id, adopt=True)
            await asyncio.sleep(0.1)

    def _check_adoption(self, session: streamproc.AsyncSession, may_miss: bool) -> None:
        self._done["adoptions"] += 1
        if not session.adopted:
            raise SystemExit(f"{self.id} was not there to adopt")
        if (first := session.missing_from) is not None:
            whole = [each for each in self._history if each[0] < first]
            missing, self._history = len(self._history) - len(whole), whole
            self._done["adopters told of missing frames"] += 1
            self._done["frames that they lacked"] += missing
            self._faults["lost"] += 0 if may_miss else missing

    async def _send(self, session: streamproc.AsyncSession, count: int) -> None:
        frames = [f"{self.id} {self.answered + number}".encode().ljust(256) for number in range(count)]
        async for outcome in session.outcomes(frames):
            assert outcome.seq is not None
            checksum = zlib.crc32(outcome.frame, self._history[-1][1] if self._history else 0)
            self._history.append((outcome.seq, checksum))
            if outcome.result is None or outcome.result[0] < len(self._history):
                self._faults["lost"] += 1
            elif outcome.result[0] > len(self._history) or outcome.seq < self._next_seq:
                self._faults["doubled"] += 1
            elif outcome.result[1] != checksum:
                self._faults["wrong"] += 1
            self._next_seq, self.answered = outcome.seq + 1, self.answered + 1


async def handover(server: Server, faults: Counter[str], args: argparse.Namespace) -> None:
    """With a database there are two gateways, so that streams also wake on another than they slept on."""
    servers, done, started = [server], Counter[str](), time.perf_counter()
    streams = [Stream(number, faults, done) for number in range(STREAMS)]

    def answered() -> int:
        return sum(stream.answered for stream in streams)

    async with contextlib.AsyncExitStack() as stack:
        if server.shared:
            servers.append(second := copy.copy(server))
            second.port = 0
            await second.start()
            stack.push_async_callback(second.kill)
        relays = [Relay(each) for each in servers]
        urls = [await relay.listen() for relay in relays]
        clients = [
            await stack.enter_async_context(streamproc.connect_async(urls[:: (-1) ** number], api_key=KEY))
            for number in range(CLIENTS)
        ]
        fault = ""
        async with asyncio.TaskGroup() as group:
            for stream in streams:
                group.create_task(stream.run(clients, args.frames // STREAMS))
            while (mark := answered() + FRAMES_BETWEEN_FAULTS) < args.frames * 19 // 20:
                await until(lambda mark=mark: answered() > mark)
                in_use = [relay for relay in relays if relay.joined]
                follows_a_kill, fault = fault == "server kills", random.choice(FAULTS)
                await _break(random.choice(in_use or relays), fault, follows_a_kill, done)
    frames, minutes = answered(), (time.perf_counter() - started) / 60
    print(
        f"{STREAMS} streams, {frames:,} frames in {minutes:.1f} minutes;",
        ", ".join(f"{n:,} {e}" for e, n in sorted(done.items())),
    )


async def _break(relay: Relay, fault: str, follows_a_kill: bool, done: Counter[str]) -> None:
    server = relay.server
    done[fault] += 1
    if fault == "cuts":
        await relay.cut(silently=random.random() < 0.2)
    elif fault == "worker kills":
        status = await server.status(lambda status: all(each["pid"] for each in status["workers"]))
        await server.kill_worker(random.choice(status["workers"]))
    elif fault == "server kills":
        await server.kill()
        await server.start()
    # Soon after a kill, a server may rightly say that it lacks frames which clients have yet to send again.
    elif (status := await server.stop()) and not follows_a_kill:
        raise SystemExit(f"a server that was stopped exited with {status}")
    else:
        await server.start()

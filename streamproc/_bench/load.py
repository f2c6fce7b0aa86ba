"""Drive streams in a closed loop or at a fixed rate, and measure a window of that. Knows no server."""

import asyncio
import math
import time
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamproc._bench.scripts import Script
from streamproc.errors import Dropped, Error

#: Sends a frame and returns its result.
Call = Callable[[Any], Awaitable[Any]]
#: Sends a frame and returns something to await its result on.
Submit = Callable[[Any], Awaitable[Awaitable[Any]]]
#: Reads a server's running totals: `cpu_seconds`, and maybe `restarts`, `METHOD.batches` and `METHOD.items`.
Probe = Callable[[], Awaitable[Mapping[str, float]]]


@dataclass(frozen=True)
class Measurement:
    """One window. `wrong` and `errors` cover the warm-up too. A figure without any data is None."""

    streams: int
    #: Frames per second asked of each stream; None in a closed loop.
    rate: float | None
    seconds: float
    results: int
    dropped: int
    #: Frames that were due in the window and had no outcome when the wait for them ended.
    unanswered: int
    wrong: int
    #: For each error code, the number of frames that failed with it, and its first message.
    errors: dict[str, tuple[int, str]]
    frames_per_second: float
    p50_ms: float | None
    p99_ms: float | None
    mean_batch: dict[str, float]
    server_cpu_us: float | None
    client_cpu_us: float | None


class Load:
    """One run: a warm-up, then a window of `seconds`. Pass `measure` one driver for each stream."""

    def __init__(
        self, seconds: float, warm_up: float, rate: float | None = None, patience: float = 1.0
    ) -> None:
        """Frames still without an outcome at the window's end are awaited for `patience` seconds more."""
        self._seconds = seconds
        self._warm_up = warm_up
        self.rate = rate
        self._patience = patience
        self._start = self._end = math.inf
        self._latencies = array("d")
        self._results = self._dropped = self._unanswered = self._wrong = 0
        self._errors: Counter[str] = Counter()
        self._messages: dict[str, str] = {}

    async def closed_loop(self, call: Call, script: Script) -> None:
        """Send each frame as soon as the last has its outcome."""
        seq = 0
        while True:
            frame = script.frame(seq)
            sent = time.perf_counter()
            if sent >= self._end:
                return
            try:
                reply = await call(frame)
            except Error as error:
                self._count_failure(error, time.perf_counter())
            else:
                now = time.perf_counter()
                self._wrong += not script.accepts(seq, reply)
                if self._start <= now < self._end:
                    self._results += 1
                    self._latencies.append(now - sent)
            seq += 1

    async def fixed_rate(self, submit: Submit, script: Script, phase: float) -> None:
        """Send on a schedule, `phase` (0 to 1) of a period late, whatever the server does.

        Latency counts from when a frame was due, so a stall is charged to every frame that it held up.
        """
        assert self.rate is not None
        period = 1 / self.rate
        first = time.perf_counter() + phase * period
        outcomes: asyncio.Queue[Awaitable[Any] | None] = asyncio.Queue()

        async def send() -> None:
            seq = 0
            try:
                while (due := first + seq * period) < self._end:
                    # Sleep even when late, so that other streams run. The loop is for timers that fire early.
                    await asyncio.sleep(max(due - time.perf_counter(), 0))
                    while time.perf_counter() < due:
                        await asyncio.sleep(0.001)
                    outcomes.put_nowait(await submit(script.frame(seq)))
                    seq += 1
            finally:
                outcomes.put_nowait(None)

        sender = asyncio.create_task(send())
        seq = 0
        try:
            while (outcome := await outcomes.get()) is not None:
                due = first + seq * period
                try:
                    reply = await outcome
                except Error as error:
                    self._count_failure(error, due)
                else:
                    now = time.perf_counter()
                    self._wrong += not script.accepts(seq, reply)
                    self._results += self._start <= now < self._end
                    if self._start <= due < self._end:
                        self._latencies.append(now - due)
                seq += 1
            await sender
        finally:
            sender.cancel()
            self._count_unanswered(first + seq * period, period)

    async def measure(self, drivers: Iterable[Coroutine[Any, Any, None]], probe: Probe) -> Measurement:
        """Run the drivers. The first exception that is not one frame's outcome ends the run."""
        tasks = [asyncio.create_task(driver) for driver in drivers]
        try:
            await _watch(tasks, self._warm_up)
            before, client_before = await probe(), time.process_time()
            self._start = time.perf_counter()
            self._end = self._start + self._seconds
            await _watch(tasks, self._seconds, whole=True)
            client_cpu, after = time.process_time() - client_before, await probe()
            await _watch(tasks, self._patience)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return self._sum_up(len(tasks), {key: after[key] - before.get(key, 0) for key in after}, client_cpu)

    def _count_failure(self, error: Error, when: float) -> None:
        if isinstance(error, Dropped):
            self._dropped += self._start <= when < self._end
        elif error.seq is None:
            raise error
        else:
            self._errors[error.code] += 1
            self._messages.setdefault(error.code, str(error))

    def _count_unanswered(self, next_due: float, period: float) -> None:
        if self._end < math.inf:
            dues = np.arange(next_due, self._end, period)
            # Their age so far is the least that their latency could be.
            ages = time.perf_counter() - dues[dues >= self._start]
            self._unanswered += len(ages)
            self._latencies.extend(ages)

    def _sum_up(self, streams: int, spent: Mapping[str, float], client_cpu: float) -> Measurement:
        results = self._results
        if spent.get("restarts"):
            spent = {}  # a new worker counts from zero
        p50, p99 = np.percentile(self._latencies, [50, 99]).tolist() if self._latencies else (None, None)
        methods = [
            key.removesuffix(".batches") for key in spent if key.endswith(".batches") and spent[key] > 0
        ]
        return Measurement(
            streams=streams,
            rate=self.rate,
            seconds=self._seconds,
            results=results,
            dropped=self._dropped,
            unanswered=self._unanswered,
            wrong=self._wrong,
            errors={code: (count, self._messages[code]) for code, count in self._errors.items()},
            frames_per_second=results / self._seconds,
            p50_ms=None if p50 is None else 1e3 * p50,
            p99_ms=None if p99 is None else 1e3 * p99,
            mean_batch={name: spent[f"{name}.items"] / spent[f"{name}.batches"] for name in methods},
            server_cpu_us=1e6 * spent["cpu_seconds"] / results if results and spent else None,
            client_cpu_us=1e6 * client_cpu / results if results else None,
        )


async def _watch(tasks: list[asyncio.Task[None]], seconds: float, whole: bool = False) -> None:
    """Wait `seconds` (less if all tasks end, unless `whole`), and raise at once what any task raises."""
    until = time.perf_counter() + seconds
    done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
    for task in done:
        task.result()
    if whole:
        await asyncio.sleep(max(until - time.perf_counter(), 0))

"""The generator's arithmetic, against made-up servers on a clock that only moves when all tasks wait."""

import asyncio
import selectors
import types

import pytest

from streamproc._bench import load as module
from streamproc._bench.load import Load
from streamproc._bench.scripts import SleeperScript, Unchecked
from streamproc._bench.search import shortfall
from streamproc.errors import BadFrame, Dropped, SessionLost


class Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


@pytest.fixture
def run(monkeypatch):
    clock = Clock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=loop.time, process_time=loop.time))

    async def probe():
        return {"cpu_seconds": clock.now / 2, "step.batches": clock.now, "step.items": 3 * clock.now}

    yield lambda load, *drivers: loop.run_until_complete(load.measure(drivers, probe))
    loop.close()


def anything():
    return Unchecked([None], 0)


def failure(kind, seq):
    error = kind("no good")
    error.seq = seq
    return error


def test_a_closed_loop_counts_the_window_alone(run):
    load = Load(seconds=10, warm_up=5.01)
    measured = run(load, *(load.closed_loop(lambda _: asyncio.sleep(0.1), anything()) for _ in range(4)))
    assert measured.frames_per_second == 40
    assert measured.p50_ms == measured.p99_ms == pytest.approx(100)
    assert measured.server_cpu_us == pytest.approx(12_500)
    assert measured.mean_batch == {"step": pytest.approx(3)}


def test_a_stall_is_charged_to_every_frame_that_was_due_during_it(run):
    sent = []

    async def submit(frame):
        sent.append(frame)
        await asyncio.sleep(2 if len(sent) == 300 else 0)
        return asyncio.ensure_future(asyncio.sleep(0.001))

    load = Load(seconds=10, warm_up=1, rate=100)
    measured = run(load, load.fixed_rate(submit, anything(), phase=0.5))
    # Timed from when they were sent, all but one of the 1,000 frames would have taken 1 ms.
    assert measured.results == 1000
    assert measured.p50_ms < 3
    assert measured.p99_ms == pytest.approx(1900, abs=15)
    assert (shortfall(measured, 2000), shortfall(measured, 100)) == (None, "too slow")


def test_frames_that_a_stuck_server_never_took_are_unanswered(run):
    load = Load(seconds=2, warm_up=1, rate=10)
    measured = run(load, load.fixed_rate(lambda _: asyncio.Event().wait(), anything(), phase=0.5))
    assert (measured.results, measured.unanswered, measured.server_cpu_us) == (0, 20, None)
    assert shortfall(measured, 1e9) == "too slow"


def test_wrong_replies_errors_and_drops_are_told_apart(run):
    outcomes = iter([failure(BadFrame, 0), failure(BadFrame, 1), -1, failure(Dropped, 3), 0])

    async def call(frame):
        await asyncio.sleep(1)
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    load = Load(seconds=3.7, warm_up=0.5, patience=0.1)
    measured = run(load, load.closed_loop(call, SleeperScript(0)))
    assert (measured.errors, measured.wrong, measured.dropped) == ({"bad_frame": (2, "no good")}, 1, 1)
    assert shortfall(measured, 1e9) == "errors"


def test_a_lost_session_ends_the_run(run):
    async def call(frame):
        raise failure(SessionLost, None)

    load = Load(seconds=1e6, warm_up=1)
    with pytest.raises(SessionLost):
        run(load, load.closed_loop(call, anything()))

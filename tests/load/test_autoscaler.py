"""A real engine with workers on threads. The tests say how busy they are, and what the machine has free."""

import asyncio
import contextlib
import functools
import logging

import pytest

import streamproc
from streamproc._client.client import AsyncClient
from streamproc._engine import engine as engine_module
from streamproc._engine import machine
from streamproc._engine.engine import Engine
from streamproc._engine.fleet import Service
from streamproc._engine.storage import SqliteStorage
from streamproc._engine.stores.sqlite.table import TEMPORARY, SqliteTable
from streamproc._links import Placement
from streamproc._links.thread import ThreadLink
from streamproc._protocol.link import Usage
from streamproc._router.limits import Limits
from streamproc._router.record import Caller
from streamproc._run.embedded import Embedded

PYTHON = Usage(python=0.95, background=0.3, cpu=1.0)


class Site:
    def __init__(self, monkeypatch):
        self.free, self.has_memory = 4.0, True
        self.starts, self.fault = [], lambda handler: None
        monkeypatch.setattr(engine_module, "Machine", lambda: self)
        monkeypatch.setattr(engine_module, "LOOK_SECONDS", 3600)

    def free_cores(self, used):
        return self.free

    def has_memory_for_another(self, *_):
        return self.has_memory

    @contextlib.asynccontextmanager
    async def running(self, streams=4, workers=None, cores=4, devices=("cpu",), **settings):
        site = self

        class Count(streamproc.Handler):
            def __init__(self):
                site.starts.append(self)
                if site.fault == "start":
                    raise RuntimeError("the device is taken")

            def open(self):
                return 0

            def restore(self, snapshot):
                if site.fault == "restore" and self is not site.starts[0]:
                    raise MemoryError
                return snapshot

            def snapshot(self, state):
                return state

            async def process(self, stream, frame):
                stream.state += 1
                isinstance(site.fault, str) or site.fault(self)
                return stream.state

        placement = Placement(ThreadLink, list(devices), cores)
        storage = SqliteStorage(SqliteTable(TEMPORARY))
        self.engine = Engine([Service("count", Count, workers, settings)], placement, Limits(), storage)
        await self.engine.fleet.started
        self.pool, self.client = (
            self.engine.router.pools["count"],
            AsyncClient(Embedded(self.engine, Caller()), reconnect_for=60),
        )
        try:
            self.sessions = [await self.client.session("count") for _ in range(streams)]
            yield
        finally:
            await self.client.close()
            await self.engine.stop()

    def look(self, usage, times=3):
        for _ in range(times):
            for slot in self.pool.slots:
                slot.load.usage = usage
            self.engine._autoscaler.look()

    async def until_streams_are(self, *counts):
        while tuple(len(slot.streams) for slot in self.pool.slots) != counts:
            await asyncio.sleep(0.005)

    async def step(self):
        return [await (await each.submit(None)) for each in self.sessions]


@pytest.fixture
def site(monkeypatch):
    return Site(monkeypatch)


def asynchronous(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


@asynchronous
async def test_a_saturated_loop_gets_a_worker_which_goes_again_when_it_is_quiet(site):
    async with site.running():
        await site.step()
        site.look(PYTHON, times=2)
        site.look(Usage(), times=1)
        site.look(PYTHON, times=2)
        assert len(site.pool.slots) == 1
        site.look(PYTHON, times=1)
        await site.until_streams_are(2, 2)
        assert await site.step() == [2] * 4
        site.look(Usage(), times=299)
        assert not any(slot.draining for slot in site.pool.slots)
        site.look(Usage(), times=1000)
        await site.until_streams_are(4)
        assert await site.step() == [3] * 4


@pytest.mark.parametrize(
    ("usage", "workers"),
    [
        (Usage(python=0.5, foreground=0.5, cpu=0.5), 2),
        (Usage(python=0.05, foreground=0.95, model_on_cpu=True, cpu=1.0), 2),
        (Usage(python=0.9, background=1.0, in_full_batches=0.3, cpu=1.0), 2),
        (Usage(python=0.9, background=1.0, cpu=1.0), 1),
        (Usage(python=0.1, foreground=0.9, in_full_batches=0.1, cpu=0.1), 1),
        (Usage(python=1.0, cpu=0.02), 1),
        (Usage(python=0.6, cpu=0.6), 1),
        (Usage(python=0.05, foreground=0.75, model_on_cpu=True, cpu=1.5), 1),
    ],
    ids=[
        "half on a device",
        "on one core",
        "small batches",
        "a full device",
        "waiting",
        "asleep",
        "time to spare",
        "on all cores",
    ],
)
@asynchronous
async def test_a_worker_is_added_only_if_it_would_help(site, usage, workers):
    site.free = 0.8
    async with site.running():
        site.look(usage, times=10)
        assert len(site.pool.slots) == workers


@pytest.mark.parametrize(
    ("machine", "arguments"),
    [
        ({"free": 0.3}, {}),
        ({"has_memory": False}, {}),
        ({}, {"cores": 1}),
        ({}, {"cores": None}),
        ({}, {"workers": 1}),
        ({}, {"streams": 1}),
        ({}, {"recoverable": False}),
    ],
)
@asynchronous
async def test_no_worker_is_added_without_room_leave_or_streams_to_give_it(site, machine, arguments):
    vars(site).update(machine)
    async with site.running(**arguments):
        site.look(PYTHON, times=10)
        assert len(site.pool.slots) == 1


@asynchronous
async def test_a_scale_by_hand_ends_it(site):
    async with site.running():
        site.look(PYTHON)
        await site.client.scale("count", 2)
        site.look(PYTHON, times=10)
        site.look(Usage(), times=1000)
        assert [slot.serving for slot in site.pool.slots] == [True, True]


@asynchronous
async def test_refusals_count_as_saturation(site):
    async with site.running(streams=0, expected_load=0.5):
        site.sessions.append(await site.client.session("count", mode="live"))
        with pytest.raises(streamproc.Overloaded):
            await site.client.session("count", mode="live")
        site.look(Usage(python=0.5, cpu=0.5))
        assert len(site.pool.slots) == 2
        while not site.pool.slots[1].ready:
            await asyncio.sleep(0.005)
        await site.client.session("count", mode="live")


@asynchronous
async def test_a_worker_that_cannot_start_ends_the_growth_and_harms_nobody(site, caplog):
    async with site.running(max_streams=4):
        site.fault = "start"
        site.look(PYTHON)
        assert (len(site.pool.slots), site.pool.capacity) == (2, 4)
        await site.until_streams_are(4)
        site.look(PYTHON, times=10)
        status = await site.client.status()
        assert (len(site.starts), len(status["workers"]), status["healthy"]) == (2, 1, True)
        assert status["handlers"]["count"]["failed_starts"] == 0
        assert await site.step() == [1] * 4
    (warning,) = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert "count-1 is removed" in warning and "the device is taken" in warning


@pytest.mark.parametrize("short", [0, 1], ids=["the first worker", "the new one"])
@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA error: out of memory")])
@asynchronous
async def test_running_out_of_memory_takes_the_new_worker_away_and_fails_no_frame(site, short, error):
    def fault(handler):
        if handler is site.starts[short] and len(site.pool.slots) == 2:
            raise error

    async with site.running():
        site.look(PYTHON)
        await site.until_streams_are(2, 2)
        site.fault = fault
        assert await asyncio.gather(*[await each.submit(None) for each in site.sessions]) == [1] * 4
        await site.until_streams_are(4)
        site.look(PYTHON, times=10)
        assert [slot.id for slot in site.pool.slots] == ["count-0"]


@asynchronous
async def test_a_new_worker_without_the_memory_to_restore_a_stream_loses_none(site):
    async with site.running():
        await site.step()
        site.fault = "restore"
        site.look(PYTHON)
        await site.until_streams_are(4)
        assert await site.step() == [2] * 4


@asynchronous
async def test_draining_a_new_worker_that_then_fails_to_start_leaves_one(site):
    async with site.running():
        site.fault = "start"
        site.look(PYTHON)
        site.engine.fleet.drain("count-1", False, [])
        await site.until_streams_are(4)
        assert await site.step() == [1] * 4


@asynchronous
async def test_a_frame_that_is_too_large_for_any_worker_fails_and_costs_one_at_most(site):
    def fault(handler):
        raise MemoryError

    async with site.running(streams=6):
        for counts in (3, 3), (2, 2, 2):
            site.look(PYTHON)
            await site.until_streams_are(*counts)
        site.fault = fault
        with pytest.raises(streamproc.HandlerError, match="MemoryError"):
            await (await site.sessions[0].submit(None))
        assert [slot.serving for slot in site.pool.slots] == [True, True]


@asynchronous
async def test_streams_that_are_on_their_way_count_in_the_next_balance(site):
    async with site.running(streams=8, workers=1):
        router = site.engine.router
        router.balance, balance = lambda pool: None, router.balance
        await site.client.scale("count", 4)
        for serving in 2, 3, 4:  # as if each had become ready before the earlier moves were over
            for at, slot in enumerate(site.pool.slots):
                slot.frozen = at >= serving
            balance(site.pool)
        await site.until_streams_are(2, 2, 2, 2)


@asynchronous
async def test_streams_leave_a_saturated_worker_for_an_idle_one(site):
    async with site.running(workers=2):
        busy, idle = site.pool.slots
        heavy = set(busy.streams.values())
        for slot, share in (busy, 0.5), (idle, 0.0):
            for stream in slot.load.streams.values():
                stream.note(60, share, share)
            slot.load.expect(0)
        site.look(Usage(), times=8)
        while [len(heavy & set(slot.streams.values())) for slot in (busy, idle)] != [1, 1]:
            await asyncio.sleep(0.005)
        assert await site.step() == [1] * 4


@pytest.mark.parametrize(
    ("quota", "cores"), [("max 100000", 8), ("150000 100000", 2), ("9900000 100000", 8), (None, 8)]
)
def test_a_containers_quota_bounds_the_cores(monkeypatch, tmp_path, quota, cores):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_own_cores", lambda: set(range(8)))
    if quota:
        (tmp_path / "cpu.max").write_text(f"{quota}\n")
    assert machine.cores() == cores
    assert machine.Machine().free_cores(used=cores) <= 0


@pytest.mark.parametrize(("limit", "fits"), [("max", True), (2**20, False)])
def test_a_containers_limit_bounds_the_memory(monkeypatch, tmp_path, limit, fits):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_resident", lambda pid: 2**20)
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    assert machine.Machine().has_memory_for_another(1, [1]) == fits

"""How one worker's threads, loop and batches are shared. All but the last few run on a fake clock."""

import sys
import threading
import types

import pytest

import streamproc
from streamproc._protocol import codec, link
from streamproc._worker.activity_table import ActivityTable
from streamproc._worker.command_source import Mailbox
from streamproc._worker.context import WorkerContext
from streamproc._worker.runner import PoisonedDevice, Runner
from streamproc._worker.work_queue import Tenant, Work, WorkQueue
from streamproc._worker.worker import Worker
from streamproc.testing._inline import _InlinePool

NO_OPTIONS = codec.encode(None)


def opening(key, space=""):
    return link.OpenStream(key, str(key), str(key), NO_OPTIONS, False, False, [], 0, 0, 0, 0, space)


def frame(key, seq, data):
    return link.RunFrame(key, seq, memoryview(codec.encode(data)), 0, False, "", None, 0)


class Bench:
    """A worker whose handler spends the fake clock's time."""

    LIGHT = 10_000

    def __init__(self):
        bench, self.now, self.messages = self, 0.0, []

        class Spender(streamproc.Handler):
            recoverable = False

            async def process(self, stream, frame):
                bench.now += frame.get("seconds", 0.0001)
                for _ in range(frame.get("partials", 0)):
                    stream.emit(bytes(100_000))
                for _ in range(frame.get("calls", 1)):
                    await self.model.map(range(frame.get("items", 1)))

            @streamproc.batched(max_size=16, key=lambda item: item % bench.shapes)
            def model(self, items):
                bench.now += 0.02
                return items

        self.shapes = 1
        context = WorkerContext(
            Spender(), link.Spec("", None), self.messages.append, ActivityTable().new_row(), _InlinePool
        )
        self.worker = Worker(context, lambda: self.now, lambda: None)

    def step(self):
        if self.worker.advance() and (batch := self.worker.next_batch()):
            self.worker.run(batch)
            self.worker.finish(batch)

    def wait_for(self, key, seq, data):
        started = self.now
        self.worker.receive([frame(key, seq, data)])
        while not any(type(e) is link.FrameDone and e.key == key for each in self.messages for e in each):
            self.messages.clear()
            self.step()
        self.messages.clear()
        return self.now - started


@pytest.mark.parametrize("light_key", ["the same", "another"])
@pytest.mark.parametrize(
    ("streams", "heavy", "shapes"),
    [
        (1, {"seconds": 0.3}, 1),
        (300, {"seconds": 0.05}, 1),
        (4, {"items": 3000}, 1),
        (4, {"items": 300}, 300),
    ],
    ids=["one slow stream", "many streams", "long maps", "many shapes"],
)
def test_a_light_stream_passes_a_heavy_clients_work(streams, heavy, shapes, light_key):
    bench = Bench()
    bench.shapes = shapes
    bench.worker.receive([opening(bench.LIGHT, light_key), *(opening(k, "the same") for k in range(streams))])
    bench.wait_for(bench.LIGHT, 0, {})
    bench.worker.receive([frame(key, seq, heavy) for key in range(streams) for seq in range(60)])
    waits = [bench.wait_for(bench.LIGHT, seq, {"calls": 3}) for seq in range(1, 40)]
    assert max(waits) < 1
    assert sum(task.frames.backlog for task in bench.worker.tasks.values()) > streams


@pytest.mark.parametrize("keys", [1, 2])
@pytest.mark.parametrize("seconds", [0.003, 0.05, 0.2])
def test_streams_that_were_cheap_and_turn_costly_do_not_shut_out_another_key(seconds, keys):
    bench, heavy = Bench(), range(600)
    bench.worker.receive([opening(bench.LIGHT, "light"), *(opening(key, str(key % keys)) for key in heavy)])
    bench.worker.receive([frame(key, 0, {"seconds": 0, "calls": 0}) for key in heavy])
    bench.wait_for(bench.LIGHT, 0, {"seconds": 0.002})
    bench.worker.receive([frame(key, 1, {"seconds": seconds, "calls": 0}) for key in heavy])
    waits = [bench.wait_for(bench.LIGHT, seq, {"seconds": 0.002}) for seq in range(1, 5)]
    assert max(waits) < 1


def test_a_light_stream_that_never_rests_leaves_a_heavy_one_its_share():
    bench = Bench()
    bench.worker.receive([opening(1, "heavy"), opening(2, "light"), frame(2, 0, {"calls": 10**6})])
    assert sum(bench.wait_for(1, seq, {"seconds": 0.3}) for seq in range(10)) < 10 * 0.3 * 4


def test_partials_leave_as_they_are_made_even_without_an_await():
    bench = Bench()
    bench.worker.receive([opening(1), frame(1, 0, {"partials": 100})])
    while not bench.worker.tasks[1].calls:
        bench.step()
    sizes = [sum(len(e.data) for e in each if type(e) is link.FramePartial) for each in bench.messages]
    assert sum(sizes) > 10**7 and max(sizes) < 1.2 * 2**20


def queued(queue, tenant, now, count=1):
    for seq in range(count):
        queue.add(work := Work(link.DECODE, tenant, seq, print), now)
    return work


def started(queue, now):
    return list(iter(lambda: queue.take(now), None))


def test_slow_work_takes_few_threads_and_shuts_out_no_other_key_and_no_light_stream():
    queue = WorkQueue(size=2, spare=64)
    for key in range(100):
        queued(queue, Tenant(key, "heavy"), 0, count=4)
    assert len(started(queue, 0)) == 2
    counts = [len(started(queue, tenth / 10)) for tenth in range(1, 600)]
    assert (sum(counts[:90]), sum(counts)) == (2, 6)
    stranger, known = Tenant(100, "other"), Tenant(101, "heavy", {link.DECODE: 0.001})
    lights = [queued(queue, tenant, 60) for tenant in (stranger, known)]
    assert set(started(queue, 60)) == set(lights)


def test_two_keys_share_crowded_threads_evenly_whatever_their_streams():
    queue, served, now = WorkQueue(size=1, spare=0), [], 0.0
    for key in range(220):
        queued(queue, Tenant(key, "many" if key < 200 else "few"), now)
    for _ in range(3000):
        work = queue.take(now)
        queue.finished(work, now := now + 0.02)
        served.append(work.space)
        queued(queue, work.tenant, now)
    assert 0.4 < served[1000:].count("few") / 2000 < 0.6


def test_work_that_was_cheap_and_turns_costly_does_not_shut_out_another_key():
    queue, now = WorkQueue(size=1, spare=64), 0.0
    for key in range(600):
        queued(queue, Tenant(key, "heavy", {link.DECODE: 0.0}), now)
    light, waits = Tenant(600, "light", {link.DECODE: 0.005}), []
    queued(queue, light, now)
    while len(waits) < 5:
        work = queue.take(now)
        queue.finished(work, now := now + (0.005 if work.tenant is light else 0.05))
        if work.tenant is light:
            waits.append(now - work.since)
            queued(queue, light, now)
    assert max(waits) < 0.3


def test_a_snapshot_does_not_wait_for_a_handlers_threads(stack):
    gate = threading.Event()

    class Blocking(streamproc.Handler):
        def open(self):
            return bytes(2**20 + 1)

        async def process(self, stream, frame):
            await stream.run_in_thread(gate.wait)

    client = stack.enter_context(streamproc.local(Blocking))
    for _ in range(70):  # more than one key can have threads, and each open takes a snapshot
        stack.enter_context(client.session("blocking")).submit(0)
    gate.set()


def test_a_background_call_lets_other_streams_run_and_halves_around_a_bad_item(stack):
    entered, gate, threads = threading.Event(), threading.Event(), set()

    class Overlapping(streamproc.Handler):
        async def process(self, stream, frame):
            stream.emit(frame)
            return frame if frame == "plain" else await self.model(frame)

        @streamproc.batched(background=True)
        def model(self, items):
            threads.add(threading.current_thread())
            entered.set()
            gate.wait()
            if "bad" in items:
                raise ValueError("bad")
            return [len(items)] * len(items)

    client = stack.enter_context(streamproc.local(Overlapping))
    first, plain, *others = [stack.enter_context(client.session("overlapping")) for _ in range(6)]
    stack.callback(gate.set)
    running = first.submit("first")
    entered.wait()
    waiting = []
    for session, item in zip(others, ["a", "b", "c", "bad"], strict=True):
        waiting.append(session.submit(item))
        next(waiting[-1].partials())
    assert plain.submit("plain").result() == "plain"
    gate.set()
    assert [future.result() for future in (running, *waiting[:3])] == [1, 2, 2, 1]
    with pytest.raises(streamproc.HandlerError, match="ValueError: bad"):
        waiting[3].result()
    assert len(threads) == 1


@pytest.mark.parametrize("where", ["decode", "process", "thread", "batch", "snapshot"])
def test_a_fault_that_breaks_the_device_ends_the_worker_and_is_on_the_board(monkeypatch, where):
    broken = []

    def zeros(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def fault(here):
        if here == where:
            broken.append(here)
            raise streamproc.BadFrame("it does not decode")

    class Faulty(streamproc.Handler):
        def decode(self, data):
            fault("decode")

        async def process(self, stream, frame):
            fault("process")
            await stream.run_in_thread(fault, "thread")
            await self.model(0)
            stream.state = "done"
            stream.checkpoint()

        @streamproc.batched(background=True)
        def model(self, items):
            fault("batch")
            return items

        def snapshot(self, state):
            if state:
                fault("snapshot")

    torch = types.SimpleNamespace(zeros=zeros, OutOfMemoryError=MemoryError, Tensor=types.SimpleNamespace)
    torch.nn = types.SimpleNamespace(Module=types.SimpleNamespace)
    monkeypatch.setitem(sys.modules, "torch", torch)
    mailbox, table = Mailbox(), ActivityTable()
    mailbox.put([[opening(7), frame(7, 0, 0)]])
    with pytest.raises(PoisonedDevice, match="cuda:0 no longer works"):
        Runner(link.Spec("faulty", Faulty, device="cuda:0"), mailbox, lambda _: None, table).run()
    mailbox.put([None])
    assert broken == [where]
    assert (7, 0) in {(key, seq) for _, kind, key, seq, *_ in table.read() if kind != link.IDLE}

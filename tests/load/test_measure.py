"""A real worker on a fake clock, and the router's reading of it."""

import math

import pytest

import streamproc
from streamproc._protocol import codec, link
from streamproc._router.limits import Limits
from streamproc._router.load import StreamLoad
from streamproc._router.placement import WorkerPool
from streamproc._router.record import StreamName
from streamproc._worker.activity_table import ActivityTable
from streamproc._worker.context import WorkerContext
from streamproc._worker.worker import Worker
from streamproc.testing._inline import _InlinePool


class Rig:
    """A batch takes `fixed` seconds and `each` for an item, on the processor or on a device."""

    def __init__(self, fixed=0.0, each=0.0, on_cpu=False, max_size=16):
        rig, self.now, self.cpu = self, 0.0, 0.0

        class Spender(streamproc.Handler):
            recoverable = False

            async def process(self, stream, frame):
                rig.spend(frame.get("python", 0) + frame.get("first", 0) * (stream.seq == 0), True)
                await self.model.map(range(frame.get("items", 0)))
                with stream.optional():
                    await self.model.map(range(frame.get("optional", 0)))

            @streamproc.batched(max_size=max_size)
            def model(self, items):
                rig.spend(fixed + each * len(items), on_cpu)
                return items

        self.events, self.sources, self.seqs, self.done = [], {}, {}, {}
        row = ActivityTable().new_row()
        context = WorkerContext(Spender(), link.Spec("", None), self.events.extend, row, _InlinePool)
        self.worker = Worker(context, lambda: self.now, lambda: None)
        self.pool = WorkerPool("", Limits())
        self.slot = self.pool.add_slot("", "cpu", lambda slot: None)
        self.slot.started(link.WorkerReady(0, link.Traits(64, None, False, False)))
        self.load = self.slot.load

    def spend(self, seconds, on_cpu):
        self.now += seconds
        self.cpu += seconds * on_cpu

    def add(self, fps, live=True, window=8, **frame):
        """A camera, or with no `fps` a file."""
        live = live and bool(fps)
        key = self.slot.enter(StreamName("", "", str(len(self.seqs))), StreamLoad(live))
        self.worker.receive([link.OpenStream(key, "", "", codec.encode(None), False, live, [], 0, 0, 0, 0)])
        self.sources[key], self.seqs[key], self.done[key] = [self.now, fps, codec.encode(frame), window], 0, 0
        return key

    def run(self, seconds):
        """Gives each stream's results a second."""
        worker, end, before = self.worker, self.now + seconds, dict(self.done)
        while self.now < end:
            for key, source in self.sources.items():
                due, fps, data, window = source
                while due <= self.now if fps else self.seqs[key] - self.done[key] < window:
                    worker.receive(
                        [link.RunFrame(key, self.seqs[key], memoryview(data), 0, False, "", None, 0)]
                    )
                    self.seqs[key] += 1
                    due = source[0] = due + 1 / (fps or 1)
            if worker.seconds_until_due() != 0:
                self.now += 0.001
                worker.meter.waited += 0.001
            if self.now >= worker.meter.due_at:
                self.slot.note_usage(worker.meter.report(self.now, self.cpu, "cpu"), 2)
                worker.receive(self.slot.take_commands())
            if worker.advance() and (batch := worker.next_batch()):
                worker.run(batch)
                worker.finish(batch)
            while self.events:
                if type(event := self.events.pop()) is link.FrameDone:
                    self.done[event.key] += 1
        return {key: (count - before[key]) / seconds for key, count in self.done.items()}


def near(value):
    return pytest.approx(value, abs=0.04)


def test_each_stream_is_charged_its_own_work():
    rig = Rig(each=0.01, on_cpu=True)
    light, heavy = rig.add(10, python=0.005), rig.add(10, python=0.01, items=3)
    rig.run(25)
    assert [rig.load.streams[key].busy for key in (light, heavy)] == [near(0.05), near(0.4)]
    assert rig.load.shown == rig.load.needed == near(0.45)


def test_optional_work_is_load_and_no_need():
    rig = Rig(each=0.02, on_cpu=True)
    rig.add(10, items=1, optional=3)
    rig.run(5)
    assert (rig.load.shown, rig.load.needed, rig.pool.expected_load) == (near(0.8), near(0.2), near(0.2))


def test_a_stream_that_comes_in_bursts_needs_more_than_a_steady_one():
    least = []
    for fps in 10, 0.2:
        rig = Rig()
        rig.add(fps, python=0.3 / fps)
        rig.run(30)
        least.append(min(rig.run(1) and rig.load.needed for _ in range(10)))
    assert least[0] == near(0.3)
    assert least[1] > 0.38


def test_a_slow_first_frame_is_not_held_against_a_stream():
    rig = Rig()
    rig.add(10, first=5, python=0.01)
    rig.run(8)
    assert rig.load.needed == near(0.1)


def test_a_new_stream_is_charged_like_the_others_until_it_has_shown_otherwise():
    rig = Rig()
    rig.add(10, python=0.03)
    rig.run(3)
    rig.add(10)
    assert rig.load.needed == near(0.6)
    rig.run(25)
    assert rig.load.needed == near(0.3)


@pytest.mark.parametrize(
    ("model", "needed"),
    [
        ({"fixed": 0.02}, 120 * 0.02 / 16),
        ({"fixed": 0.016, "each": 0.002}, 120 * 0.003),
        ({"each": 0.007}, 120 * 0.007),
        ({"fixed": 0.007, "max_size": 1}, 120 * 0.007),
        ({"fixed": 0.02, "on_cpu": True}, 1),
    ],
)
def test_a_device_that_is_busy_with_small_batches_has_room_as_far_as_larger_ones_are_cheaper(model, needed):
    rig = Rig(**model)
    for fps in 27, 29, 31, 33:
        rig.add(fps, items=1)
    rig.run(25)
    assert rig.load.shown > 0.8
    assert rig.load.needed == near(needed)


@pytest.mark.parametrize("file", [{"items": 1}, {"python": 0.02}, {"items": 1, "window": 1}])
def test_files_get_what_a_camera_leaves_and_all_once_it_has_gone(file):
    rig = Rig(each=0.02, on_cpu=True)
    camera, files = rig.add(25, items=1), [rig.add(0, **file) for _ in range(4)]
    rig.run(15)
    rates = rig.run(10)
    assert rates[camera] > 23
    assert 0.3 < sum(rates[key] for key in files) * 0.02 < 0.5
    assert min(rates[key] for key in files) > 3
    del rig.sources[camera]
    rig.slot.evict(camera)
    rig.run(1)
    assert sum(rig.run(5).values()) * 0.02 == near(1)


@pytest.mark.parametrize("window", [1, 4])
@pytest.mark.parametrize("camera", [{}, {"python": 0.02}])
def test_files_that_give_way_still_share_batches(window, camera):
    rig = Rig(fixed=0.02, max_size=32)
    files = [rig.add(0, window=window, items=1) for _ in range(32)]
    alone = sum(rig.run(2).values())
    rig.add(5, **camera)
    rig.run(8)
    rates = rig.run(2)
    assert sum(rates[key] for key in files) > 0.65 * alone


def test_frames_that_cost_nothing_do_not_wait_for_a_files_debt():
    rig = Rig(each=1.5, on_cpu=True)
    rig.add(10, python=0.07)
    rig.run(3)
    file = rig.add(0, items=1)
    while rig.worker.tasks[file] not in rig.worker._throttle.held or rig.worker._throttle._credit > -1:
        rig.run(0.01)
    light = rig.add(0, window=3, python=0.0001)
    assert rig.run(0.2)[light] * 0.2 >= 3


def test_single_calls_are_load_and_are_not_charged_to_a_camera():
    rig = Rig()
    rig.add(10, python=0.01)
    for _ in range(100):
        call = rig.add(1, live=False, python=0.07)
        rig.run(0.1)
        del rig.sources[call]
        rig.slot.evict(call)
        rig.worker.receive(rig.slot.take_commands())
    assert (rig.load.shown, rig.load.needed) == (near(0.8), near(0.1))


def test_files_go_on_beside_cameras_that_want_everything():
    rig = Rig(each=0.02, on_cpu=True)
    rig.add(100, items=1)
    file = rig.add(0, items=1)
    rig.run(10)
    assert rig.run(10)[file] * 0.02 == near(0.1)


def test_a_stream_that_rests_between_frames_does_not_wait_behind_files():
    rig = Rig(each=0.1, on_cpu=True, max_size=1)
    rig.add(7, items=1)
    for _ in range(5):
        rig.add(0, items=1)
    rig.run(10)
    user = rig.add(2, live=False, python=0.01)
    assert rig.run(10)[user] >= 1.9


def test_a_file_that_is_held_back_is_released_at_once():
    rig = Rig(each=1, on_cpu=True)
    rig.add(1, python=0.8)
    file = rig.add(0, items=1)
    while rig.worker.tasks[file] not in rig.worker._throttle.held:
        rig.run(0.001)
    rig.worker.receive([link.Release(file)])
    for _ in range(2):
        rig.worker.advance()
    assert file not in rig.worker.tasks


@pytest.mark.parametrize(
    ("lag", "behind", "healthy"), [(0.9, False, True), (2, True, True), (6, True, False)]
)
def test_lasting_lag_fills_a_worker_and_then_makes_it_unhealthy(lag, behind, healthy):
    rig = Rig()
    for _ in range(2):
        rig.add(10, python=0.03)
    rig.run(3)
    for second in range(4):
        assert not rig.load.is_behind
        for stream in rig.load.streams.values():
            stream.note_lag(lag, second)
        rig.run(0.6)
    assert (math.isclose(rig.load.needed, 1), rig.pool.healthy) == (behind, healthy)


def test_streams_go_where_the_load_is_least_and_else_where_they_are_fewest():
    rig = Rig()
    rig.add(10, python=0.06)
    rig.run(3)
    other = rig.pool.add_slot("other", "cpu", lambda slot: None)
    other.started(link.WorkerReady(0, link.Traits(64, None, False, False)))
    for number in range(5):
        (idle := StreamLoad(False)).note(2, 0.01, 0.01)
        other.enter(StreamName("", "", f"idle {number}"), idle)
    assert [rig.pool.choose(None, None, real_time) for real_time in (False, True)] == [other, other]
    rig.sources.clear()
    rig.run(10)
    assert rig.pool.choose(None, None, True) is other  # the camera may only have paused
    rig.run(30)
    assert rig.pool.choose(None, None, False) is rig.slot

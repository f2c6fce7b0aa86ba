"""A background method's queues, on a fake clock and a device that moves only when told to."""

from collections import deque

import pytest

import streamproc
from streamproc._protocol import link
from streamproc._worker.activity_table import ActivityTable
from streamproc._worker.context import WorkerContext
from streamproc._worker.worker import Worker
from tests.engine.worker.test_fairness import frame, opening

LIGHT, HEAVY = 100, range(1, 17)


class Device:
    """A worker, and the `Pool` of its background method."""

    busy = False

    def __init__(self, seconds):
        device, self.now, self.items, self.events = self, 0.0, [], []

        class Shapes(streamproc.Handler):
            async def process(self, stream, frame):
                await self.model.map(frame)

            @streamproc.batched(max_size=4, key=str, background=True)
            def model(self, items):
                device.now += seconds
                device.items += items
                return items

        self._queue, self._row = deque(), ActivityTable().new_row()
        context = WorkerContext(Shapes(), link.Spec("", None), self.events.extend, self._row, lambda *_: self)
        context.snapshot_size = 0
        self.worker = Worker(context, lambda: self.now, lambda: None)
        self.worker.receive([opening(key, "heavy") for key in HEAVY] + [opening(LIGHT, "light")])

    def submit(self, work):
        self._queue.append(work)

    def run(self, batches):
        for _ in range(batches):
            while self.worker.seconds_until_due() == 0:
                if self.worker.advance():
                    assert self.worker.next_batch() is None
            if self._queue:
                self._queue.popleft().run(self._row, lambda: None, lambda: None)

    def outcomes(self, key):
        return [
            type(each)
            for each in self.events
            if type(each) in (link.FrameDone, link.FrameFailed) and each.key == key
        ]


@pytest.mark.parametrize("seconds", [0.02, 0.5])
@pytest.mark.parametrize("why", ["another shape", "a suspect"])
def test_full_batches_do_not_pass_a_short_queue_for_ever(seconds, why):
    device = Device(seconds)
    device.worker.receive([frame(key, seq, ["wide"]) for key in HEAVY for seq in range(60)])
    device.run(10)
    light = frame(LIGHT, 0, ["tall" if why == "another shape" else "wide"])
    light.crashes = int(why == "a suspect")
    device.worker.receive([light])
    device.run(8)
    assert device.outcomes(LIGHT) == [link.FrameDone]


def test_the_rest_of_a_cancelled_map_does_not_run():
    device = Device(0.02)
    device.worker.receive([frame(LIGHT, 0, ["wide"] * 1000)])
    device.run(3)
    device.worker.receive([link.CancelFrame(LIGHT, 0, "cancelled")])
    device.run(100)
    assert device.outcomes(LIGHT) == [link.FrameFailed] and len(device.items) <= 5 * 4

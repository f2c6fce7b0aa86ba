"""Streams that answer each result with a frame are split into groups, where the worker has the time."""

import heapq
import math

import pytest

import streamproc
from streamproc._protocol import link
from streamproc._worker.activity_table import ActivityTable
from streamproc._worker.context import WorkerContext
from streamproc._worker.worker import Worker
from streamproc.testing._trials import _Inline
from tests.engine.worker.test_fairness import frame, opening


class Loop:
    """A worker on a fake clock. Its clients' side takes `away` seconds a frame, and answers in lumps."""

    def __init__(self, streams, *, call, item=0.0, away=0.0, delay=0.0, max_wait=0.0, items=1):
        loop, self.now, self.batches = self, 0.0, []
        self.call, self.away, self.delay, self._free_at = call, away, delay, 0.0

        class Model(streamproc.Handler):
            recoverable = False

            async def process(self, stream, frame):
                await self.step.map(range(items))

            @streamproc.batched(max_size=1024, max_wait=max_wait)
            def step(self, items):
                loop.now += loop.call + item * len(items)
                loop.batches.append(len(items))
                return items

        host = WorkerContext(Model(), link.Spec("", None), self._answer, ActivityTable().new_row(), _Inline)
        self.worker = Worker(host, lambda: self.now, lambda: None)
        self.worker.receive([opening(key) for key in range(streams)])
        self._coming = [(0.0, key, 0) for key in range(streams)]

    def _answer(self, events):
        results = [event for event in events if type(event) is link.FrameDone]
        self._free_at = max(self._free_at, self.now) + self.away * len(results)
        for result in results:
            heapq.heappush(self._coming, (self._free_at + self.delay, result.key, result.seq + 1))

    def run(self, seconds):
        """The frames a second, and the largest batch, over this long."""
        worker, end, self.batches = self.worker, self.now + seconds, []
        while self.now < end:
            due = worker.seconds_until_due()
            arrival = self._coming[0][0] - self.now if self._coming else math.inf
            if (rest := min(math.inf if due is None else due, arrival)) > 0:
                self.now += rest + 1e-9
                worker.rested(rest)
            while self._coming and self._coming[0][0] <= self.now:
                _, key, seq = heapq.heappop(self._coming)
                worker.receive([frame(key, seq, None)])
            if worker.advance() and (batch := worker.next_batch()):
                worker.run(batch)
                worker.finish(batch)
        return sum(self.batches) / seconds, max(self.batches)

    def settled(self):
        self.run(0.5)
        return self.run(0.3)


def test_the_worker_and_its_clients_work_at_the_same_time():
    rate, _ = Loop(64, call=1e-4, item=6e-5, away=1e-4).settled()
    assert rate > 0.95 / 1e-4


@pytest.mark.parametrize("call", [0.0005, 0.001, 0.002, 0.004, 0.006, 0.03])
def test_a_model_that_costs_the_same_for_any_batch_never_loses_by_it(call):
    rate, _ = Loop(64, call=call, away=5e-5).settled()
    assert rate > 0.97 * 64 / (call + 64 * 5e-5)


def test_groups_are_given_up_when_the_worker_runs_out_of_time():
    loop = Loop(64, call=2e-4, away=1e-4)
    assert loop.settled()[1] == 16
    loop.call = 0.02
    loop.run(0.5)
    assert loop.run(0.3)[1] > 16


@pytest.mark.parametrize(
    ("streams", "ways", "whole"),
    [
        (64, {"delay": 0.03}, 64),
        (64, {"away": 1e-4, "max_wait": 0.001}, 64),
        (16, {"away": 4e-4}, 16),
        (2, {"away": 2e-3, "items": 100}, 200),
    ],
    ids=["at their own pace", "a method that waits", "few streams", "few streams of many items"],
)
def test_batches_stay_whole(streams, ways, whole):
    assert Loop(streams, call=0.001, **ways).settled()[1] == whole

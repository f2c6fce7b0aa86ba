"""The batcher alone: whatever calls come, and whenever, each gets what it would get by itself."""

import math
from dataclasses import dataclass
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from streamproc import batched
from streamproc._worker.batcher import Batcher
from tests.properties.strategies import examples


@dataclass(frozen=True)
class Item:
    call: int
    index: int
    shape: int
    poisoned: bool


@dataclass(frozen=True)
class Await:
    method: int
    #: For each item, its shape and whether it is poisoned.
    items: list[tuple[int, bool]]
    alone: bool
    withdrawn: bool
    #: What follows it: seconds that pass, and whether the worker gets to take a batch.
    seconds: int
    then_take: bool


rarely = st.sampled_from([False] * 7 + [True])
awaits = st.builds(
    Await,
    method=st.integers(0, 1),
    items=st.lists(st.tuples(st.integers(0, 1), rarely), min_size=1, max_size=7),
    alone=rarely,
    withdrawn=rarely,
    seconds=st.integers(0, 2),
    then_take=st.booleans(),
)


# Crowded queues are ranked anew, which tests/engine/worker/test_fairness.py covers.
@mock.patch("streamproc._worker.batcher.CROWDED_SECONDS", math.inf)
@examples(120)
@given(st.lists(awaits, max_size=10), st.integers(1, 6), st.integers(0, 3))
def test_every_call_gets_its_own_outputs_in_order(script, max_size, max_wait):
    batcher, calls, now = Batcher(), [], 0
    #: The items that have not been in a batch yet, oldest first.
    queued = []

    def model(items):
        if any(item.poisoned for item in items):
            raise RuntimeError(items)
        return [("output", item) for item in items]

    methods = [
        batched(max_size=max_size, max_wait=max_wait)(model),
        batched(max_size=max_size, key=lambda item: item.shape)(model),
    ]

    def group(item):
        """Only the items of one group may share a batch."""
        call = script[item.call]
        return call.method, call.method and item.shape, item.call if call.alone else None

    def peers(item):
        return [other for other in queued if group(other) == group(item)]

    def withdraw(call):
        batcher.withdraw(call)
        queued[:] = [item for item in queued if item.call != call.task]

    def take():
        due = [
            item
            for item in queued
            if len(peers(item)) >= max_size
            or script[item.call].alone
            or now >= calls[item.call].since + methods[script[item.call].method].max_wait
        ]
        if (batch := batcher.take(now, everyone_waits=False)) is None:
            assert not due, "an item waits longer than it has to"
            return
        items = [call.items[index] for call, index in batch.slots]
        assert items[0].call == due[0].call, "the oldest call does not go first"
        assert items == peers(items[0])[:max_size], "a batch is mixed, out of order, too small or too large"
        queued[:] = [item for item in queued if item not in items]
        batch.run(lambda: now, lambda: None)
        batcher.finished(batch)
        for call in batch.calls:
            if call.error is not None:
                withdraw(call)

    for number, step in enumerate(script):
        items = [Item(number, index, *item) for index, item in enumerate(step.items)]
        calls.append(batcher.add(number, "", methods[step.method], items, now, step.alone))
        queued += items
        if step.withdrawn:
            withdraw(calls[-1])
        now += step.seconds
        if step.then_take:
            take()
    for _ in range(len(queued)):
        now = max(now, batcher.due_at() or 0)
        take()

    assert not queued and batcher.due_at() is None
    for step, call in zip(script, calls, strict=True):
        if step.withdrawn:
            assert call.missing == len(call.items)
        elif any(item.poisoned for item in call.items):
            (guilty,) = call.error.args[0]
            assert guilty in call.items and guilty.poisoned
        else:
            assert (call.outputs, call.missing, call.error) == (model(call.items), 0, None)

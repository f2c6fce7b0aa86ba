import random
from typing import ClassVar

import numpy as np
import pytest

import streamproc
from streamproc.testing import CheckFailed, check_handler

FRAMES = [1.0, 5.0, 2.0, 8.0, 3.0, 4.0]


class Good(streamproc.Handler):
    def open(self, start=0.0):
        return {"total": start}

    async def process(self, stream, frame):
        stream.state["total"] += await self.scale(frame) + random.Random(stream.seed).random()
        return {"total": np.float32([stream.state["total"]])}

    @streamproc.batched(max_wait=1000)
    def scale(self, items):
        return [2 * item + 1e-9 * len(items) for item in items]  # rounding is allowed


class StateOnTheClass(Good):
    shared: ClassVar = {"total": 0.0}

    def open(self):
        return self.shared


class StateOnTheHandler(Good):
    def open(self):
        self.previous = 0.0

    async def process(self, stream, frame):
        change, self.previous = frame - self.previous, frame
        return change


class Unseeded(Good):
    async def process(self, stream, frame):
        return frame + random.random()


class RandomWeights(Good):
    def __init__(self):
        self.weight = random.random()

    async def process(self, stream, frame):
        return frame * self.weight


class NormalisesOverTheBatch(Good):
    @streamproc.batched
    def scale(self, items):
        return [item / max(items) for item in items]


class ForgetfulSnapshot(Good):
    def snapshot(self, state):
        return {"total": 0.0}

    def restore(self, snapshot):
        return snapshot


class Raises(Good):
    async def process(self, stream, frame):
        return 1 / (frame - 2)


class History(streamproc.Handler):
    def open(self):
        return []

    async def process(self, stream, frame):
        stream.state.append(frame)
        return await self.mean(stream.state)

    @streamproc.batched
    def mean(self, histories):
        return [sum(each) / len(each) for each in histories]


class PadsWithoutAMask(History):
    @streamproc.batched(max_size=2)
    def mean(self, histories):
        return [sum(each) / max(map(len, histories)) for each in histories]


class CutsToTheShortest(History):
    @streamproc.batched
    def mean(self, histories):
        return [sum(each[-min(map(len, histories)) :]) for each in histories]


class TakesTheLastLength(History):
    @streamproc.batched
    def mean(self, histories):
        return [sum(each) / len(histories[-1]) for each in histories]


class PadsAtTheClose(PadsWithoutAMask):
    async def process(self, stream, frame):
        stream.state.append(frame)

    async def close(self, stream):
        return await self.mean(stream.state)


@pytest.mark.filterwarnings("ignore:.*top level")
@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("base", [PadsWithoutAMask, CutsToTheShortest, TakesTheLastLength, PadsAtTheClose])
def test_a_fault_that_needs_streams_of_different_ages_is_caught(base, count):
    class Sound(History):
        pass

    class Faulty(base):
        pass

    check_handler(Sound, FRAMES[:count])
    with pytest.raises(CheckFailed, match=r"older and younger streams, .*\n.*without a mask"):
        check_handler(Faulty, FRAMES[:count])


def test_a_sound_handler_passes():
    assert check_handler(Good, FRAMES, options={"start": 3.0}) is None


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (StateOnTheClass, r"second time, frame 0's result\['total'\] is .*\n.*state outside"),
        (StateOnTheHandler, r"taking turns .*\n.*state outside"),
        (Unseeded, "not seeded"),
        (RandomWeights, r"fresh process .*\n.*not seeded"),
        (NormalisesOverTheBatch, "depend on what else is in the batch"),
        (ForgetfulSnapshot, r"before frame 1, .*\n.*snapshot leaves something out"),
        (Raises, "frame 2 failed: ZeroDivisionError"),
    ],
)
def test_a_fault_is_caught_and_named(handler, message):
    with pytest.raises(CheckFailed, match=message):
        check_handler(handler, FRAMES)


def test_a_class_that_no_fresh_process_can_load_is_checked_here_with_a_warning():
    class Local(NormalisesOverTheBatch):
        pass

    with pytest.warns(UserWarning, match="top level"), pytest.raises(CheckFailed, match="batch"):
        check_handler(Local, FRAMES)


def test_large_checkpointed_results_wait_for_no_store():
    class Large(streamproc.Handler):
        async def process(self, stream, frame):
            stream.checkpoint()
            return bytes(2**21 + 1) if stream.seq < 4 else 1 / 0

    with pytest.warns(UserWarning, match="top level"), pytest.raises(CheckFailed, match="frame 4 failed"):
        check_handler(Large, FRAMES)

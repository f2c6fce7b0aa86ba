"""Where frames spend their time: which frames are timed or traced, and the means of the results."""

import math
import random
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from streamproc._protocol import link
from streamproc._router.record import Identity

#: About how many of a handler's frames are timed in a second. Its streams share them evenly.
_SAMPLES_PER_SECOND = 100
#: A caller decides whether its frames are traced, so each API key's traces need a bound.
_TRACES_PER_SECOND = 100
#: Roughly how far back the means look.
_MEAN_SECONDS = 10.0
_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-([0-9a-f]{2})")


class TimedFrame(NamedTuple):
    identity: Identity
    worker: str
    event: link.FrameTimed
    #: By stage, with every stage. They add up to the time from the frame's arrival until now.
    seconds: dict[str, float]


class StageMeans:
    """The recent mean seconds that a frame spends in each stage."""

    __slots__ = ("_sums", "_updated", "_weight")

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._weight = self._updated = 0.0

    def add(self, seconds: dict[str, float], weight: int, now: float) -> None:
        fading, sums = math.exp(min(0.0, self._updated - now) / _MEAN_SECONDS), self._sums
        self._sums = {stage: sums.get(stage, 0.0) * fading + each * weight for stage, each in seconds.items()}
        self._weight, self._updated = self._weight * fading + weight, now

    def read(self) -> dict[str, float] | None:
        return {stage: round(total / self._weight, 6) for stage, total in self._sums.items()} or None


class Sampler:
    def __init__(self) -> None:
        #: The share of frames that are traced, unless their caller has decided. None traces nothing at all.
        self.trace_ratio: float | None = None
        self.observers: list[Callable[[TimedFrame], None]] = []
        self._random = random.Random(0)
        self._traces: Counter[str] = Counter()
        self._second_ends = 0.0

    def frames_until_next(self, rate: float, streams: int) -> int:
        """For a stream with this many frames a second. It varies, so as not to fall in step with a cycle."""
        return self._random.randint(1, longest_gap(rate, streams))

    def trace(self, space: str, traceparent: str, now: float) -> str | None:
        """None if the frame is not to be traced, and else its parent, or "" if it has no valid one."""
        if self.trace_ratio is None:
            return None
        parent = _TRACEPARENT.fullmatch(traceparent)
        if not (int(parent[1], 16) & 1 if parent else self._random.random() < self.trace_ratio):
            return None
        if now >= self._second_ends:
            self._traces, self._second_ends = Counter(), now + 1
        self._traces[space] += 1
        return None if self._traces[space] > _TRACES_PER_SECOND else traceparent if parent else ""


def longest_gap(rate: float, streams: int) -> int:
    """In frames, between two that are timed. The mean gap is half of it."""
    return max(1, round(2 * rate * streams / _SAMPLES_PER_SECOND) - 1)


def stage_seconds(event: link.FrameTimed, now: float) -> dict[str, float]:
    waited = max(0.0, now - event.sample.received - sum(event.seconds.values()))
    return dict.fromkeys(link.STAGES, 0.0) | event.seconds | {"queue": waited}

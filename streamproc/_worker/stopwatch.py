"""Measures where the time of one sampled frame goes. Other frames pay nothing for it."""

import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from streamproc._calls import ThreadCall
from streamproc._protocol import link

#: A generation makes a model call for each token, which no trace should list in full.
_MAX_INTERVALS = 64


class Stopwatch:
    def __init__(self, sample: link.Sample, clock: Callable[[], float]) -> None:
        self._sample, self._clock = sample, clock
        self._seconds: dict[str, float] = {}
        self._intervals: list[link.Interval] = []
        #: When the latest interval ended.
        self._mark = 0.0

    def _add(self, stage: str, start: float, end: float, method: str = "", batch_size: int = 0) -> None:
        self._seconds[stage] = self._seconds.get(stage, 0.0) + end - start
        self._mark = end
        if self._sample.traced and len(self._intervals) < _MAX_INTERVALS:
            self._intervals.append(link.Interval(stage, start, end, method, batch_size))

    def timed(self, stage: str, fn: Callable[..., Any]) -> Callable[..., Any]:
        """The function, with its time counted towards the stage. It may be called on any thread."""

        def call(*args: Any) -> Any:
            start = self._clock()
            try:
                return fn(*args)
            finally:
                self._add(stage, start, self._clock())

        return call

    @types.coroutine
    def process(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await the handler's `process`, and count its code between awaits, and its threads."""
        step, value = coroutine.send, None
        while True:
            try:
                awaited = self.timed("process", step)(value)
            except StopIteration as stop:
                return stop.value
            if type(awaited) is ThreadCall:
                awaited = ThreadCall(self.timed("process", awaited.fn), awaited.args)
            try:
                step, value = coroutine.send, (yield awaited)
            except GeneratorExit:
                coroutine.close()
                raise
            except BaseException as error:
                step, value = coroutine.throw, error

    def note_batch(self, method: str, size: int, start: float, end: float) -> None:
        """A batch that held some of the frame's items has run."""
        if start > self._mark:
            self._add("batch_wait", self._mark, start)
        self._add("model", max(start, min(self._mark, end)), end, method, size)

    def report(self, key: int, outcome: link.FrameDone | link.FrameFailed) -> link.FrameTimed:
        code = outcome.code if isinstance(outcome, link.FrameFailed) else ""
        return link.FrameTimed(
            key, outcome.seq, self._sample, code, dict(self._seconds), list(self._intervals), self._clock()
        )

"""The one measure of load, which decides placement, admission and the number of workers.

A worker's load is its use of whichever runs out first: its loop, its model, or its share of the cores.
That is split among its streams by the work done for each. What a real-time stream *needs* leaves out its
optional work, and assumes that a device would run fuller batches if it had more streams.
"""

import math
from dataclasses import dataclass

from streamproc._protocol import link

#: How far back the averages look. The long one spans several sentences of a talker.
_SHORT_SECONDS, _LONG_SECONDS = 2.0, 15.0
#: A new stream is charged at least what is expected of it for this long, and ever less for as long again.
_YOUNG_SECONDS = 8.0
#: A stream has been measured once this much time has counted. Less is averaged as if it were this much.
_MEASURED_SECONDS = 1.0
#: A real-time stream is behind once its lag has stayed over this for so long.
_LAG_SECONDS, _BEHIND_SECONDS = 1.0, 3.0
#: Files get what real-time streams leave of this share of a worker, and never less than the second.
_FILES_UP_TO, _FILES_AT_LEAST = 0.9, 0.1
#: Real-time streams that need less than this are served well enough by their fair share.
_NEGLIGIBLE = 0.02


class _Average:
    """A moving average over time, which does not start near zero."""

    __slots__ = ("_horizon", "_seconds", "_total")

    def __init__(self, horizon: float) -> None:
        self._horizon, self._total, self._seconds = horizon, 0.0, 0.0

    def add(self, value: float, seconds: float) -> float:
        kept = math.exp(-seconds / self._horizon)
        self._total, self._seconds = self._total * kept + value * seconds, self._seconds * kept + seconds
        return self._total / max(self._seconds, _MEASURED_SECONDS)


class StreamLoad:
    """One stream's share of a worker. It belongs to the session, so it outlasts moves and crashes."""

    def __init__(self, real_time: bool) -> None:
        self.real_time = real_time
        #: All its work lately.
        self.busy = 0.0
        #: For how long it has been measured, which begins after its first frame.
        self._measured = 0.0
        self._busy, self._short, self._long = map(_Average, (_SHORT_SECONDS, _SHORT_SECONDS, _LONG_SECONDS))
        self.needed_lately = self.needed_usually = 0.0
        #: Of what it needs lately, around what it needs usually.
        self.variance, self._variance = 0.0, _Average(_LONG_SECONDS)
        self._lags_since: float | None = None
        #: Its lag if it is behind, else 0.
        self.behind = 0.0

    @property
    def is_measured(self) -> bool:
        return self._measured >= _MEASURED_SECONDS

    def reserved(self, expected: float) -> float:
        """What it needs, as far as that is known."""
        youth = min(1.0, 2 - self._measured / _YOUNG_SECONDS)
        return max(self.needed_usually, expected * youth) if self.real_time else 0.0

    def note(self, seconds: float, busy: float, needed: float) -> None:
        self._measured += seconds
        self.busy = self._busy.add(busy, seconds)
        self.needed_lately, self.needed_usually = (
            each.add(needed, seconds) for each in (self._short, self._long)
        )
        self.variance = self._variance.add((self.needed_lately - self.needed_usually) ** 2, seconds)

    def note_lag(self, lag: float, now: float) -> None:
        if lag <= _LAG_SECONDS or not self.real_time:
            self._lags_since = None
        elif self._lags_since is None:
            self._lags_since = now
        self.behind = lag if self._lags_since is not None and now >= self._lags_since + _BEHIND_SECONDS else 0


@dataclass
class LoadTotals:
    """Sums over streams. They are kept, since counting at each open would be quadratic."""

    real_time: int = 0
    reserved: float = 0.0
    variance: float = 0.0
    needed_lately: float = 0.0
    behind: int = 0
    #: Over the streams that have been measured, and over the real-time ones among those.
    measured: int = 0
    busy: float = 0.0
    measured_real_time: int = 0
    needed_usually: float = 0.0

    def add(self, stream: StreamLoad, expected: float, sign: int = 1) -> None:
        if stream.is_measured:
            self.measured += sign
            self.busy += sign * stream.busy
        if stream.real_time:
            self.real_time += sign
            self.reserved += sign * stream.reserved(expected)
            self.variance = max(0.0, self.variance + sign * stream.variance)
            self.needed_lately += sign * stream.needed_lately
            self.behind += sign * (stream.behind > 0)
            if stream.is_measured:
                self.measured_real_time += sign
                self.needed_usually += sign * stream.needed_usually


class WorkerLoad:
    def __init__(self) -> None:
        self.usage = link.Usage()
        #: By the key of their assignment.
        self.streams: dict[int, StreamLoad] = {}
        self._totals: LoadTotals | None = None
        self._expected = 0.0
        #: The load that a second of work makes.
        self._scale = 1.0
        self._used = 0.0

    @property
    def totals(self) -> LoadTotals:
        if self._totals is None:
            self._totals = LoadTotals()
            for stream in self.streams.values():
                self._totals.add(stream, self._expected)
        return self._totals

    @property
    def is_behind(self) -> bool:
        """Whether most of its real-time streams lag for want of time, and not as they wait for something."""
        return 2 * self.totals.behind > self.totals.real_time and self.totals.busy > 0.5

    @property
    def needed(self) -> float:
        """The share of it that real-time streams need. Over 1 if they cannot all keep up."""
        totals = self.totals
        # Room for bursts, which matters with a few large streams and evens out over many small ones.
        usual = totals.reserved + math.sqrt(totals.variance)
        return max(usual, totals.needed_lately, float(self.is_behind))

    def busy(self, typical: float = 0.0) -> float:
        """Its load, if each stream that has yet to be measured adds the `typical` one."""
        return max(self.totals.busy + typical * (len(self.streams) - self.totals.measured), self.needed)

    @property
    def shown(self) -> float:
        """From 0 to 1. It includes streams that were too short to be measured, such as single calls."""
        return min(max(self.busy(), self._used), 1.0)

    @property
    def file_rate(self) -> float | None:
        """For `link.LimitFiles`."""
        if self.needed < _NEGLIGIBLE or self.totals.real_time == len(self.streams):
            return None
        return round(max(_FILES_UP_TO - self.needed, _FILES_AT_LEAST) / self._scale, 2) or 0.01

    def add(self, key: int, stream: StreamLoad) -> None:
        self.totals.add(stream, self._expected)
        self.streams[key] = stream

    def remove(self, key: int) -> None:
        self.totals.add(self.streams[key], self._expected, -1)
        del self.streams[key]
        if not self.streams:
            self._totals = None

    def set_real_time(self, key: int, real_time: bool) -> None:
        self.totals.add(stream := self.streams[key], self._expected, -1)
        stream.real_time = real_time
        self.totals.add(stream, self._expected)

    def forget_usage(self) -> None:
        self.usage, self._used = link.Usage(), 0.0

    def expect(self, expected: float) -> None:
        """Count again, with this as the need of a stream that is still young."""
        self._expected, self._totals = expected, None

    def note(self, measured: link.UsageMeasured, cores: float | None) -> None:
        self.usage, self._totals = measured.usage, None
        work = sum(each.work for each in measured.streams)
        seconds = max(each.seconds for each in measured.streams)
        used = _use(measured.usage, cores, 1.0)
        self._used += (min(used, 1.0) - self._used) / 3
        busy = used / (work or 1)
        needed = _use(measured.usage, cores, measured.usage.in_full_batches) / (work or 1)
        if busy * seconds:
            self._scale += (min(busy * seconds, 2.0) - self._scale) / 4
        for each in measured.streams:
            if (stream := self.streams.get(each.key)) is not None:
                stream.real_time = each.real_time
                if each.seconds:
                    stream.note(each.seconds, each.work * busy, (each.work - each.optional) * needed)


def _use(usage: link.Usage, cores: float | None, batching: float) -> float:
    foreground, background = usage.foreground * batching, usage.background * batching
    # A model on the processor takes all the worker's cores while it runs.
    model = (foreground + background) * usage.model_on_cpu
    processor = model + (min(usage.python, usage.cpu) + usage.threads) / cores if cores else 0.0
    return max(usage.python + foreground, background, processor)

"""A session's frames and their outcomes: each frame is logged once, and gets exactly one."""

from typing import Any

from msgspec import Raw

from streamproc import errors
from streamproc._protocol import link, wire
from streamproc._router.history import History
from streamproc._router.log import FAULTS, Entry, Log
from streamproc._router.outcomes import Outcomes
from streamproc._router.placement import FrameTotals
from streamproc._router.record import Record
from streamproc._router.stream_stats import StreamStats
from streamproc._router.timing import Sampler, longest_gap, stage_seconds
from streamproc._router.viewers import Viewers

#: Partials are numbered from the epoch times this, so that those after a restart void the earlier ones.
_ATTEMPTS_PER_EPOCH = 1000
_ABORTS = {"cancelled": "the frame was cancelled", "deadline": "the frame's timeout passed"}


class Ledger:
    """It knows nothing of workers, clients or the store. Its session tells it what they did."""

    def __init__(self, record: Record, totals: FrameTotals, history: History, now: float) -> None:
        kept = [each for each in map(wire.from_server, record.outcomes) if isinstance(each, wire.Outcome)]
        self.log = Log(record.snapshot, record.position, record.skipped)
        self.outcomes = Outcomes(record.position, kept)
        self.viewers = Viewers(self.outcomes)
        self.stats = StreamStats(now)
        self._totals, self._history = totals, history
        #: The `seq` from which the next frame is timed.
        self.next_sample = 0
        self._first_attempt = record.epoch * _ATTEMPTS_PER_EPOCH if record.stored else 0

    def accept(self, frame: wire.Frame, closed: bool, now: float) -> Entry:
        """Log a frame that is not a repeat, or raise why it cannot come now."""
        log = self.log
        if frame.seq > log.next_seq:
            raise errors.OutOfOrder(f"frame {frame.seq} came where {log.next_seq} was expected")
        if closed:
            raise errors.BadMessage(f"frame {frame.seq} came after close")
        answered = frame.seq < self.outcomes.count
        if frame.void and not answered:
            raise errors.BadMessage(f"frame {frame.seq} is void, but has had no outcome")
        self.stats.frame_at = now
        return log.append(frame, now, answered)

    def sample(self, entry: Entry, sampler: Sampler, streams: int, traceparent: str | None) -> None:
        """Have the frame timed, if it is its turn or it is traced. Its handler has so many `streams`."""
        weight = 0
        if entry.seq >= self.next_sample:
            weight = sampler.frames_until_next(self.stats.rate_so_far(entry.received), streams)
            self.next_sample = entry.seq + weight
        if weight or traceparent is not None:
            entry.sample = link.Sample(entry.received, weight, traceparent is not None, traceparent or "")

    def tick(self, streams: int, now: float) -> None:
        self.stats.tick(now)
        # A stream that has slowed down must not wait for a frame that is far off.
        self.next_sample = min(self.next_sample, self.log.next_seq + longest_gap(self.stats.rate, streams))

    def count_times(self, event: link.FrameTimed, now: float) -> dict[str, float]:
        seconds = stage_seconds(event, now)
        if event.sample.weight:
            self.stats.timing.add(seconds, event.sample.weight, now)
            self._totals.timing.add(seconds, event.sample.weight, now)
        return seconds

    def check_complete(self, message: str) -> None:
        """Raise if the client has yet to send answered frames again."""
        if self.log.next_seq < self.outcomes.count:
            raise errors.OutOfOrder(f"{message} came where frame {self.log.next_seq} was expected")

    def restart_at(self, seq: int) -> None:
        """Go on from the snapshot, with this as the number of the next frame."""
        self.log.restart_at(seq)
        self.outcomes.rewind(seq)
        if seq > self.outcomes.count:
            self.outcomes.forget_before(seq)
        self.viewers.restart()

    def give_up(self, seq: int, code: str, now: float) -> Entry | None:
        """None if the frame has not come yet, or has its outcome, or is already being given up."""
        if not self.outcomes.count <= seq < self.log.next_seq or self.log[seq].abort:
            return None
        self.log[seq].give_up(code, now)
        return self.log[seq]

    def stop(self, seq: int) -> Entry | None:
        """None if the frame has not come yet, or has its outcome, or has been stopped before."""
        if not self.outcomes.count <= seq < self.log.next_seq or self.log[seq].stopped:
            return None
        self.log[seq].stopped = True
        return self.log[seq]

    def partial(self, event: link.FramePartial) -> wire.PartialResult:
        entry = self.log[event.seq]
        entry.note_partial()
        partial = wire.PartialResult(
            event.seq, event.index, self._first_attempt + entry.attempt, Raw(event.data)
        )
        self.viewers.show_partial(partial)
        return partial

    def succeed(self, event: link.FrameDone, stored: bool, write_through: bool, now: float) -> bool:
        """False if the frame has been answered with a failure, which promises that it left no trace."""
        entry = self.log.settle(event.seq)
        if event.seq < self.outcomes.count:
            if not entry.abort:
                self._totals.count_replay()
            return not entry.abort
        entry.succeeded(event)
        self.log.keep_result(entry, event.data, self._history.result_allowance)
        self._totals.count_result(now - entry.received)
        self.stats.count_result(now - entry.received)
        if self.viewers.viewers:
            self.viewers.note_frame(event.seq, memoryview(entry.data))
        # The client sends `backlog` back if it ever has to feed a replay.
        result = wire.Result(event.seq, Raw(event.data), None, event.backlog if stored else 0)
        self.outcomes.add(result, hold=stored and (event.checkpoint or write_through))
        return True

    def fail(self, entry: Entry, code: str, message: str, hold: bool, now: float) -> None:
        self._totals.count_failure(code)
        error = wire.error(code, message or _ABORTS.get(code) or f"the frame {entry.fault}", entry.seq)
        if self.viewers.viewers and code != "dropped" and entry.data:
            self.viewers.note_frame(entry.seq, memoryview(entry.data))
        self.log.void(entry, code, error if code in FAULTS else None)
        self.outcomes.add(outcome := wire.FrameDropped(entry.seq) if code == "dropped" else error, hold)
        self.stats.count_failure(outcome, now)

    def lag(self, now: float) -> float:
        """How long its oldest frame without an outcome has waited."""
        seq = max(self.log.settled, self.outcomes.count)
        return now - self.log[seq].received if seq < self.log.next_seq else 0.0

    def describe(self, now: float) -> dict[str, Any]:
        return {"lag": round(self.lag(now), 3), "viewers": len(self.viewers.viewers)} | self.stats.read(now)

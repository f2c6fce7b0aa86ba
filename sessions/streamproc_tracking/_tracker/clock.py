"""Capture times as a camera gives them, turned into steps that the motion model can trust."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from time import time as unix_time
from typing import Any, NamedTuple, Self

from streamproc import BadFrame
from streamproc_tracking._tracker.moving_box import BoxRun, extend_runs
from streamproc_tracking._types import Rows

_GUESSED_FPS = 30.0
_STEPS_REMEMBERED = 5  # raising it is slower to notice that the rate has changed
_TICK_MEMORY = 0.85  # raising it steadies the rate found from coarse times, and follows a drift later
_COARSE_TICKS = 4  # for how many ticks a repeated time marks the times as coarse

_UNIX_SECONDS, _UNIX_MILLISECONDS = 1e9, 1e11  # as seconds, the years 2001 and 5138
# As milliseconds, a step of 12.5 is 80 frames a second. Cameras that are really so slow are set to round
# numbers of seconds.
_SUSPECT_STEP, _ROUND_STEP = 12.5, 15.0
# Any step from this up may be milliseconds, from the fastest cameras. It is taken to be if an object moves by
# under this many of its sizes in one unit of time. That is a crawl in seconds, and a fast car in ms.
_AMBIGUOUS_STEP, _CRAWL = 3.5, 0.015
# A time that is this near to the present is in Unix seconds, whatever its steps.
_RECENT_SECONDS = 86_400


class TimeStep(NamedTuple):
    seconds: float
    #: By how many seconds that may be wrong.
    slack: float = 0.0
    #: How many times longer the steps before it were than they were taken to be.
    stretch: float = 1.0


@dataclass(slots=True)
class CaptureClock:
    #: The frame rate, if the user gave one.
    fps: float | None = None
    last_time: float | None = None
    #: The seconds from one frame to the next, for frames whose times do not tell. 0 until a time has told.
    interval: float = 0.0
    #: The last few steps, from the oldest.
    steps: list[float] = field(default_factory=list)
    #: How far the camera's time is behind where it would be had it never jumped back.
    behind: float = 0.0
    #: Whether some step was too short to be in milliseconds.
    in_seconds: bool = False
    #: Coarse times, such as whole seconds, repeat and then tick. These fields are the repeats since the last
    #: tick, its length, the ticks left until the times count as fine again, and decaying sums over the ticks.
    repeats: int = 0
    last_tick: float = 0.0
    coarse_for: int = 0
    tick_seconds: float = 0.0
    tick_frames: float = 0.0
    #: While the steps are ambiguous: the best boxes, and the step at which one was seen to crawl.
    runs: list[BoxRun] = field(default_factory=list)
    crawled_at: float = 0.0
    last_wall_time: float | None = None

    @property
    def usual_step(self) -> float:
        """The median of the last steps, which neither a gap nor a burst moves."""
        return sorted(self.steps)[(len(self.steps) - 1) // 2] if self.steps else self._frame

    @property
    def _frame(self) -> float:
        return self.interval or 1 / (self.fps or _GUESSED_FPS)

    @property
    def _ambiguous_step(self) -> float:
        return max(_AMBIGUOUS_STEP, 100 / (self.fps or _GUESSED_FPS))

    def check(self, times: Sequence[float]) -> None:
        """Refuse the coming frames' times if they are not seconds. Nothing changes."""
        for time in times:
            if abs(time) >= _UNIX_MILLISECONDS:
                raise BadFrame(f"time {time:.0f} looks like milliseconds or a finer unit; give it in seconds")
            if self.crawled_at and time - (self.last_time or 0) >= self._ambiguous_step:
                raise _not_seconds(self.crawled_at)
        if self.in_seconds:
            return
        # The verdict rests on steps already taken, so that every frame after a refused one is refused too.
        steps, last = list(self.steps), self.last_time
        for time in times:
            if last is not None:
                if not self._is_suspect(last, time):
                    return
                if len(steps) >= 2 and self._are_milliseconds(steps[-2:]):
                    raise _not_seconds(steps[-1])
                steps.append(time - last)
            last = time

    def observe(self, rows: Rows, time: float, wall_time: float | None) -> None:
        """Take a frame's detections before its `step`, to tell milliseconds from a slow camera's seconds."""
        step = 0.0 if self.last_time is None else time - self.last_time
        last, self.last_wall_time = self.last_wall_time, wall_time
        agrees = last and wall_time and wall_time < _UNIX_MILLISECONDS and 0 < step < 30 * (wall_time - last)
        self.in_seconds |= bool(agrees)
        if agrees or step < self._ambiguous_step or abs(time - unix_time()) < _RECENT_SECONDS:
            self.runs, self.crawled_at = [], 0.0
            return
        self.runs = extend_runs(self.runs, rows, time)
        if any(run.has_moved and run.distance < _CRAWL * (time - run.began) for run in self.runs):
            self.crawled_at = step

    def snapshot(self) -> dict[str, Any]:
        return asdict(self) | {"runs": [tuple(run) for run in self.runs]}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        clock = cls(**saved)
        clock.steps, clock.runs = list(clock.steps), [BoxRun(*run) for run in clock.runs]
        return clock

    def step(self, time: float) -> TimeStep:
        """The step from the last frame to the one at `time`. It never goes back."""
        last, self.last_time = self.last_time, time
        if last is None:
            return TimeStep(0.0)
        self.in_seconds = self.in_seconds or not self._is_suspect(last, time)
        seconds = time - last
        if seconds == 0:
            self.repeats += 1
            return TimeStep(self._frame)
        if seconds < 0:
            # The clock was reset, or this frame is late.
            frame = self._frame
            self.behind += frame - seconds
            return TimeStep(frame, slack=min(frame - seconds, 3 * frame))
        if self.behind and seconds > 0.9 * self.behind:
            # The jump back was a glitch, and this is the return from it.
            behind, self.behind = self.behind, 0.0
            return TimeStep(max(seconds - behind, 0.0), slack=min(behind, 3 * self._frame))
        whole = time % 1 == 0 and last % 1 == 0
        if self.repeats or self.coarse_for or (whole and seconds < _SUSPECT_STEP):
            step = self._tick(seconds, resolution=1.0 if whole else self.last_tick or seconds)
        else:
            step, self.interval, self.tick_frames = TimeStep(seconds), seconds, 0.0
        self.last_tick = seconds
        self.steps = [*self.steps[1 - _STEPS_REMEMBERED :], step.seconds]
        return step

    def _tick(self, seconds: float, resolution: float) -> TimeStep:
        """Coarse times have moved on. Their frames are taken to be evenly spaced, at the rate seen so far."""
        frames, before = self.repeats + 1, self._frame
        self.coarse_for = _COARSE_TICKS if self.repeats else max(self.coarse_for - 1, 0)
        self.repeats = 0
        if seconds > 1.5 * resolution + before and (self.coarse_for or self.steps or self.fps):
            # That is more than rounding explains, so frames are missing.
            self.interval, self.tick_frames = before if self.coarse_for else seconds, 0.0
            return TimeStep(max(seconds - (frames - 1) * before, before), slack=resolution / 2)
        if not self.tick_frames and (self.coarse_for or self.fps) and seconds > (frames + 1) * before:
            # Counting may have begun in the middle of this tick, so it says nothing about the rate.
            self.tick_seconds, self.tick_frames = before, 1.0
            return TimeStep(before)
        leeway = 1.5 * min(before, resolution) + (frames - 1) * before / 4
        same_rate = self.tick_frames and abs(seconds - frames * before) < leeway
        memory = _TICK_MEMORY if same_rate else 0.0
        self.tick_seconds = memory * self.tick_seconds + seconds
        self.tick_frames = memory * self.tick_frames + frames
        self.interval = self.tick_seconds / self.tick_frames
        # Where no time repeats, a long step may as well be a dropped frame as rounding.
        slack = 0.0 if self.coarse_for else abs(seconds - self.interval)
        return TimeStep(self.interval, slack, stretch=self.interval / before)

    def _is_suspect(self, last: float, time: float) -> bool:
        return time < _UNIX_SECONDS and time - last >= (500 / self.fps if self.fps else _SUSPECT_STEP)

    def _are_milliseconds(self, steps: list[float]) -> bool:
        """Whether suspect steps are as steady as a camera's, and are no slow camera's round numbers."""
        rounded = all(abs(step - _ROUND_STEP * round(step / _ROUND_STEP)) <= 0.5 for step in steps)
        return max(steps) <= 2.1 * min(steps) and (self.fps is not None or not rounded)


def _not_seconds(step: float) -> BadFrame:
    return BadFrame(
        f"times {step:.5g} apart look like milliseconds or a finer unit; give them in seconds, "
        f"or for a camera that is so slow, set the option fps to {1 / step:.3g}"
    )

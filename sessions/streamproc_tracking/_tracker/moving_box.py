"""Finds a box that moves steadily, without relying on what its score or the stream's times mean.

A real object that moves is the evidence for both: for how the detector scores one, and for the unit of time.
"""

import math
from typing import NamedTuple

from streamproc_tracking._types import Rows

_FOLLOWED = 5  # of each frame's best boxes
_LIKE = 1.3  # by what factor a box's size may change from one frame to the next
#: A box has moved once it is this many sizes from where it began, and this many times its longest step.
#: Jitter gets no further than a step or two.
_FAR, _STEPS = 0.3, 3.5


class BoxRun(NamedTuple):
    """One box through consecutive frames. Snapshots store these fields."""

    #: Its centre, as x and y, at first and now.
    origin: tuple[float, float]
    centre: tuple[float, float]
    size: float
    began: float
    frames: int = 1
    longest_step: float = 0.0
    score_sum: float = 0.0

    @property
    def distance(self) -> float:
        """From where it began, in sizes."""
        return math.dist(self.origin, self.centre) / self.size

    @property
    def has_moved(self) -> bool:
        return self.distance >= max(_FAR, _STEPS * self.longest_step)


def extend_runs(runs: list[BoxRun], rows: Rows, time: float) -> list[BoxRun]:
    """A run for each of a frame's best boxes: the nearest of `runs` made longer, or else a new one."""
    extended = []
    for x1, y1, x2, y2, score, _ in rows[(-rows[:, 4]).argsort(kind="stable")[:_FOLLOWED]].tolist():
        centre, size = ((x1 + x2) / 2, (y1 + y2) / 2), math.sqrt((x2 - x1) * (y2 - y1)) or 1e-9
        alike = [
            (math.dist(run.centre, centre) / size, run) for run in runs if 1 / _LIKE < run.size / size < _LIKE
        ]
        step, run = min(alike, default=(math.inf, None))
        if run is None or step > 1:
            extended.append(BoxRun(centre, centre, size, time, score_sum=score))
        else:
            longest = max(run.longest_step, step)
            extended.append(
                BoxRun(run.origin, centre, size, run.began, run.frames + 1, longest, run.score_sum + score)
            )
    return extended

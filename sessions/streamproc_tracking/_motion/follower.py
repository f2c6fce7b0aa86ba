"""Carries the detector's last boxes through the pictures that it does not see."""

import math
from dataclasses import dataclass, field

import numpy as np

from streamproc_tracking._boxes import overlaps
from streamproc_tracking._motion.flow import find_shifts
from streamproc_tracking._types import Floats, Pixels, Rows

#: How far to search, in box sizes, after one second. It grows with the root of the time, like a random walk.
_REACH, _MAX_REACH = 0.8, 1.0
#: Above this misfit a box's contents were not found, and it goes on as it was going.
_LOST = 0.7
#: The overlap at which a new box and an old one are the same object.
_SAME = 0.3
#: Only this many of the best boxes are searched for, to bound a frame's work. The rest keep their velocity.
_MAX_SEARCHED = 200


@dataclass
class BoxFollower:
    """Boxes are in the tracker's pixels. These fields are a stored format."""

    #: N x 6, best first.
    rows: Floats = field(default_factory=lambda: np.empty((0, 6)))
    #: N x 2: pixels per frame, less the camera's motion.
    velocities: Floats = field(default_factory=lambda: np.empty((0, 2)))
    #: How many of the rows are from the last detection. The rest are from the one before.
    fresh: int = 0

    def replace(self, found: Rows, same_scene: bool) -> None:
        """Take a detection's boxes. Each inherits the velocity of the old box that it lies on.

        In an unchanged scene, a box that the detector misses is kept until it is missed a second time.
        """
        found = found[np.argsort(-found[:, 4], kind="stable")]
        velocities = np.zeros((len(found), 2))
        missed = self.rows[: self.fresh if same_scene else 0]
        if len(found) and (len(missed) or self.velocities.any()):
            overlap = overlaps(found, self.rows)
            velocities = self.velocities[overlap.argmax(axis=1)] * (overlap.max(axis=1) > _SAME)[:, None]
            missed = missed[overlap.max(axis=0)[: len(missed)] <= _SAME]
        self.rows, self.fresh = np.concatenate([found, missed]), len(found)
        self.velocities = np.concatenate([velocities, np.zeros((len(missed), 2))])

    def hold(self) -> None:
        self.velocities = np.zeros_like(self.velocities)

    def move(
        self,
        before: Pixels | None,
        after: Pixels,
        size: tuple[int, int],
        warp: Rows | None,
        *,
        seconds: float,
        frames: int,
    ) -> None:
        """Go on to a later thumbnail. `size` is the whole picture's, and `warp` the camera's motion."""
        if not len(self.rows):
            return
        boxes = self.rows[:, :4]
        by_camera = np.zeros_like(self.velocities)
        if warp is not None:
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            by_camera = centres @ warp[:, :2].T + warp[:, 2] - centres
        shifts = by_camera + self.velocities * frames
        if before is not None and before.shape == after.shape:
            scale = np.array([after.shape[1] / size[0], after.shape[0] / size[1]] * 2)
            reach, some = min(_REACH * math.sqrt(seconds), _MAX_REACH), slice(_MAX_SEARCHED)
            found, misfit = find_shifts(before, after, boxes[some] * scale, shifts[some] * scale[:2], reach)
            shifts[some] = np.where(misfit[:, None] < _LOST, found / scale[:2], shifts[some])
            self.velocities = (shifts - by_camera) / frames
        self.rows = np.concatenate([boxes[:, :2] + shifts, boxes[:, 2:] + shifts, self.rows[:, 4:]], axis=1)

    def in_view(self, size: tuple[int, int]) -> Rows:
        """The boxes cut to the picture, as a detector gives them."""
        rows = self.rows.copy()
        rows[:, :4] = np.minimum(np.maximum(rows[:, :4], 0), size * 2)
        return rows[(rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1])]

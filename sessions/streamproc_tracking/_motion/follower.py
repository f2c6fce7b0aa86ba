"""Carries the detector's last boxes through the pictures that it does not see."""

import math
from dataclasses import dataclass, field

import numpy as np

from streamproc_tracking._kernels import FLOAT, INDICES, INT, TABLE, kernel
from streamproc_tracking._motion.flow import find_shifts
from streamproc_tracking._types import Floats, Indices, Pixels, Rows

#: How far to search, in box sizes, after one second. It grows with the root of the time, like a random walk.
_REACH, _MAX_REACH = 0.8, 1.0
#: Above this misfit a box's contents were not found, and it goes on as it was going.
_LOST = 0.7
#: The overlap at which a new box and an old one are the same object.
_SAME = 0.3
#: Only this many of the best boxes are searched for, to bound a frame's work. The rest keep their velocity.
_MAX_SEARCHED = 200
_STEADY, _NOT_SEARCHED = np.eye(2, 3), np.empty((0, 3))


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
        best_first = (-found[:, 4]).argsort(kind="stable")
        may_stay = self.fresh if same_scene else 0
        self.rows, self.velocities = _replaced(found, best_first, self.rows, self.velocities, may_stay)
        self.fresh = len(found)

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
        across, down = after.shape[1] / size[0], after.shape[0] / size[1]
        by_camera, boxes, guesses = _guess(
            self.rows, self.velocities, _STEADY if warp is None else warp, frames, across, down
        )
        found = _NOT_SEARCHED
        if before is not None and before.shape == after.shape:
            reach = min(_REACH * math.sqrt(seconds), _MAX_REACH)
            found = find_shifts(before, after, boxes, guesses, reach)
        self.rows, self.velocities = _moved(
            self.rows, self.velocities, by_camera, found, frames, across, down
        )

    def in_view(self, size: tuple[int, int]) -> Rows:
        """The boxes cut to the picture, as a detector gives them."""
        return _cut(self.rows, *size)


@kernel(TABLE, INDICES, TABLE, TABLE, INT)
def _replaced(
    found: Rows, order: Indices, old: Floats, old_velocities: Floats, may_stay: int
) -> tuple[Floats, Floats]:
    """The found rows in that order, then those of the first `may_stay` old rows that none lies on."""
    rows, velocities = np.empty((len(found) + len(old), 6)), np.zeros((len(found) + len(old), 2))
    seen = np.zeros(len(old), np.bool_)
    # Comparing all pairs is slow in a crowd, and pointless in a stream whose boxes are never followed.
    compared = len(old) if may_stay or old_velocities.any() else 0
    for place in range(len(found)):
        new, most = found[order[place]], _SAME
        for column in range(6):
            rows[place, column] = new[column]
        for index in range(compared):
            across = min(new[2], old[index, 2]) - max(new[0], old[index, 0])
            if across <= 0:
                continue
            shared = across * max(min(new[3], old[index, 3]) - max(new[1], old[index, 1]), 0)
            areas = (new[2] - new[0]) * (new[3] - new[1])
            areas += (old[index, 2] - old[index, 0]) * (old[index, 3] - old[index, 1])
            overlap = shared / max(areas - shared, 1e-30)
            seen[index] |= overlap > _SAME
            if overlap > most:
                most = overlap
                velocities[place, 0], velocities[place, 1] = (
                    old_velocities[index, 0],
                    old_velocities[index, 1],
                )
    count = len(found)
    for index in range(min(may_stay, len(old))):
        if not seen[index]:
            for column in range(6):
                rows[count, column] = old[index, column]
            count += 1
    return rows[:count], velocities[:count]


@kernel(TABLE, TABLE, TABLE, INT, FLOAT, FLOAT)
def _guess(
    rows: Floats, velocities: Floats, warp: Rows, frames: int, across: float, down: float
) -> tuple[Floats, Floats, Floats]:
    """Each box's shift by the camera. Then, in a thumbnail's pixels, the boxes to find and likely shifts."""
    by_camera, boxes, guesses = np.empty((len(rows), 2)), np.empty((len(rows), 4)), np.empty((len(rows), 2))
    for box in range(len(rows)):
        x, y = (rows[box, 0] + rows[box, 2]) / 2, (rows[box, 1] + rows[box, 3]) / 2
        for axis in range(2):
            centre, scale = (y, down) if axis else (x, across)
            by_camera[box, axis] = warp[axis, 0] * x + warp[axis, 1] * y + warp[axis, 2] - centre
            guesses[box, axis] = (by_camera[box, axis] + velocities[box, axis] * frames) * scale
            boxes[box, axis], boxes[box, axis + 2] = rows[box, axis] * scale, rows[box, axis + 2] * scale
    return by_camera, boxes[:_MAX_SEARCHED], guesses[:_MAX_SEARCHED]


@kernel(TABLE, TABLE, TABLE, TABLE, INT, FLOAT, FLOAT)
def _moved(
    rows: Floats,
    velocities: Floats,
    by_camera: Floats,
    found: Floats,
    frames: int,
    across: float,
    down: float,
) -> tuple[Floats, Floats]:
    rows, velocities = rows.copy(), velocities.copy()
    for box in range(len(rows)):
        for axis in range(2):
            shift = by_camera[box, axis] + velocities[box, axis] * frames
            if box < len(found) and found[box, 2] < _LOST:
                shift = found[box, axis] / (down if axis else across)
                velocities[box, axis] = (shift - by_camera[box, axis]) / frames
            rows[box, axis] += shift
            rows[box, axis + 2] += shift
    return rows, velocities


@kernel(TABLE, FLOAT, FLOAT)
def _cut(rows: Floats, width: float, height: float) -> Floats:
    kept, count = np.empty((len(rows), 6)), 0
    for box in range(len(rows)):
        for column in range(6):
            value = rows[box, column]
            kept[count, column] = min(max(value, 0), height if column % 2 else width) if column < 4 else value
        if kept[count, 2] > kept[count, 0] and kept[count, 3] > kept[count, 1]:
            count += 1
    return kept[:count]

"""Optical flow for boxes: where each box's contents have gone in the next thumbnail.

Points in the box are compared with the next picture at a grid of shifts, which is made finer around the best
one. One Lucas-Kanade step then gives the fraction of a pixel. All boxes are searched at once.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamproc_tracking._types import Floats, Pixels

_Whole = NDArray[np.intp]


def _lattice(across: Any, down: Any) -> Any:
    return np.array([(x, y) for y in down for x in across])


def _shifts_within(radius: int) -> _Whole:
    """All whole shifts up to `radius`, nearest first, so that a tie goes to the smallest."""
    shifts: _Whole = _lattice(*[range(-radius, radius + 1)] * 2)
    return shifts[np.argsort(np.hypot(*shifts.T), kind="stable")]


# The points to compare, as fractions of a box. Most are in the upper middle, which is seldom background or
# swinging legs. A few lie across the border, so that an object of one flat colour can be found too.
_BORDER = (-0.03, 0.02, 0.1, 0.9, 0.98, 1.03)
_POINTS = np.concatenate(
    [
        _lattice(np.linspace(0.28, 0.72, 7), np.linspace(0.15, 0.65, 10)),
        _lattice(_BORDER, [0.4]),
        _lattice([0.5], _BORDER),
    ]
)
_COARSE, _FINE = _shifts_within(3), _shifts_within(1)
_CROSS = np.array([(0, 0), (-1, 0), (0, -1), (1, 0), (0, 1)])
#: A point's error is capped at this many grey levels, since such a point is covered or background.
_OUTLIER = 30
_PULL = 0.1


def find_shifts(
    before: Pixels, after: Pixels, boxes: Floats, guesses: Floats, reach: float
) -> tuple[Floats, Floats]:
    """Each box's shift in pixels, and its misfit there: 0 for the same picture, 1 for nothing in common.

    The search goes `reach` times the box's size to each side of its guess.
    """
    height, width = before.shape
    sizes = boxes[:, 2:] - boxes[:, :2]
    points = (boxes[:, None, :2] + _POINTS * sizes[:, None]).astype(np.intp)
    points = np.minimum(np.maximum(points, 0), (width - 1, height - 1))
    stride = np.array([1, width])
    places = points[..., 0] + width * points[..., 1]
    wanted = before.take(places).astype(np.int16)[:, None]

    def errors(shifts: _Whole) -> NDArray[np.int16]:
        """Boxes x shifts x points. A point shifted out of the picture wraps round, and is an outlier."""
        return np.asarray(after.take(places[:, None] + (shifts @ stride)[..., None], mode="clip") - wanted)

    best, each = np.rint(guesses).astype(np.intp), np.arange(len(boxes))
    spacing = np.maximum(np.rint(np.sqrt(sizes[:, 0] * sizes[:, 1]) * (reach / 3)), 1).astype(np.intp)
    grid = _COARSE
    while True:
        shifts = best[:, None] + grid * spacing[:, None, None]
        costs = np.minimum(np.abs(errors(shifts)), _OUTLIER).sum(axis=2, dtype=np.int16)
        if grid is _COARSE:
            # Of two look-alikes, the one nearer the guess is likelier.
            costs = costs * (1 + _PULL / 3 * np.hypot(*grid.T))
        best = shifts[each, costs.argmin(axis=1)]
        if grid is _FINE and spacing.max() == 1:
            break
        grid, spacing = _FINE, (spacing + 1) // 2

    around = errors(best[:, None] + _CROSS).astype(np.float32)
    left = around[:, :1]
    slopes = (around[:, 3:] - around[:, 1:3]) * (np.abs(left) < _OUTLIER)
    fraction = -2 * (slopes * left).sum(axis=2) / ((slopes * slopes).sum(axis=2) + _OUTLIER**2)
    misfit = np.minimum(np.abs(left[:, 0]), _OUTLIER).mean(axis=1) / _OUTLIER
    return best + fraction.clip(-0.5, 0.5), misfit

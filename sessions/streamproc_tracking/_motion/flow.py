"""Optical flow for boxes: where each box's contents have gone in the next thumbnail.

Points in the box are compared with the next picture at a grid of shifts, which is made finer around the best
one. One Lucas-Kanade step then gives the fraction of a pixel.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamproc_tracking._kernels import FLOAT, GREY, TABLE, inner, kernel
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
#: A point's error is capped at this many grey levels, since such a point is covered or background.
_OUTLIER = 30
_PULL = 0.1


@inner
def _error(after: Pixels, place: int, wanted: int) -> int:
    """`after` is flat. A point shifted out of the picture wraps round, and is an outlier."""
    return int(np.intp(after[np.uintp(min(max(place, 0), len(after) - 1))]) - wanted)


@inner
def _spacing(box: Floats, reach: float) -> int:
    return max(round(math.sqrt(abs((box[2] - box[0]) * (box[3] - box[1]))) * (reach / 3)), 1)


@inner
def _best_shift(
    after: Pixels, width: int, places: _Whole, wanted: _Whole, grid: _Whole, spacing: int, pull: float
) -> tuple[int, int]:
    """The best of the grid's shifts. `places` are moved by it."""
    least, dx, dy = np.inf, 0, 0
    for index in range(len(grid)):
        x, y = grid[index, 0], grid[index, 1]
        # Of two look-alikes, the one nearer the guess is likelier.
        weight, offset, total = 1 + pull * math.sqrt(x * x + y * y), (x + y * width) * spacing, 0
        for point in range(len(places)):
            total += min(abs(_error(after, places[point] + offset, wanted[point])), _OUTLIER)
            if total >= least:
                break
        if total * weight < least:
            least, dx, dy = total * weight, x * spacing, y * spacing
    for point in range(len(places)):
        places[point] += dx + dy * width
    return dx, dy


@inner
def _fraction(after: Pixels, places: _Whole, wanted: _Whole, step: int) -> float:
    """The rest of the shift, along the axis whose next pixel is `step` further on."""
    along, squares = 0.0, 0.0
    for point in range(len(places)):
        place = places[point]
        left = _error(after, place, wanted[point])
        if abs(left) < _OUTLIER:
            slope = _error(after, place + step, 0) - _error(after, place - step, 0)
            along += slope * left
            squares += slope * slope
    return min(max(-2 * along / (squares + _OUTLIER**2), -0.5), 0.5)


@kernel(GREY, GREY, TABLE, TABLE, FLOAT, nogil=True)
def find_shifts(before: Pixels, after: Pixels, boxes: Floats, guesses: Floats, reach: float) -> Floats:
    """Each box's shift in x and y, and its misfit there: 0 for the same picture, 1 for nothing in common.

    The search goes `reach` times the box's size to each side of its guess.
    """
    height, width = before.shape
    flat, found = after.ravel(), np.empty((len(boxes), 3))
    places, wanted = np.empty(len(_POINTS), np.intp), np.empty(len(_POINTS), np.intp)
    widest = 1
    for box in range(len(boxes)):
        widest = max(widest, _spacing(boxes[box], reach))
    for box in range(len(boxes)):
        left, top = boxes[box, 0], boxes[box, 1]
        across, down = boxes[box, 2] - left, boxes[box, 3] - top
        x, y = round(guesses[box, 0]), round(guesses[box, 1])
        for point in range(len(_POINTS)):
            column = min(max(int(left + _POINTS[point, 0] * across), 0), width - 1)
            row = min(max(int(top + _POINTS[point, 1] * down), 0), height - 1)
            places[point], wanted[point] = column + x + (row + y) * width, before[row, column]

        spacing = _spacing(boxes[box], reach)
        dx, dy = _best_shift(flat, width, places, wanted, _COARSE, spacing, _PULL / 3)
        x, y, remaining = x + dx, y + dy, widest
        # A small box may go on in single pixels, for as many rounds as the largest box needs.
        while True:
            spacing, remaining = (spacing + 1) // 2, (remaining + 1) // 2
            dx, dy = _best_shift(flat, width, places, wanted, _FINE, spacing, 0.0)
            x, y = x + dx, y + dy
            if remaining <= 1 or (spacing == 1 and not (dx or dy)):
                break

        total = 0
        for point in range(len(places)):
            total += min(abs(_error(flat, places[point], wanted[point])), _OUTLIER)
        found[box, 0] = x + _fraction(flat, places, wanted, 1)
        found[box, 1] = y + _fraction(flat, places, wanted, width)
        found[box, 2] = total / len(places) / _OUTLIER
    return found

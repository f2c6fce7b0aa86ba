"""What each box looks like, in enough detail to tell a red coat from a blue one."""

import numpy as np
from numpy.typing import NDArray

from streamproc_tracking._kernels import FLOAT, IMAGE, INT, TABLE, inner, kernel, reads, writes
from streamproc_tracking._types import Pixels, Rows

# The points to sample, as fractions of a box. They lie in its middle, where there is least background.
_ACROSS, _DOWN = np.linspace(0.3, 0.7, 8), np.linspace(0.15, 0.85, 24)
_LEVELS = 5
# The weight of the newest detection in a running mean. Raising it follows a change sooner, and noise too.
_GAIN = 0.1

Appearances = NDArray[np.float32]


@inner
def _levels(value: np.uint8) -> tuple[int, float]:
    """A value is split between its two nearest levels, so a small change of light changes a histogram little.

    Gives the lower level, and the upper one's share.
    """
    scaled = float(value) * ((_LEVELS - 1) / 255)
    lower = min(int(scaled), _LEVELS - 2)
    return lower, scaled - lower


@kernel(IMAGE, TABLE, FLOAT, FLOAT, nogil=True)
def describe(image: Pixels, boxes: Rows, width: float, height: float) -> Appearances:
    """For each box: the root of its two halves' colour histograms, of unit length.

    `width` and `height` are the image's, in the boxes' units.
    """
    rows, columns = image.shape[:2]
    histograms = np.zeros((len(boxes), 2 * _LEVELS**3), np.float32)
    for box in range(len(boxes)):
        x1, x2 = boxes[box, 0] / width, boxes[box, 2] / width
        y1, y2 = boxes[box, 1] / height, boxes[box, 3] / height
        for down in range(len(_DOWN)):
            y = min(max(int((y1 + (y2 - y1) * _DOWN[down]) * rows), 0), rows - 1)
            half = 2 * down // len(_DOWN) * _LEVELS**3
            for across in _ACROSS:
                x = min(max(int((x1 + (x2 - x1) * across) * columns), 0), columns - 1)
                red, redder = _levels(image[y, x, 0])
                green, greener = _levels(image[y, x, 1])
                blue, bluer = _levels(image[y, x, 2])
                for corner in range(8):
                    b, r, g = corner >> 2, corner >> 1 & 1, corner & 1
                    share = (bluer if b else 1 - bluer) * (redder if r else 1 - redder)
                    place = half + ((blue + b) * _LEVELS + red + r) * _LEVELS + green + g
                    histograms[box, np.uintp(place)] += share * (greener if g else 1 - greener)
        for place in range(histograms.shape[1]):
            histograms[box, place] = np.sqrt(histograms[box, place] / np.float32(len(_ACROSS) * len(_DOWN)))
    return histograms


@kernel(writes("float32", 1, "C"), reads("float32", 2, "C"), INT)
def blend(usual: Appearances, seen: Appearances, row: int) -> None:
    """Move a running mean towards a row of `seen`, and keep it at unit length."""
    squares = 0.0
    for index in range(min(len(usual), seen.shape[1])):
        usual[index] += np.float32(_GAIN) * (seen[row, index] - usual[index])
        squares += usual[index] * usual[index]
    scale = np.float32(1 / np.sqrt(squares) if squares else 1.0)
    for index in range(len(usual)):
        usual[index] *= scale

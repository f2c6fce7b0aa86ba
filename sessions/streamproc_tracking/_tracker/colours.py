"""What each box looks like, in enough detail to tell a red coat from a blue one."""

import numpy as np
from numpy.typing import NDArray

from streamproc_tracking._types import Pixels, Rows

# The points to sample, as fractions of a box. They lie in its middle, where there is least background.
_ACROSS, _DOWN = np.linspace(0.3, 0.7, 8), np.linspace(0.15, 0.85, 24)
_LEVELS = 5
#: A value is split between its two nearest levels, so a small change of light changes a histogram little.
_SHARES = np.array([np.interp(range(256), np.linspace(0, 255, _LEVELS), x) for x in np.eye(_LEVELS)], "f4")


def describe(image: Pixels, boxes: Rows) -> NDArray[np.float32]:
    """For each box, given in fractions of the image: the root of its colour histograms, of unit length."""
    height, width = image.shape[:2]
    x1, y1, x2, y2 = boxes.T[:, :, None]
    xs = ((x1 + (x2 - x1) * _ACROSS) * width).clip(0, width - 1).astype(np.intp)
    ys = ((y1 + (y2 - y1) * _DOWN) * height).clip(0, height - 1).astype(np.intp)
    points = len(_ACROSS) * len(_DOWN)
    colours = image[ys[:, :, None], xs[:, None]].reshape(-1, points // 2, 3)
    # Levels x halves x points. With the levels last, numpy would loop over five numbers at a time.
    red, green, blue = (_SHARES.take(colours[..., channel], axis=1) for channel in range(3))
    pairs = (red[:, None] * green).reshape(_LEVELS**2, -1, points // 2)
    histograms = (blue.transpose(1, 0, 2) @ pairs.transpose(1, 2, 0)).reshape(-1, 2 * _LEVELS**3)
    return np.asarray(np.sqrt(histograms / points))

"""The kinds of array that this package passes around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
#: An 8-bit image: height x width x 3, or height x width if it is grey.
Pixels = NDArray[np.uint8]
#: A row for each box: x1, y1, x2, y2, score, class.
Rows = NDArray[np.floating[Any]]

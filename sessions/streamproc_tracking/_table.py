"""The layout of a stream's tracks: one array, with a column for each track and the rows named here.

A step for all tracks is then a few calls on whole rows. Snapshots hold this array, so a change of layout or
of units needs a new snapshot version.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# Each of these has four rows, for centre x, centre y, width and height. Each of the four is its own filter.
BOX = slice(0, 4)  # pixels
RATE = slice(4, 8)  # pixels per second
BOX_VARIANCE = slice(8, 12)  # this and the next two are in units of a typical detection's variance
COVARIANCE = slice(12, 16)
RATE_VARIANCE = slice(16, 20)
AGILITY = slice(20, 24)  # multiplies the process noise
NOISE = slice(24, 28)  # a typical detection's error, as a fraction of the box's size
LAST_SIGN = slice(28, 32)  # of the last prediction's error

# The last detection's score, that score over the stream's usual one, and when it was made.
SCORE, QUALITY, SEEN = 32, 33, 34
CLASS = 35
HITS = 36  # detections so far
LEAD = 37  # votes for the class, less votes against it
ID = 38  # 0 until the track is confirmed
ROWS = 39

# Detections are held the same way. Their first four rows are BOX too.
EDGES = slice(4, 8)  # -x1, -y1, x2, y2: with these signs, one minimum gives an intersection
FOUND_SCORE, FOUND_QUALITY, FOUND_CLASS = 8, 9, 10

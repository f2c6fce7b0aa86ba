"""The layout of a stream's tracks: one array, with a column for each track and the rows named here.

With tens of tracks, a step costs what its calls into numpy cost, whatever their size. So rows that change
together lie together. Snapshots hold the STORED rows: a change to them needs a new snapshot version.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

# A frame's detections are held the same way, a column each, and share these first rows.
BOX = slice(0, 4)  # centre x, centre y, width and height, in pixels
DOUBT = 4  # the log of a detection's variance: 0 at the stream's usual score, more below it
SCORE = 5
LOST = 6  # seconds since the detection
LOOKS = slice(0, 5)
LAST_DETECTION = slice(4, 7)
FOUND_CLASS = 7
FOUND_EDGES = slice(8, 12)  # as EDGES
FOUND_ROWS = 12

AGE = 7  # seconds
ID = 8  # 0 until the track is confirmed
CLASS = 9
LEAD = 10  # votes for the class, less votes against it
ONE = 11  # lets a matrix product add a constant

# Four rows each, as BOX has. Each of the four is a filter of its own.
RATE = slice(12, 16)  # pixels per second
VELOCITY = slice(12, 14)
BOX_VARIANCE = slice(16, 20)  # this and the next two are in units of a usual detection's variance
COVARIANCE = slice(20, 24)
RATE_VARIANCE = slice(24, 28)
AGILITY = slice(28, 32)  # multiplies the process noise
NOISE = slice(32, 36)  # a usual detection's error, in NOISE_UNITs
LEARNED = slice(28, 36)
LAST_ERROR = slice(36, 40)
STORED = 40

# These follow from the rows above, and each prediction writes them anew.
EDGES = slice(40, 44)  # -x1, -y1, x2, y2: with these signs, one minimum gives an intersection
ERROR_VARIANCE = slice(44, 48)  # of a usual detection about the predicted box
SPREAD = slice(48, 52)  # one NOISE_UNIT in pixels; after `_kalman.expect`, the expected error in pixels
LOOKS_SPREAD = slice(48, 53)  # SPREAD, and a 1 for DOUBT
EVIDENCE = slice(44, 53)  # the same rows again, which `_kalman.correct` overwrites to learn from
ROWS = 53

NOISE_UNIT = 0.008  # of the box's width or height
TO_EDGES = np.array([[-1, 0, 0.5, 0], [0, -1, 0, 0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]])

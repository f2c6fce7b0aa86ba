"""A constant-velocity Kalman filter for all tracks at once, which tunes itself to each of them.

A parked car and a dancer need different filters, and so do a precise detector and a rough one. Each track
learns both from its own prediction errors: their size gives NOISE, and their signs give AGILITY.
"""

from functools import lru_cache

import numpy as np

from streamproc_tracking import _table as row
from streamproc_tracking._table import Floats, Indices

# Process noise per second at agility 1. A size drifts, but has no velocity.
_DRIFT = (0.15, 0.15, 0.1, 0.1)
_ACCELERATION = (6.0, 6.0, 0.0, 0.0)

_FIRST_AGILITY, _FIRST_NOISE = 30.0, 5.0
_FIRST_SPEED = 5.0  # a standard deviation, in box sizes per second
_NEW = np.zeros((row.ROWS, 1))
_NEW[row.RATE_VARIANCE][:2] = (_FIRST_SPEED / (_FIRST_NOISE * row.NOISE_UNIT)) ** 2
_NEW[row.AGILITY], _NEW[row.NOISE], _NEW[row.ONE] = _FIRST_AGILITY, _FIRST_NOISE, 1.0

# Each detection multiplies agility by 0.97 + 0.145 s, where s is 1 if the error kept its sign and -1 if not,
# and noise by 0.93 + 0.105 e, where e is the error over the expected error. So agility settles where two
# errors in three keep their sign, and noise is a running mean.
_LEARNING = np.column_stack([np.diag([0.145] * 4 + [0.105] * 4), [0.97] * 4 + [0.93] * 4])
_DOUBTS = np.array([row.DOUBT] * 4)  # a copy for each row of BOX is faster than broadcasting
_LEAST, _MOST = np.array(1.0), np.array(2000.0)  # numpy takes a 0-d array faster than a float


def _transition_terms() -> Floats:
    """The matrices that 1, t, t² and t³ multiply. All that time does to a track is linear in its rows."""
    terms = np.zeros((4, row.ROWS, row.STORED))
    one, drift, push = np.eye(4), np.diag(_DRIFT), np.diag(_ACCELERATION)
    terms[0] = np.eye(row.ROWS, row.STORED)
    terms[1, row.BOX, row.RATE] = one
    terms[1, row.BOX_VARIANCE, row.COVARIANCE] = 2 * one
    terms[2, row.BOX_VARIANCE, row.RATE_VARIANCE] = one
    terms[1, row.COVARIANCE, row.RATE_VARIANCE] = one
    terms[1, row.BOX_VARIANCE, row.AGILITY] = drift
    terms[3, row.BOX_VARIANCE, row.AGILITY] = push / 3
    terms[2, row.COVARIANCE, row.AGILITY] = push / 2
    terms[1, row.RATE_VARIANCE, row.AGILITY] = push
    terms[1, [row.LOST, row.AGE], row.ONE] = 1

    terms[:, row.SPREAD] = row.NOISE_UNIT * terms[:, [2, 3, 2, 3]]
    terms[0, row.SPREAD.stop, row.ONE] = 1
    terms[:, row.ERROR_VARIANCE] = terms[:, row.BOX_VARIANCE]
    terms[0, row.ERROR_VARIANCE, row.ONE] = 1
    terms[:, row.EDGES] = row.TO_EDGES @ terms[:, row.BOX]
    return terms.reshape(4, -1)


_TERMS = _transition_terms()


@lru_cache(maxsize=32)
def _transition(seconds: float) -> Floats:
    matrix: Floats = np.array([1.0, seconds, seconds**2, seconds**3]).dot(_TERMS)
    return matrix.reshape(row.ROWS, row.STORED)


def start(found: Floats) -> Floats:
    """Columns for tracks that have been seen once."""
    table = _NEW.repeat(found.shape[1], 1)
    table[: row.AGE] = found[: row.AGE]
    table[row.BOX_VARIANCE] = np.exp(found[row.DOUBT])
    return table


def predict(table: Floats, seconds: float) -> Floats:
    moved: Floats = _transition(seconds).dot(table[: row.STORED])
    return moved


def expect(table: Floats) -> Floats:
    """Complete SPREAD after a prediction, and give the same error in NOISE_UNITs."""
    error: Floats = np.sqrt(table[row.ERROR_VARIANCE]) * table[row.NOISE]
    spread = table[row.SPREAD]
    spread *= error
    return error


def follow_camera(table: Floats, warp: Floats) -> None:
    """Carry the tracks into the next image's pixels."""
    linear, boxes, rates = warp[:, :2], table[row.BOX], table[row.RATE]
    boxes[:2] = linear.dot(boxes[:2]) + warp[:, 2:]
    boxes[2:] *= np.hypot(linear[0], linear[1])[:, None]
    rates[:2] = linear.dot(rates[:2])


def doubt_time(table: Floats, seconds: float) -> None:
    """Allow for a step that may be wrong by `seconds`, so that the error is not taken for a new velocity."""
    unit = row.NOISE_UNIT * table[row.NOISE] * table[[2, 3, 2, 3]]
    table[row.BOX_VARIANCE] += (seconds * table[row.RATE] / unit) ** 2


def doubt_velocity(table: Floats, tracks: Indices) -> None:
    """Let these tracks learn their velocity anew, from where they were last seen."""
    lost, variance = table[row.LOST, tracks], _NEW[row.RATE_VARIANCE]
    table[row.BOX_VARIANCE, tracks] += variance * lost**2
    table[row.COVARIANCE, tracks] += variance * lost
    table[row.RATE_VARIANCE, tracks] += variance


def correct(table: Floats, found: Floats) -> None:
    """Move each track towards its detection. A doubtful one moves it less."""
    box, rate, rate_variance = table[row.BOX], table[row.RATE], table[row.RATE_VARIANCE]
    box_variance, covariance = table[row.BOX_VARIANCE], table[row.COVARIANCE]
    error = found[row.BOX] - box
    noise = np.exp(found.take(_DOUBTS, 0))
    variance = box_variance + noise
    box_gain, rate_gain = box_variance / variance, covariance / variance
    box += box_gain * error
    rate += rate_gain * error
    rate_variance -= rate_gain * covariance
    np.multiply(rate_gain, noise, out=covariance)
    np.multiply(box_gain, noise, out=box_variance)

    # Errors that keep their sign show a filter that lags; errors that alternate, one that chases noise.
    learned, spread = table[row.LEARNED], table[row.SPREAD]
    np.sign(error * table[row.LAST_ERROR], out=table[row.ERROR_VARIANCE])
    np.divide(np.abs(error), spread, out=spread)
    wanted = learned * _LEARNING.dot(table[row.EVIDENCE])
    np.minimum(np.maximum(wanted, _LEAST), _MOST, out=learned)
    table[row.LAST_ERROR] = error
    table[row.LAST_DETECTION] = found[row.LAST_DETECTION]

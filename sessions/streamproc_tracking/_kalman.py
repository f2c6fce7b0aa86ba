"""A constant-velocity Kalman filter for all tracks at once, which tunes itself to each of them.

A parked car and a dancer need different filters, and so do a precise detector and a rough one. Each track
learns both from its own prediction errors: their size gives NOISE, and their signs give AGILITY.
"""

from functools import lru_cache

import numpy as np

from streamproc_tracking._table import (
    AGILITY,
    BOX,
    BOX_VARIANCE,
    COVARIANCE,
    LAST_SIGN,
    NOISE,
    RATE,
    RATE_VARIANCE,
    ROWS,
    Floats,
)

# Process noise per second at agility 1. A size drifts, but has no velocity.
_DRIFT = (5.0, 5.0, 2.5, 2.5)
_ACCELERATION = (200.0, 200.0, 0.0, 0.0)
_FIRST_SPEED = 5.0  # the standard deviation of a new track's speed, in box sizes per second
_DISTRUST = 3.0  # a detection's variance is exp(_DISTRUST * (1 - quality))

_FIRST_NOISE, _MIN_NOISE, _NOISE_RATE = 0.04, 0.008, 0.07
_MIN_AGILITY, _MAX_AGILITY, _AGILITY_RATE = 0.03, 60.0, 0.15
_SIGN_CORRELATION = 0.3  # agility settles where successive errors are this alike

_STATE = slice(BOX.start, AGILITY.stop)
_SIZES = np.array([2, 3, 2, 3])


def _transition_terms() -> Floats:
    """The matrices that 1, t, t² and t³ multiply. Mean and covariance both move linearly."""
    terms = np.zeros((4, _STATE.stop, _STATE.stop))
    one, drift, push = np.eye(4), np.diag(_DRIFT), np.diag(_ACCELERATION)
    terms[0] = np.eye(_STATE.stop)
    terms[1, BOX, RATE] = one
    terms[1, BOX_VARIANCE, COVARIANCE] = 2 * one
    terms[2, BOX_VARIANCE, RATE_VARIANCE] = one
    terms[1, COVARIANCE, RATE_VARIANCE] = one
    terms[1, BOX_VARIANCE, AGILITY] = drift
    terms[3, BOX_VARIANCE, AGILITY] = push / 3
    terms[2, COVARIANCE, AGILITY] = push / 2
    terms[1, RATE_VARIANCE, AGILITY] = push
    return terms.reshape(4, -1)


_TERMS = _transition_terms()


@lru_cache(maxsize=64)
def _transition(seconds: float) -> Floats:
    matrix: Floats = np.array([1.0, seconds, seconds**2, seconds**3]).dot(_TERMS)
    return matrix.reshape(_STATE.stop, _STATE.stop)


def start(boxes: Floats, quality: Floats) -> Floats:
    """Columns for tracks that have been seen once."""
    table = np.zeros((ROWS, len(quality)))
    table[BOX] = boxes
    table[BOX_VARIANCE] = _detection_variance(quality)
    table[RATE_VARIANCE][:2] = (_FIRST_SPEED / _FIRST_NOISE) ** 2
    table[AGILITY] = 1.0
    table[NOISE] = _FIRST_NOISE
    return table


def predict(table: Floats, seconds: float) -> None:
    table[_STATE] = _transition(seconds).dot(table[_STATE])


def follow_camera(table: Floats, warp: Floats) -> None:
    """Carry the tracks into the next image's pixels."""
    linear, boxes, rates = warp[:, :2], table[BOX], table[RATE]
    boxes[:2] = linear.dot(boxes[:2]) + warp[:, 2:]
    boxes[2:] *= np.hypot(linear[0], linear[1])[:, None]
    rates[:2] = linear.dot(rates[:2])


def expected_error(table: Floats) -> Floats:
    """How far a typical detection may be from each track's box, as a fraction of the box's size."""
    error: Floats = np.sqrt(table[BOX_VARIANCE] + 1.0) * table[NOISE]
    return error


def sizes(table: Floats) -> Floats:
    """Width, height, width, height: the size that each row of BOX is measured against."""
    return table.take(_SIZES, 0)


def correct(table: Floats, boxes: Floats, quality: Floats) -> None:
    """Move each track towards its detection. One of low quality moves it less."""
    box, rate, rate_variance = table[BOX], table[RATE], table[RATE_VARIANCE]
    box_variance, covariance = table[BOX_VARIANCE], table[COVARIANCE]
    error = boxes - box
    variance = box_variance + _detection_variance(quality)
    _adapt(table, error / (np.sqrt(variance) * sizes(table)))
    box_gain, rate_gain = box_variance / variance, covariance / variance
    box += box_gain * error
    rate += rate_gain * error
    rate_variance -= rate_gain * covariance
    covariance -= box_gain * covariance
    box_variance -= box_gain * box_variance


def _detection_variance(quality: Floats) -> Floats:
    return np.exp(_DISTRUST - _DISTRUST * quality)


def _adapt(table: Floats, error: Floats) -> None:
    # Errors that keep their sign show a filter that lags; errors that alternate, one that chases noise.
    agility, noise, sign = table[AGILITY], table[NOISE], np.sign(error)
    agility *= np.exp(_AGILITY_RATE * (sign * table[LAST_SIGN] - _SIGN_CORRELATION))
    np.minimum(np.maximum(agility, _MIN_AGILITY), _MAX_AGILITY, out=agility)
    table[LAST_SIGN] = sign
    # A running mean of the error's size. It is capped, so that one wrong match cannot blow it up.
    size = np.minimum(sign * error, 3.0 * noise)
    np.maximum((1 - _NOISE_RATE) * noise + 1.5 * _NOISE_RATE * size, _MIN_NOISE, out=noise)

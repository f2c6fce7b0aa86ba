"""Constant-velocity Kalman filters for all of a stream's tracks, which tune themselves to each track.

A parked car and a dancer need different filters, and so do a precise detector and a rough one. Each filter
learns both from its own prediction errors: their size gives its `noise`, and their signs its `agility`.
"""

from functools import lru_cache
from typing import Self

import numpy as np

from streamproc_tracking._tracker.detections import Detections, Indices, to_corners
from streamproc_tracking._types import Floats

# Process noise per second at agility 1, for x, y, width, height and hidden. Only x and y have a velocity.
# Raising either follows sudden moves sooner, and predicts less far behind an obstacle.
_DRIFT = np.array([0.48, 0.48, 0.13, 0.13, 2.0])
_ACCELERATION = np.array([4.8, 0.25, 0.0, 0.0, 0.0])

_FIRST_AGILITY, _FIRST_NOISE = 42.0, 0.042
_FIRST_SPEED = 5.0  # a standard deviation, in box sizes per second
_FIRST_RATE_VARIANCE = (_FIRST_SPEED / _FIRST_NOISE) ** 2 * (_ACCELERATION > 0)

# Each detection multiplies agility by 0.965 + 0.115 s, where s is 1 if the error kept its sign and -1 if not.
# So agility settles where about two errors in three keep their sign.
_AGILITY_KEPT, _AGILITY_GAIN = np.array(0.965), np.array(0.115)
_LEAST_AGILITY, _MOST_AGILITY = np.array(1.0), np.array(2000.0)
# Noise is a running mean of the errors, each over what was expected of it.
_NOISE_KEPT, _NOISE_GAIN, _LEAST_NOISE = np.array(0.93), np.array(0.088), np.array(0.008)

_LEAST_MEAN = np.array([[-np.inf], [-np.inf], [1e-9], [1e-9], [0.0]])  # errors are divided by a track's size
_HIDDEN_SIZE = 6.0  # raising it gives less weight to how hidden an object is
_COORDINATES = len(_DRIFT)
_ONE = np.array(1.0)

#: The arrays of `KalmanFilters`, in the order in which they are stacked.
_ARRAYS = (
    "mean",
    "rate",
    "variance",
    "covariance",
    "rate_variance",
    "agility",
    "noise",
    "last_error",
    "size",
    "expected_error",
)
_ROWS = len(_ARRAYS) * _COORDINATES


class KalmanFilters:
    """Each array has a column for each track, and a row for each coordinate, which is filtered by itself.

    They are views of one `stack`, so that a single call selects, joins or predicts them all. With tens of
    tracks, the number of calls into numpy is what an update costs.
    """

    __slots__ = ("stack", *_ARRAYS)

    def __init__(self, stack: Floats) -> None:
        self.stack = stack
        self.mean: Floats = stack[0]
        #: The change of `mean` per second.
        self.rate: Floats = stack[1]
        #: The covariance matrix of mean and rate, in units of a usual detection's variance.
        self.variance: Floats = stack[2]
        self.covariance: Floats = stack[3]
        self.rate_variance: Floats = stack[4]
        #: Multiplies the process noise.
        self.agility: Floats = stack[5]
        #: A usual detection's error, as a fraction of `size`.
        self.noise: Floats = stack[6]
        self.last_error: Floats = stack[7]
        #: What each row's errors are measured against: the width for x, and the height for y.
        self.size: Floats = stack[8]
        #: How far a usual detection is from `mean`, as a fraction of `size`, as of the last `predict`.
        self.expected_error: Floats = stack[9]

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty((len(_ARRAYS), _COORDINATES, 0)))

    def snapshot(self) -> dict[str, Floats]:
        return {name: getattr(self, name).copy() for name in _ARRAYS}

    @classmethod
    def restore(cls, saved: dict[str, Floats]) -> Self:
        return cls(np.array([saved[name] for name in _ARRAYS], np.float64))

    def select(self, tracks: Indices | list[int]) -> "KalmanFilters":
        return KalmanFilters(self.stack.take(tracks, 2))

    def extended(self, found: Detections, detections: list[int]) -> "KalmanFilters":
        """These filters, and one more for each of `detections`."""
        new = KalmanFilters(_NEW.stack.repeat(len(detections), 2))
        np.maximum(found.coordinates.take(detections, 1), _LEAST_MEAN, out=new.mean)
        new.variance[:] = found.variances.take(detections, 1)
        return KalmanFilters(np.concatenate([self.stack, new.stack], axis=2))

    def motion(self, tracks: list[int]) -> tuple[Floats, Floats]:
        """A row of corners and a row of velocity for each of `tracks`."""
        chosen = self.stack.take(tracks, 2)
        return to_corners(chosen[0]), chosen[1, :2].T

    def predict(self, seconds: float) -> None:
        rows = self.stack.reshape(_ROWS, -1)
        rows[:] = _transition(seconds).dot(rows)
        self.expected_error[:] = np.sqrt(self.variance + _ONE) * self.noise

    def correct(self, tracks: Indices, found: Detections, detections: Indices) -> None:
        """Move each of `tracks` towards its detection. A doubtful one moves it less."""
        seen = self.select(tracks)
        error = found.coordinates.take(detections, 1) - seen.mean
        seen._learn(error)
        variance = found.variances.take(detections, 1)
        total = seen.variance + variance
        gain, rate_gain = seen.variance / total, seen.covariance / total
        seen.mean += gain * error
        seen.rate += rate_gain * error
        seen.rate_variance -= rate_gain * seen.covariance
        seen.covariance[:] = rate_gain * variance
        seen.variance[:] = gain * variance
        self.stack[:, :, tracks] = seen.stack

    def _learn(self, error: Floats) -> None:
        # Errors that keep their sign show a filter that lags; errors that alternate, one that chases noise.
        agility = self.agility * (_AGILITY_KEPT + _AGILITY_GAIN * np.sign(error * self.last_error))
        self.agility[:] = np.minimum(np.maximum(agility, _LEAST_AGILITY), _MOST_AGILITY)
        surprise = np.abs(error) / (self.expected_error * self.size)
        self.noise[:] = np.maximum(self.noise * (_NOISE_KEPT + _NOISE_GAIN * surprise), _LEAST_NOISE)
        self.last_error[:] = error

    def follow_camera(self, warp: Floats) -> None:
        """Carry the tracks into the next image's pixels."""
        linear = warp[:, :2]
        self.mean[:2] = linear.dot(self.mean[:2]) + warp[:, 2:]
        self.mean[2:4] *= np.hypot(linear[0], linear[1])[:, None]
        self.rate[:2] = linear.dot(self.rate[:2])

    def doubt_time(self, seconds: float) -> None:
        """Allow for a step that may be wrong by `seconds`, so that the error is not taken for a velocity."""
        self.variance[:2] += (seconds * self.rate[:2] / (self.noise[:2] * self.mean[2:4])) ** 2

    def doubt_velocity(self, track: int, lost: float, times: float = 1.0) -> None:
        """Let a track learn its velocity anew, from where it was seen `lost` seconds ago."""
        variance = times * _FIRST_RATE_VARIANCE
        self.variance[:, track] += variance * lost**2
        self.covariance[:, track] += variance * lost
        self.rate_variance[:, track] += variance

    def launch(self, track: int, lost: float, velocity: tuple[float, float]) -> None:
        """Give a track that was seen once, `lost` seconds ago, a velocity that may be extreme."""
        self.rate[:2, track] = velocity
        self.mean[:, track] += lost * self.rate[:, track]
        # A faster object also turns and brakes harder, so its process noise grows with its speed.
        times = max(1.0, float(np.hypot(*(velocity / self.mean[2:4, track]))) / _FIRST_SPEED) ** 2
        self.agility[:2, track] = min(times * _FIRST_AGILITY, float(_MOST_AGILITY))
        self.doubt_velocity(track, lost, times)


def _transition_terms() -> Floats:
    """A prediction is linear in the filters' arrays. These are its matrices for 1, t, t² and t³."""
    terms = np.zeros((4, len(_ARRAYS), _COORDINATES, len(_ARRAYS), _COORDINATES))
    additions: list[tuple[str, str, float | Floats, int]] = [
        *((name, name, 1, 0) for name in _ARRAYS if name != "size"),
        ("mean", "rate", 1, 1),  # mean += rate * 1 * t¹, and so on
        ("variance", "covariance", 2, 1),
        ("variance", "rate_variance", 1, 2),
        ("covariance", "rate_variance", 1, 1),
        ("variance", "agility", _DRIFT, 1),
        ("variance", "agility", _ACCELERATION / 3, 3),
        ("covariance", "agility", _ACCELERATION / 2, 2),
        ("rate_variance", "agility", _ACCELERATION, 1),
        ("size", "size", np.array([0, 0, 0, 0, 1]), 0),
    ]
    for target, source, factor, power in additions:
        terms[power, _ARRAYS.index(target), :, _ARRAYS.index(source)] = np.eye(_COORDINATES) * factor
    # The other sizes are the width, the height, the width and the height.
    terms[0, _ARRAYS.index("size"), [0, 1, 2, 3], _ARRAYS.index("mean"), [2, 3, 2, 3]] = 1
    return terms.reshape(4, -1)


_TERMS = _transition_terms()
_NEW = KalmanFilters(np.zeros((len(_ARRAYS), _COORDINATES, 1)))
_NEW.rate_variance[:, 0], _NEW.size[4] = _FIRST_RATE_VARIANCE, _HIDDEN_SIZE
_NEW.agility[:], _NEW.noise[:] = _FIRST_AGILITY, _FIRST_NOISE


@lru_cache(maxsize=32)
def _transition(seconds: float) -> Floats:
    matrix: Floats = np.array([1.0, seconds, seconds**2, seconds**3]).dot(_TERMS)
    return matrix.reshape(_ROWS, _ROWS)

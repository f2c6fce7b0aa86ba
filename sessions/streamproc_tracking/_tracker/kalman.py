"""Constant-velocity Kalman filters for all of a stream's tracks, which tune themselves to each track.

A parked car and a dancer need different filters, and so do a precise detector and a rough one. Each filter
learns both from its own prediction errors: their size gives its `noise`, and their signs its `agility`.
"""

from typing import Self

import numpy as np

from streamproc_tracking._kernels import FLOAT, INDICES, TABLE, VECTOR, kernel, writes
from streamproc_tracking._tracker.detections import Detections
from streamproc_tracking._types import Floats, Indices

# Process noise per second at agility 1, for x, y, width, height and hidden. Only x and y have a velocity.
# Raising either follows sudden moves sooner, and predicts less far behind an obstacle.
_DRIFT = np.array([0.48, 0.48, 0.13, 0.13, 2.0])
_ACCELERATION = np.array([4.8, 0.25, 0.0, 0.0, 0.0])

_FIRST_AGILITY, _FIRST_NOISE = 42.0, 0.042
_FIRST_SPEED = 5.0  # a standard deviation, in box sizes per second
_FIRST_RATE_VARIANCE = (_FIRST_SPEED / _FIRST_NOISE) ** 2 * (_ACCELERATION > 0)

# Each detection multiplies agility by 0.965 + 0.115 s, where s is 1 if the error kept its sign and -1 if not.
# So agility settles where about two errors in three keep their sign.
_AGILITY_KEPT, _AGILITY_GAIN = 0.965, 0.115
_LEAST_AGILITY, _MOST_AGILITY = 1.0, 2000.0
# Noise is a running mean of the errors, each over what was expected of it.
_NOISE_KEPT, _NOISE_GAIN, _LEAST_NOISE = 0.93, 0.088, 0.008

_LEAST_MEAN = np.array([[-np.inf], [-np.inf], [1e-9], [1e-9], [0.0]])  # errors are divided by a track's size
_HIDDEN_SIZE = 6.0  # raising it gives less weight to how hidden an object is
_COORDINATES = len(_DRIFT)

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
_MEAN, _RATE, _VARIANCE, _COVARIANCE, _RATE_VARIANCE = range(5)
_AGILITY, _NOISE, _LAST_ERROR, _SIZE, _EXPECTED = range(5, 10)
_STACK = writes("float64", 3)


class KalmanFilters:
    """Each array has a column for each track, and a row for each coordinate, which is filtered by itself.

    They are views of one `stack`, so that a single call selects, joins or predicts them all.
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
        new.variance[:] = found.variances.take(detections)
        return KalmanFilters(np.concatenate([self.stack, new.stack], axis=2))

    def motion(self, tracks: Indices) -> Floats:
        """A row for each of `tracks`: its corners, and its velocity in x and y."""
        return _motion(self.stack, tracks)

    def predict(self, seconds: float) -> None:
        _predict(self.stack, seconds)

    def correct(self, tracks: Indices, found: Detections, detections: Indices) -> None:
        """Move each of `tracks` towards its detection. A doubtful one moves it less."""
        _correct(self.stack, tracks, found.coordinates, found.variances, detections)

    def follow_camera(self, warp: Floats) -> None:
        """Carry the tracks into the next image's pixels."""
        _follow_camera(self.stack, warp)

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
        self.agility[:2, track] = min(times * _FIRST_AGILITY, _MOST_AGILITY)
        self.doubt_velocity(track, lost, times)


_NEW = KalmanFilters(np.zeros((len(_ARRAYS), _COORDINATES, 1)))
_NEW.rate_variance[:, 0], _NEW.size[4] = _FIRST_RATE_VARIANCE, _HIDDEN_SIZE
_NEW.agility[:], _NEW.noise[:] = _FIRST_AGILITY, _FIRST_NOISE


@kernel(_STACK, INDICES)
def _motion(stack: Floats, tracks: Indices) -> Floats:
    rows = np.empty((len(tracks), 6))
    for place in range(len(tracks)):
        mean, rate, row = stack[_MEAN, :, tracks[place]], stack[_RATE, :, tracks[place]], rows[place]
        row[0], row[2] = mean[0] - mean[2] / 2, mean[0] + mean[2] / 2
        row[1], row[3], row[4], row[5] = mean[1] - mean[3], mean[1], rate[0], rate[1]
    return rows


@kernel(_STACK, FLOAT)
def _predict(stack: Floats, t: float) -> None:
    for axis in range(_COORDINATES):
        for track in range(stack.shape[2]):
            state = stack[:, axis, track]
            drift, push = state[_AGILITY] * _DRIFT[axis], state[_AGILITY] * _ACCELERATION[axis]
            state[_MEAN] += state[_RATE] * t
            state[_VARIANCE] += (2 * state[_COVARIANCE] + drift) * t
            state[_VARIANCE] += (state[_RATE_VARIANCE] + push * t / 3) * t * t
            state[_COVARIANCE] += (state[_RATE_VARIANCE] + push * t / 2) * t
            state[_RATE_VARIANCE] += push * t
            state[_EXPECTED] = np.sqrt(state[_VARIANCE] + 1) * state[_NOISE]
            if axis < 4:  # The sizes are the width, the height, the width and the height.
                state[_SIZE] = stack[_MEAN, 2 + axis % 2, track]


@kernel(_STACK, INDICES, TABLE, VECTOR, INDICES)
def _correct(
    stack: Floats, tracks: Indices, coordinates: Floats, variances: Floats, detections: Indices
) -> None:
    for pair in range(len(tracks)):
        variance = variances[detections[pair]]
        for axis in range(_COORDINATES):
            state = stack[:, axis, tracks[pair]]
            error = coordinates[axis, detections[pair]] - state[_MEAN]

            # Errors keep their sign if the filter lags, and alternate if it chases noise.
            agility = state[_AGILITY] * (_AGILITY_KEPT + _AGILITY_GAIN * np.sign(error * state[_LAST_ERROR]))
            state[_AGILITY] = min(max(agility, _LEAST_AGILITY), _MOST_AGILITY)
            surprise = abs(error) / (state[_EXPECTED] * state[_SIZE])
            state[_NOISE] = max(state[_NOISE] * (_NOISE_KEPT + _NOISE_GAIN * surprise), _LEAST_NOISE)
            state[_LAST_ERROR] = error

            total = state[_VARIANCE] + variance
            gain, rate_gain = state[_VARIANCE] / total, state[_COVARIANCE] / total
            state[_MEAN] += gain * error
            state[_RATE] += rate_gain * error
            state[_RATE_VARIANCE] -= rate_gain * state[_COVARIANCE]
            state[_COVARIANCE], state[_VARIANCE] = rate_gain * variance, gain * variance


@kernel(_STACK, TABLE)
def _follow_camera(stack: Floats, warp: Floats) -> None:
    a, b, c, d = warp[0, 0], warp[0, 1], warp[1, 0], warp[1, 1]
    for track in range(stack.shape[2]):
        mean, rate = stack[_MEAN, :, track], stack[_RATE, :, track]
        mean[0], mean[1] = a * mean[0] + b * mean[1] + warp[0, 2], c * mean[0] + d * mean[1] + warp[1, 2]
        mean[2], mean[3] = mean[2] * np.hypot(a, c), mean[3] * np.hypot(b, d)
        rate[0], rate[1] = a * rate[0] + b * rate[1], c * rate[0] + d * rate[1]

"""Choosing the default model's precision and size, so that this machine keeps up with a live camera."""

import logging
import math
from collections.abc import Callable

from streamproc import SetupError
from streamproc_tracking._detectors.timing import cores

_log = logging.getLogger("streamproc.tracking")

#: A camera's frames wait for its detection, and then take about a quarter of real time to decode. So this
#: gives it about 4.5 detections a second.
_WANTED_SECONDS = 0.16
#: Beyond this, a camera gets under 3 detections a second.
_TOO_SLOW_SECONDS = 0.25
#: Below this side, DETR finds hardly any of the people in a street.
_LEAST_SIDE, _STEP = 224, 32
#: int8 costs some accuracy, and on some processors it is no faster. It must cut the time to this fraction.
_WORTH_INT8 = 0.8


def choose(full_side: int, seconds_at: Callable[[int, bool], float]) -> tuple[int, bool]:
    """The side and whether to use int8, given a function that times the model with those."""
    side, int8, seconds = full_side, False, seconds_at(full_side, False)
    if seconds <= _WANTED_SECONDS:
        return side, int8
    try:
        if (quantised := seconds_at(side, True)) < _WORTH_INT8 * seconds:
            int8, seconds = True, quantised
    except SetupError as error:
        _log.warning("not trying int8: %s", error)
    while seconds > _WANTED_SECONDS and side > _LEAST_SIDE:
        # The cost grows with the square of the side.
        side = max(_LEAST_SIDE, int(side * math.sqrt(_WANTED_SECONDS / seconds)) // _STEP * _STEP)
        seconds = seconds_at(side, int8)
    advice = "Set tracking.side or tracking.int8 to choose for yourself"
    if side < full_side:
        advice += f": side={full_side} finds smaller objects"
    if seconds > _TOO_SLOW_SECONDS:
        advice += ". This is still too slow for a camera: use a lighter model, or give the worker more cores"
    choice = f"side={side} and int8={str(int8).lower()} ({seconds:.2f} s an image; threads: {cores()})"
    _log.warning("to keep up with a camera, live streams are detected with %s. %s", choice, advice)
    return side, int8

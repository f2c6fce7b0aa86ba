"""People as boxes, and the handler's counts of them."""

import itertools

import numpy as np

from tests.tracking.driving import opened, step
from tests.tracking.scenes import Squares

HANDLER = Squares()
DOOR = {"door": [[100, 300], [300, 300]]}
TILL = {"till": [[100, 250], [300, 250], [300, 350], [100, 350]]}


def person(x, y, kind=0):
    """With its feet at this point."""
    return [x - 20, y - 100, x + 20, y, 0.9, kind]


def walk(*stops, kind=0):
    """At 5 pixels a frame."""
    frames = []
    for here, there in itertools.pairwise(stops):
        steps = round(np.hypot(*np.subtract(there, here)) / 5)
        frames += [{"detections": [person(*point, kind)]} for point in np.linspace(here, there, steps, False)]
    return frames


def count(frames, stream=None, **options):
    stream = stream or opened(HANDLER, fps=10, **options)
    results = [step(HANDLER, stream, frame) for frame in frames]
    return [event for result in results for event in result.get("events", ())], results[-1]


def types(events):
    return [event["type"] for event in events]


GONE = [{"detections": []}] * 40


def filmed(boxes, seconds, fps, noise=0.7):
    """Frames of `boxes(time)`, which gives rows, with a detector's jitter."""
    random, frames = np.random.default_rng(0), []
    for time in (np.arange(round(seconds * fps)) / fps).tolist():
        rows = np.array(boxes(time), float).reshape(-1, 6)
        rows[:, :4] += random.normal(0, noise, (len(rows), 4))
        frames.append({"detections": rows, "time": time})
    return frames

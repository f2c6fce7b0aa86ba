"""A detector of your own in front of streamproc's tracker. This one finds bright spots.

python examples/own_detector.py night.mp4
streamproc serve tracking=examples/own_detector.py:Lights
"""

import sys

from scipy import ndimage

import streamproc
from streamproc.media import video
from streamproc_tracking import Tracking


class Lights(Tracking):
    labels = ("light",)

    def find_objects(self, images):
        # One image from each of several streams: a neural network would take them as one batch.
        return [bright_spots(image) for image in images]


def bright_spots(image):
    """Rows of x1, y1, x2, y2, score, class."""
    spots, _ = ndimage.label(image.max(axis=2) > 200)
    boxes = [(xs.start, ys.start, xs.stop, ys.stop) for ys, xs in ndimage.find_objects(spots)]
    return [(x1, y1, x2, y2, 1.0, 0) for x1, y1, x2, y2 in boxes if min(x2 - x1, y2 - y1) >= 4]


if __name__ == "__main__":
    with streamproc.local(Lights) as client, client.session("lights", "night") as session:
        for result in session.map(video(sys.argv[1])):
            print({track["id"]: track["box"] for track in result["tracks"]})

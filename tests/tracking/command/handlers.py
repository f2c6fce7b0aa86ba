"""Stand-ins for `tracking`."""

import streamproc


class FirstRelease(streamproc.Handler):
    """Takes what 0.1.0 took, and answers as it did."""

    async def process(self, stream, frame):
        if "image" not in frame and "detections" not in frame:
            raise streamproc.BadFrame("the frame has neither an image nor detections")
        return {"tracks": [], "ended": []}


class Telling(streamproc.Handler):
    """Says what it was sent."""

    def open(self, **options):
        return options

    async def process(self, stream, frame):
        return {"tracks": [], "ended": [], "detected": True, "options": stream.state, "keys": list(frame)}

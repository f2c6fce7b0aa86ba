"""Stand-ins for `tracking`, and a stage behind it."""

import streamproc
from tests.tracking.scenes import Squares


class Telling(streamproc.Handler):
    """Says what it was sent."""

    def open(self, **options):
        return options

    async def process(self, stream, frame):
        return {"tracks": [], "ended": [], "detected": True, "options": stream.state, "keys": list(frame)}


class Unreadable(Squares):
    def restore(self, snapshot):
        raise ValueError("this snapshot is from a later release")


class Summing(streamproc.Handler):
    """A later stage with a final result of its own."""

    async def process(self, stream, result):
        return result

    async def close(self, stream):
        return {"summary": 1}

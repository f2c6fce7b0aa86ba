"""A stand-in for `tracking`."""

import streamproc


class Telling(streamproc.Handler):
    """Says what it was sent."""

    def open(self, **options):
        return options

    async def process(self, stream, frame):
        return {"tracks": [], "ended": [], "detected": True, "options": stream.state, "keys": list(frame)}

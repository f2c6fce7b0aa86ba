import streamproc


class Counter(streamproc.Handler):
    """Streams opened with `talker` are real-time, although they are lossless."""

    def open(self, talker: bool = False):
        return {"talker": talker, "count": 0}

    def is_real_time(self, stream):
        if stream.state["talker"] is None:
            raise KeyError("no idea")
        return stream.live or stream.state["talker"]

    async def process(self, stream, frame):
        stream.state["count"] += 1
        stream.state |= frame or {}
        return stream.state["count"]

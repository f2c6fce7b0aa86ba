"""The chain whose sessions are in the recorded stores. A change here must still read them."""

import streamproc


class History(streamproc.Handler):
    """It has the default snapshot."""

    def open(self, gain=1):
        return {"gain": gain, "seen": []}

    async def process(self, stream, frame):
        stream.state["seen"].append(frame * stream.state["gain"])
        stream.checkpoint()
        return list(stream.state["seen"])


class Total(streamproc.Handler):
    """It has a snapshot format of its own."""

    def open(self):
        return 0

    async def process(self, stream, frame):
        stream.state += sum(frame)
        return {"seen": frame, "total": stream.state}

    def snapshot(self, state):
        return f"total={state}"

    def restore(self, snapshot):
        return int(snapshot.removeprefix("total="))


Chain = streamproc.chain(History, Total)

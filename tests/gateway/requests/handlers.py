"""Handlers for Triton's and TorchServe's clients."""

import numpy as np

import streamproc

TOTAL, LOOSE = "total=tests.gateway.requests.handlers:Total", "loose=tests.gateway.requests.handlers:Loose"


class Total(streamproc.Handler):
    window = 8

    def __init__(self):
        self.kserve_inputs = {"INPUT": ("INT32", (-1, 2))}
        self.kserve_outputs = {"TOTAL": ("INT32", (2,)), "COUNT": ("INT64", (1,))}

    def open(self, start: int = 0):
        return {"total": np.full(2, start), "count": 0}

    async def process(self, stream, frame):
        if (frame["INPUT"] < 0).any():
            raise ValueError("a negative número")
        stream.state["total"] += frame["INPUT"].sum(0)
        stream.state["count"] += 1
        return {"TOTAL": stream.state["total"], "COUNT": stream.state["count"]}


class Loose(streamproc.Handler):
    """Declares no tensors. It adds up bytes that spell a number, and returns most other frames."""

    def open(self, start: int = 0):
        return start

    def restore(self, snapshot):
        if (state := super().restore(snapshot)) < 0:
            raise ValueError("a state below 0 cannot be restored")
        return state

    async def process(self, stream, frame):
        if frame == "raise":
            raise ValueError("so the state has to be restored")
        if isinstance(frame, bytes) and frame.strip().isdigit():
            stream.state += int(frame)
            return stream.state
        if isinstance(frame, dict) and "WORDS" in frame:
            for word in frame["WORDS"]:
                stream.emit({"WORD": word})
            return {"WORD": "."}
        if isinstance(frame, dict) and "PLAIN" in frame:
            return {"number": 1.5, "text": "é", "rows": [[1, 2]], "tracks": [{"id": 7}], "nothing": None}
        if frame == "spell":
            stream.emit("a")
            stream.emit("b")
        return frame

"""Handlers with a bug that shows only after the right history, and the same ones changed."""

import os
import threading
import time

import numpy as np

import streamproc

TARGET = "tests.debugging.handlers:{}"


class Cache(dict):
    """It comes back empty from a snapshot."""

    def __reduce__(self):
        return Cache, ()


class Mean(streamproc.Handler):
    """Divides by the sum of its frames, which fails once that is zero."""

    snapshot_frames = 4

    def __init__(self, scale: float = 1, api_key: str = ""):
        self.scale = scale

    def open(self, start: int = 0):
        if start < 0:
            raise ValueError("a negative start")
        return {"sum": start}

    async def process(self, stream, frame):
        if frame == "text":
            raise streamproc.BadFrame("not a number")
        if frame == "die":
            os._exit(7)
        if frame == "lock":
            stream.state["lock"] = threading.Lock()
            return stream.checkpoint()
        if frame == "large":
            stream.state["pages"] = [np.random.default_rng(page).random(2**17) for page in range(8)]
            return stream.checkpoint()
        if frame == "rewrite":
            stream.state["pages"] = [page + 1 for page in stream.state["pages"]]
            return stream.checkpoint()
        if frame == "cache":
            stream.state["cache"] = Cache(filled=True)
            return None
        if frame == "read the cache":
            return stream.state["cache"]["filled"]
        if frame == "talk":
            stream.emit("talking")
            while not stream.stopping:
                await self.divide(1)
            return "stopped"
        stream.state["sum"] += frame
        return {"mean": await self.divide(stream.state["sum"]), "seed": stream.seed}

    async def close(self, stream):
        if stream.state["sum"] == 13:
            raise RuntimeError("unlucky")

    @streamproc.batched
    def divide(self, sums):
        return [self.scale / total for total in sums]


class Mended(Mean):
    @streamproc.batched
    def divide(self, sums):
        return [self.scale / total if total else None for total in sums]


class Drifting(Mended):
    async def process(self, stream, frame):
        return await super().process(stream, 6 if frame == 5 else frame)


class Slow(streamproc.Handler):
    """A frame names the stage in which it takes `SECONDS`."""

    SECONDS = 0.05

    def open(self):
        return {}

    def decode(self, data):
        self._spend(data, "decode")
        return data

    async def process(self, stream, frame):
        stream.state["frame"] = frame
        self._spend(frame, "process")
        await stream.run_in_thread(self._spend, frame, "thread")
        await self.step(frame)
        if frame == "fail":
            raise RuntimeError("a secret of the frame's")
        stream.checkpoint()

    def snapshot(self, state):
        self._spend(state.get("frame"), "snapshot")
        return state

    def restore(self, snapshot):
        return snapshot

    @streamproc.batched
    def step(self, frames):
        return [self._spend(frame, "model") for frame in frames]

    def _spend(self, frame, stage):
        if frame == stage:
            time.sleep(self.SECONDS)

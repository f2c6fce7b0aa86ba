"""A handler that does what each frame says. It stands alone, so that a worker can load it as a file."""

import asyncio
import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter

import numpy as np

import streamproc


def pass_gate(path):
    """Block until the test opens the gate. One that is gone stays open."""
    with contextlib.suppress(FileNotFoundError), open(path) as gate:
        gate.read()


class Crash(BaseException):
    """Ends a worker on a thread, as a signal ends one in a process."""


def crash():
    if threading.current_thread().name.startswith("streamproc-"):
        raise Crash
    os.kill(os.getpid(), signal.SIGKILL)


class Scripted(streamproc.Handler):
    def __init__(self, device, greeting="hello"):
        self.greeting = greeting
        self.held = Counter()  # states opened or restored and not released, by tag

    def open(self, tag: str = "", start: int = 0, fail: str = "", close_gate: str = ""):
        if fail == "open":
            raise KeyError("no such camera")
        if fail == "crash":
            crash()
        self.held[tag] += 1
        state = {"tag": tag, "total": start, "seen": [], "fail": fail, "close_gate": close_gate}
        return state | {"lock": threading.Lock()} if fail == "save" else state

    def restore(self, snapshot):
        state = super().restore(snapshot)
        self.held[state["tag"]] += 1
        return state

    def release(self, state):
        self.held[state["tag"]] -= 1

    def decode(self, data):
        frame = data if isinstance(data, dict) else {"add": data}
        time.sleep(frame.get("decode_seconds", 0))
        if "decode_gate" in frame:
            pass_gate(frame["decode_gate"])
        if frame.get("fail") == "decode":
            raise streamproc.BadFrame("the image is cut off")
        if frame.get("fail") == "crash_decode":
            crash()
        return frame

    async def process(self, stream, frame):
        state, fail = stream.state, frame.get("fail")
        if fail == "refuse":
            raise streamproc.BadFrame("not this one")
        state["total"] += frame.get("add", 0)
        state["seen"] = [*state["seen"][-199:], stream.seq]
        for partial in frame.get("emit", []):
            stream.emit(random.random() if partial == "random" else partial)
        result = {"batch": await (self.patient if frame.get("patient") else self.model)(frame)}
        if "images" in frame:
            result["images"] = await self.classify.map(frame["images"])
        if "miscount" in frame:
            await self.miscount.map(frame["miscount"])
        if "thread_gate" in frame:
            await stream.run_in_thread(pass_gate, frame["thread_gate"])
        if "foreign" in frame:
            await asyncio.sleep(frame["foreign"])
        while frame.get("spin"):
            await self.model({})
        if fail == "raise":
            raise ValueError("broken\nINFO forged line")
        if fail == "unsendable":
            return object()
        if frame.get("checkpoint"):
            stream.checkpoint()
        if "blob" in frame:
            return bytes(frame["blob"])
        if "echo" in frame:
            return frame["echo"]
        load = {"seed": stream.seed, "skipped": stream.skipped, "backlog": stream.backlog}
        state["loads"] = [*state.get("loads", [])[-9:], load]
        held = self.held[frame.get("count", "")]
        return result | load | state | {"pid": os.getpid(), "greeting": self.greeting, "held": held}

    def _run(self, frames):
        for frame in frames:
            if "gate" in frame:
                pass_gate(frame["gate"])
            time.sleep(frame.get("seconds", 0))
            if frame.get("fail") == "batch":
                raise ArithmeticError("poisoned")
            if frame.get("fail") == "crash":
                crash()
            if len(frames) > frame.get("fits", len(frames)):
                raise MemoryError("out of memory")
        return [len(frames)] * len(frames)

    @streamproc.batched(max_size=64)
    def model(self, frames):
        return self._run(frames)

    @streamproc.batched(max_size=64, max_wait=1000, key=lambda frame: frame["patient"])
    def patient(self, frames):
        """Waits for every open stream, so a test knows what the batch holds."""
        return self._run(frames)

    @streamproc.batched(max_size=80, max_wait=1000)
    def classify(self, images):
        return [[image, len(images)] for image in images]

    @streamproc.batched
    def miscount(self, items):
        return items[:-1]

    async def close(self, stream):
        if stream.state["fail"] == "close":
            raise OSError("cannot flush")
        if stream.state["close_gate"]:
            await stream.run_in_thread(pass_gate, stream.state["close_gate"])
        return {"total": stream.state["total"]}


class Large(streamproc.Handler):
    """A state of many megabytes, whose snapshot a test can hold up."""

    def open(self, megabytes: int = 0):
        return {"data": bytearray(os.urandom(megabytes * 2**20)), "gate": None}

    async def process(self, stream, frame):
        stream.state["data"][-1:] = [frame["write"]] if "write" in frame else stream.state["data"][-1:]
        stream.state["gate"] = frame.get("gate")
        if frame.get("checkpoint"):
            stream.checkpoint()
        return [len(stream.state["data"]), bytes(stream.state["data"][-1:])]

    def snapshot(self, state):
        if state["gate"]:
            pass_gate(state["gate"])
        return state

    def restore(self, snapshot):
        return snapshot


class Tally(streamproc.Handler):
    """The stored sample of the state folder holds one of these, so its state must stay as it is."""

    def __init__(self):
        self.lock = threading.Lock()

    def open(self):
        return {"total": np.zeros(1, np.int64), "lock": self.lock}

    async def process(self, stream, frame):
        assert stream.state["lock"] is self.lock
        stream.state["total"] += frame
        stream.checkpoint()
        return stream.state["total"][0]

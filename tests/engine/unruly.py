"""Handlers that hang, leak and flood. They stand alone, so that a worker can load them as a file."""

import ctypes
import os
import subprocess
import threading

import numpy as np

import streamproc


def hold(path):
    """Block until the test opens the gate. One that is gone stays open."""
    if path and os.path.exists(path):
        with open(path) as gate:
            gate.read()


class Unruly(streamproc.Handler):
    """A frame is a map from what to do to its argument. The result is the count of frames, and the pid."""

    def __init__(self, lifetime: float = 0, with_child: bool = False):
        if lifetime:
            threading.Timer(lifetime, os._exit, [3]).start()
        self.child = subprocess.Popen(["sleep", "600"]).pid if with_child else None

    def open(self):
        return {"count": 0, "gate": None}

    def decode(self, data):
        hold(data.get("decode"))
        if data.get("keep the GIL in") == "decode":
            _keep_the_gil()
        return data

    async def process(self, stream, frame):
        stream.state["count"] += 1
        stream.state["gate"] = frame.get("snapshot")
        if "snapshot" in frame:
            stream.checkpoint()
        if "thread" in frame:
            await stream.run_in_thread(hold, frame["thread"])
        if frame.get("keep the GIL in") == "thread":
            await stream.run_in_thread(_keep_the_gil)
        if "background" in frame:
            await self.model(frame["background"])
        hold(frame.get("loop"))
        if "interpreter" in frame:
            ctypes.PyDLL(None).sleep(frame["interpreter"])  # keeps the GIL
        if "result" in frame:
            return RESULTS[frame["result"]]()
        return [stream.state["count"], os.getpid(), self.child]

    @streamproc.batched(background=True)
    def model(self, gates):
        for gate in gates:
            hold(gate)
        return gates

    def snapshot(self, state):
        hold(state["gate"])
        return state["count"], bytes(2**20 + 1)  # large enough to be taken on a thread

    def restore(self, snapshot):
        return {"count": snapshot[0], "gate": None}


def _keep_the_gil():
    ctypes.PyDLL(None).sleep(600)


class Speechless(Exception):
    def __str__(self):
        return 1


def _stammer():
    raise Speechless


def _shout():
    raise ValueError("x" * 10**7)


RESULTS = {
    "no masks": lambda: np.zeros((0, 1080, 1920), bool),
    "no masks, last": lambda: {"masks": np.zeros((1080, 1920, 0), bool)},
    "endless empty rows": lambda: np.zeros((2**40, 0), bool),
    "a map as a key": lambda: {type("Key", (dict,), {"__hash__": lambda _: 0})(): 1},
    "large": lambda: bytes(2**21),
    "a long exception": _shout,
    "an exception without words": _stammer,
}

import ctypes
import os
import time
from pathlib import Path

import streamproc


class Tally(streamproc.Handler):
    """Answers with the count and sum of its stream's frames, so that one lost or doubled shows."""

    window = 8

    def __init__(self, device, refuse_if=""):
        if refuse_if and Path(refuse_if).exists():
            raise streamproc.SetupError("the model does not fit")
        self.device = device

    def open(self):
        return 0, 0

    async def process(self, stream, frame):
        match frame:
            case "where":
                names = ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
                return {"device": self.device} | {name: os.environ.get(name) for name in names}
            case {"hold_gil": seconds}:
                return ctypes.PyDLL(None).sleep(seconds)
            case {"gate": gate}:
                Path(f"{gate}.reached").touch()
                while not Path(gate).exists():
                    time.sleep(0.005)
                Path(f"{gate}.{os.getpid()}").touch()
                return os.getpid()
            case {"emit_megabytes": count}:
                for _ in range(count):
                    stream.emit(bytes(1_000_000))
                return count
            case bytes():
                return frame
        stream.state = await self.step((stream.state, frame))
        return stream.state

    @streamproc.batched(max_size=64)
    def step(self, items):
        time.sleep(0.02)
        return [(count + 1, total + frame) for (count, total), frame in items]

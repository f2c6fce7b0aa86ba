"""After: Silero's voice detector, which models/voice has for Triton, as a handler.

pip install ".[grpc]" onnxruntime silero-vad
streamproc serve voice=examples/from_triton/handler.py:Voice --port 8000 --grpc-port 8001
"""

import os
from importlib.metadata import distribution

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

import streamproc


class Voice(streamproc.Handler):
    keep_seconds = 60

    def __init__(self):
        path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
        self.model = onnxruntime.InferenceSession(str(path))
        self.kserve_inputs = {"AUDIO": ("FP32", [1, 512])}
        self.kserve_outputs = {"SPEECH": ("FP32", [1, 1])}

    def open(self):
        return np.zeros(64, np.float32), np.zeros((2, 128), np.float32)

    async def process(self, stream, frame):
        speech, stream.state = await self.step((frame["AUDIO"][0], *stream.state))
        return {"SPEECH": speech[None]}

    @streamproc.batched(max_size=64)
    def step(self, items):
        chunks, tails, hidden = zip(*items, strict=True)
        inputs = {"input": np.hstack([tails, chunks]), "state": np.stack(hidden, 1), "sr": np.array(16000)}
        speech, hidden = self.model.run(None, inputs)
        return [(speech[row], (chunk[-64:], hidden[:, row])) for row, chunk in enumerate(chunks)]

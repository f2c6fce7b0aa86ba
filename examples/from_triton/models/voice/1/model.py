"""Before: Silero's voice detector on Triton's Python backend."""

import os
from importlib.metadata import distribution

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, args):
        path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
        self.model = onnxruntime.InferenceSession(str(path))
        self.states = {}

    def execute(self, requests):
        ids = [request.correlation_id() for request in requests]
        for id, request in zip(ids, requests, strict=True):
            if request.flags() & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.states[id] = np.zeros(64, np.float32), np.zeros((2, 128), np.float32)

        chunks = [backend.get_input_tensor_by_name(request, "AUDIO").as_numpy()[0] for request in requests]
        tails, hidden = zip(*(self.states[id] for id in ids), strict=True)
        inputs = {"input": np.hstack([tails, chunks]), "state": np.stack(hidden, 1), "sr": np.array(16000)}
        speech, hidden = self.model.run(None, inputs)

        for row, (id, request) in enumerate(zip(ids, requests, strict=True)):
            self.states[id] = chunks[row][-64:].copy(), hidden[:, row]
            if request.flags() & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                del self.states[id]
        return [backend.InferenceResponse([backend.Tensor("SPEECH", row[None])]) for row in speech]

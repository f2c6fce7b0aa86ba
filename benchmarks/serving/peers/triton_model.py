"""The model.py of Triton's Python backend. The model's name is the workload's."""

import triton_python_backend_utils as backend

from streamproc._bench.models import FramesModel, GruModel


class TritonPythonModel:
    def initialize(self, args):
        self.model = {"gru": GruModel, "frames": FramesModel}[args["model_name"]]()
        # By sequence ID. Triton's implicit state stays zero on this backend.
        self.states = {}

    def execute(self, requests):
        ids = [request.correlation_id() for request in requests]
        for id, request in zip(ids, requests, strict=True):
            if request.flags() & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.states[id] = self.model.first_state()
        frames = [request.inputs()[0].as_numpy()[0] for request in requests]
        replies = self.model.step([(frame, self.states[id]) for frame, id in zip(frames, ids, strict=True)])
        self.states.update(zip(ids, replies, strict=True))
        return [backend.InferenceResponse([backend.Tensor("reply", reply[None])]) for reply in replies]

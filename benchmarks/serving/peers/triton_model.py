"""The model.py of Triton's Python backend. The model's name is the workload's."""

import site
import sys
from pathlib import Path

# The backend embeds a bare interpreter, which knows nothing of the venv. The venv goes first for its
# numpy 1: with numpy 2, this backend fills each input with its first value.
sys.path.insert(0, (Path(__file__).parent / "site-packages.txt").read_text())
site.addsitedir(sys.path[0])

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

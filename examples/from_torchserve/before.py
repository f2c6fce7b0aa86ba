"""Before: Silero's voice detector as a TorchServe handler. It needs `sequenceBatching: true`."""

from importlib.metadata import distribution

import numpy as np
import torch
from ts.torch_handler.base_handler import BaseHandler


class Voice(BaseHandler):
    def initialize(self, context):
        self.model = torch.jit.load(
            distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
        )._model
        self.states = {}

    @torch.no_grad()
    def handle(self, data, context):
        ids = [context.get_sequence_id(index) for index in range(len(data))]
        chunks = torch.tensor(np.array([np.frombuffer(row["body"], "<i2") for row in data])) / 32768
        states = [self.states.get(id, (torch.zeros(64), torch.zeros(2, 128))) for id in ids]
        tails, hidden = zip(*states, strict=True)
        speech, hidden = self.model(torch.hstack([torch.stack(tails), chunks]), torch.stack(hidden, 1))
        for row, id in enumerate(ids):
            self.states[id] = chunks[row, -64:], hidden[:, row]
        return [{"speech": round(each.item(), 3)} for each in speech]

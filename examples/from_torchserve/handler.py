"""After: Silero's voice detector, which before.py has for TorchServe, as a handler.

pip install . silero-vad
streamproc serve voice=examples/from_torchserve/handler.py:Voice --port 8080
"""

from importlib.metadata import distribution

import numpy as np
import torch

import streamproc


class Voice(streamproc.Handler):
    def __init__(self):
        self.model = torch.jit.load(
            distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
        )._model

    def open(self):
        return torch.zeros(64), torch.zeros(2, 128)

    async def process(self, stream, frame):
        if not isinstance(frame, bytes) or len(frame) != 1024:
            raise streamproc.BadFrame("a frame is 512 samples of 16 bits")
        chunk = torch.tensor(np.frombuffer(frame, "<i2")) / 32768
        speech, stream.state = await self.step((chunk, *stream.state))
        return {"speech": round(speech.item(), 3)}

    @streamproc.batched(max_size=64)
    @torch.no_grad()
    def step(self, items):
        chunks, tails, hidden = zip(*items, strict=True)
        speech, hidden = self.model(
            torch.hstack([torch.stack(tails), torch.stack(chunks)]), torch.stack(hidden, 1)
        )
        return [(speech[row], (chunk[-64:], hidden[:, row])) for row, chunk in enumerate(chunks)]

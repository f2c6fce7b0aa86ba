"""A handler of your own, with a torch state: every stream's GRU step runs in one batch.

Run it here:  python examples/smooth.py
Or serve it:  streamproc serve smooth=examples/smooth.py:Smooth --set smooth.width=512
"""

import numpy as np
import torch

import streamproc


class Smooth(streamproc.Handler):
    def __init__(self, device: str, width: int = 8) -> None:
        torch.manual_seed(0)  # a stream may move, so every worker needs the same weights
        self.cell = torch.nn.GRUCell(width, width).to(device)
        self.device, self.width = device, width

    def open(self) -> torch.Tensor:
        return torch.zeros(self.width, device=self.device)

    def decode(self, data: list[float] | np.ndarray) -> torch.Tensor:
        if np.shape(data) != (self.width,):
            raise streamproc.BadFrame(f"a frame is {self.width} numbers")
        return torch.as_tensor(data, dtype=torch.float32)

    async def process(self, stream: streamproc.Stream, frame: torch.Tensor) -> dict[str, torch.Tensor]:
        stream.state = await self.step((frame, stream.state))
        return {"h": stream.state}

    @streamproc.batched(max_size=64)
    def step(self, items: list[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.Tensor]:
        frames, states = zip(*items, strict=True)
        return list(self.cell(torch.stack(frames).to(self.device), torch.stack(states)))


if __name__ == "__main__":
    with streamproc.local(Smooth) as client, client.session("smooth", "sensor-1") as session:
        for result in session.map(np.ones((3, 8))):
            print(result["h"].round(2))

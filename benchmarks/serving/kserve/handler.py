"""The `gru` workload with the tensors that Triton's model of it has."""

from typing import Any

from streamproc import Stream
from streamproc._bench import workloads
from streamproc._bench.models import GRU_WIDTH


class Gru(workloads.Gru):
    kserve_inputs = {"frame": ("FP32", [1, GRU_WIDTH])}  # noqa: RUF012
    kserve_outputs = {"reply": ("FP32", [1, GRU_WIDTH])}  # noqa: RUF012

    async def process(self, stream: Stream, frame: Any) -> Any:
        stream.state = await self.step((frame["frame"][0], stream.state))
        return {"reply": stream.state[None]}

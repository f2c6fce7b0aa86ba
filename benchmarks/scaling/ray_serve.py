"""The gru workload on Ray Serve: a websocket for each stream, raw bytes, and `serve.batch` with no wait.

A stream's state is a local variable of its connection, so there is no snapshot, log or recovery to pay for.
"""

import sys

import numpy as np
import ray
from fastapi import FastAPI, WebSocket
from ray import serve

from streamproc._bench.models import Array, GruModel

app = FastAPI()


@serve.deployment(max_ongoing_requests=1024, logging_config={"enable_access_log": False})
@serve.ingress(app)
class Gru:
    def __init__(self) -> None:
        self.model = GruModel()

    @app.websocket("/")
    async def stream(self, socket: WebSocket) -> None:
        await socket.accept()
        state = self.model.first_state()
        async for message in socket.iter_bytes():
            state = await self.step((np.frombuffer(message, np.float32), state))
            await socket.send_bytes(state.tobytes())

    @serve.batch(max_batch_size=64, batch_wait_timeout_s=0)
    async def step(self, items: list[tuple[Array, Array]]) -> list[Array]:
        return self.model.step(items)


if __name__ == "__main__":
    ray.init(sys.argv[1], log_to_driver=False)
    serve.run(Gru.bind())
    print("ready", flush=True)
    sys.stdin.read()
    serve.shutdown()

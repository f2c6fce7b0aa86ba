"""A model that takes 8 ordered images per request. Ten requests make one model call of 80 images."""

import contextlib

import numpy as np

import streamproc


class Fade(streamproc.Handler):
    """Says whether a clip gets brighter or darker."""

    def decode(self, data: list[np.ndarray]) -> list[np.ndarray]:
        if not isinstance(data, list) or len(data) != 8:
            raise streamproc.BadFrame("a request is a list of 8 images")
        return data

    async def process(self, stream: streamproc.Stream, frame: list[np.ndarray]) -> str:
        levels = await self.brightness.map(frame)
        return "fades in" if levels[-1] > levels[0] else "fades out"

    # The wait ends as soon as the batch is full, or every open stream is in it.
    @streamproc.batched(max_size=80, max_wait=5, key=np.shape)
    def brightness(self, images: list[np.ndarray]) -> np.ndarray:
        print(f"one model call of {len(images)} images")
        return np.stack(images).reshape(len(images), -1).mean(axis=1)


if __name__ == "__main__":
    rising = [np.full((64, 64, 3), 30 * step, np.uint8) for step in range(8)]
    with streamproc.local(Fade) as client, contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(client.session("fade")) for _ in range(10)]
        futures = [session.submit(rising[:: (-1) ** number]) for number, session in enumerate(sessions)]
        print([future.result() for future in futures])

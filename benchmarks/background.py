"""How busy a worker keeps its device, with and without `@batched(background=True)`.

    python benchmarks/background.py [--seconds 5]

The stand-in device sleeps 20 ms for a batch of 16, and each frame costs 0.5 ms of Python. 64 streams run on
a real server. The figure is their rate over that of the device called in a bare loop.
"""

import argparse
import asyncio
import time

import streamproc

STREAMS, BATCH = 64, 16
DEVICE_SECONDS, PYTHON_SECONDS = 0.02, 0.0005
_WARM_UP_SECONDS = 0.5


def device(items: list[int]) -> list[int]:
    time.sleep(DEVICE_SECONDS)
    return items


class Tracker(streamproc.Handler):
    async def process(self, stream: streamproc.Stream, frame: int) -> int:
        found = await self.detect(frame)
        done = time.thread_time() + PYTHON_SECONDS
        while time.thread_time() < done:
            pass
        return found

    @streamproc.batched(max_size=BATCH)
    def detect(self, items: list[int]) -> list[int]:
        return device(items)


def bare_rate(seconds: float) -> float:
    started, frames = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        frames += len(device([0] * BATCH))
    return frames / (time.perf_counter() - started)


async def served_rate(url: str, seconds: float) -> float:
    """Each stream has one frame in flight, as a camera does."""
    answered: list[float] = []

    async def camera() -> None:
        async with client.session("tracker") as session:
            while time.perf_counter() < end:
                await (await session.submit(0))
                answered.append(time.perf_counter())

    start = time.perf_counter() + _WARM_UP_SECONDS
    end = start + seconds
    async with streamproc.connect_async(url) as client:
        await asyncio.gather(*(camera() for _ in range(STREAMS)))
    return sum(start <= each < end for each in answered) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=5.0)
    seconds = parser.parse_args().seconds
    bare = bare_rate(min(seconds, 2))
    print(f"bare device: {bare:.0f} frames/s")
    for background in (False, True):
        settings = {"tracker": {"detect.background": background}}
        with streamproc.serve(
            {"tracker": Tracker}, port=0, device="cpu", workers=1, settings=settings
        ) as server:
            rate = asyncio.run(served_rate(server.url, seconds))
        print(f"background={background}: {rate:.0f} frames/s, {rate / bare:.2f} of the bare device")


if __name__ == "__main__":
    main()

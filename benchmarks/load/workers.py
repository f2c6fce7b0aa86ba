"""Whether `--workers auto` adds a worker where that helps, and only there.

    python -m benchmarks.load.workers [--seconds 5]

64 streams run in a closed loop on a stand-in device. Each load is served by one worker, and then by default
settings, which get time to settle first. Every result is checked, also across the moves.
"""

import argparse
import asyncio
import tempfile
import time

import streamproc
from benchmarks.load.stand_in import StandIn

STREAMS = 64
#: Milliseconds of Python for a frame, and of the device for a batch and for each of its items.
LOADS = {"Python": (4, 1, 0.1), "the device": (0.5, 4, 2)}


async def served(url: str, settling: float, seconds: float) -> tuple[float, list[dict]]:
    """The rate, and the workers at the end."""
    answered = 0

    async def stream() -> None:
        nonlocal answered
        async with client.session("stand-in") as session:
            count = 0
            while time.monotonic() < end:
                assert await (await session.submit(None)) == (count := count + 1)
                answered += start <= time.monotonic() < end

    async def workers() -> list[dict]:
        await asyncio.sleep(end - 0.5 - time.monotonic())
        return (await client.status())["workers"]

    start = time.monotonic() + settling
    end = start + seconds
    async with streamproc.connect_async(url) as client:
        found, *_ = await asyncio.gather(workers(), *(stream() for _ in range(STREAMS)))
    return answered / seconds, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=5.0)
    seconds = parser.parse_args().seconds
    print("| Bound by | `--workers` | Frames/s | Over one worker | Streams | Loads |\n" + "|---" * 6 + "|")
    for bound, costs in LOADS.items():
        rates = []
        for workers, settling in (1, 2), ("auto", 10):
            with tempfile.NamedTemporaryFile() as lock:
                own = dict(
                    zip(("lock", "python_ms", "fixed_ms", "item_ms"), (lock.name, *costs), strict=True)
                )
                options = {"port": 0, "device": "cpu", "workers": workers, "settings": {"stand-in": own}}
                with streamproc.serve({"stand-in": StandIn}, **options) as server:
                    rate, found = asyncio.run(served(server.url, settling, seconds))
            rates.append(rate)
            streams, loads = (", ".join(f"{each[key]:.2g}" for each in found) for key in ("streams", "load"))
            print(
                f"| {bound} | {workers} | {rate:.0f} | {rate / rates[0]:.2f} | {streams} | {loads} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""What a shared connection saves the gateway: its CPU time for small frames, with and without one."""

import argparse
import asyncio
import contextlib
import statistics

import streamproc
from streamproc._bench.load import Load
from streamproc._bench.scripts import WORKLOADS
from streamproc._bench.target import caller, run
from streamproc._cli.own_server import own_server

WARM_UP_SECONDS = 1.0


async def frames_per_cpu_second(url: str, streams: int, clients: int, seconds: float) -> float:
    """A client with one stream gives it a connection of its own."""
    async with contextlib.AsyncExitStack() as stack:
        made = [await stack.enter_async_context(streamproc.connect_async(url)) for _ in range(clients)]
        sessions = await asyncio.gather(*(made[number % clients].session("gru") for number in range(streams)))

        async def probe() -> dict[str, float]:
            return {"cpu_seconds": (await made[0].status())["cpu_seconds"]}

        load, scripts = Load(seconds, WARM_UP_SECONDS), map(WORKLOADS["gru"][1], range(streams))
        measured = await load.measure(map(load.closed_loop, map(caller, sessions), scripts), probe)
    if measured.wrong or measured.errors or not measured.server_cpu_us:
        raise SystemExit(f"wrong replies, or none: {measured}")
    return 1e6 / measured.server_cpu_us


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.multiplex", description=__doc__)
    parser.add_argument("--streams", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each measurement (default: 2)")
    parser.add_argument("--rounds", type=int, default=5, help="the table gives medians (default: 5)")
    args = parser.parse_args()
    ways = {"A connection each": args.streams, "One shared connection": 1}
    rates: dict[str, list[float]] = {way: [] for way in ways}
    with own_server(WORKLOADS["gru"][0], "--device=cpu") as url:
        for _ in range(args.rounds):
            for way, clients in ways.items():
                rates[way].append(run(frames_per_cpu_second(url, args.streams, clients, args.seconds)))
    print(f"| gru, {args.streams} streams | Frames per CPU second of the gateway (range) | Ratio |")
    print("|---|--:|--:|")
    base = statistics.median(rates["A connection each"])
    for way, each in rates.items():
        median = statistics.median(each)
        print(f"| {way} | {median:,.0f} ({min(each):,.0f} to {max(each):,.0f}) | {median / base:.2f} |")


if __name__ == "__main__":
    main()

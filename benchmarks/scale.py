"""One server with thousands of streams, and one with more load than it can take. Needs Linux and torch.

Run `python -m benchmarks.scale`. Every reply is checked, and a wrong one ends the run.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import statistics
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection

import streamproc
from benchmarks import processes
from streamproc._bench.load import Load, Measurement
from streamproc._bench.scripts import WORKLOADS, GruScript, SleeperScript
from streamproc._bench.target import BenchTarget, caller, run
from streamproc.commands import own_server

WARM_UP_SECONDS = 0.5
TOTAL_RATE = 4000
SLEEPER_STREAMS, SLEEPER_BATCH_MS = 64, 50


def measure(target: BenchTarget, streams: int, seconds: float, rate: float | None = None) -> Measurement:
    measured = run(target.measure(streams, Load(seconds, WARM_UP_SECONDS, rate, patience=0.5)))
    if measured.wrong or measured.errors or not measured.results:
        sys.exit(f"wrong replies, errors or no results: {measured}")
    return measured


def median(runs: list[Measurement], figure: str) -> float:
    return statistics.median(getattr(measured, figure) for measured in runs)


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row("---", *["--:"] * (len(columns) - 1))


def memory(target: BenchTarget, args: argparse.Namespace) -> None:
    # One short of the snapshot that empties a log.
    longest_log = streamproc.Handler.snapshot_frames - 1

    async def send(session: streamproc.AsyncSession, script: GruScript, seqs: range) -> None:
        for seq in seqs:
            if not script.accepts(seq, await caller(session)(script.frame(seq))):
                sys.exit("a reply was wrong")

    async def read() -> tuple[int, int, int]:
        scripts = [GruScript(number) for number in range(args.streams)]
        async with target.sessions(1) as (client, (session,)):
            await send(session, GruScript(0), range(300))
            server = processes.tree((await client.status())["pid"])
            empty = processes.memory_bytes(server)
        async with target.sessions(args.streams) as (_, sessions):
            streams = list(zip(sessions, scripts, strict=True))
            await asyncio.gather(*(send(*stream, range(1)) for stream in streams))
            opened = processes.memory_bytes(server)
            await asyncio.gather(*(send(*stream, range(1, longest_log)) for stream in streams[: args.few]))
            return empty, opened, processes.memory_bytes(server)

    empty, opened, logged = run(read())
    per_stream = (opened - empty) / args.streams / 1024
    heading("Memory of the gateway and the worker together (gru, 1 KiB frames)", "Of", "KiB")
    row("the server with one stream", f"{empty / 1024:,.0f}")
    row(f"each of {args.streams:,} streams, after one frame", f"{per_stream:,.0f}")
    row(
        f"a stream whose log is at its longest, {longest_log} frames",
        f"{per_stream + (logged - opened) / args.few / 1024:,.0f}",
    )


def cpu(target: BenchTarget, args: argparse.Namespace) -> None:
    heading("CPU per frame (gru)", "Load", "Streams", "Frames/s", "p99 ms", "Server CPU µs/frame", "Ratio")
    for label, total in ((f"{TOTAL_RATE:,} frames/s in all", TOTAL_RATE), ("closed loop", None)):
        runs: dict[int, list[Measurement]] = {args.few: [], args.streams: []}
        for _ in range(args.rounds):
            for streams, measured in runs.items():
                measured.append(measure(target, streams, args.seconds, total and total / streams))
        for streams, measured in runs.items():
            cost = median(measured, "server_cpu_us")
            rate, p99 = median(measured, "frames_per_second"), median(measured, "p99_ms")
            ratio = cost / median(runs[args.few], "server_cpu_us")
            row(label, f"{streams:,}", f"{rate:,.0f}", f"{p99:.1f}", f"{cost:.0f}", f"{ratio:.2f}")


def hold(target: BenchTarget, count: int, parent: Connection) -> None:
    async def wait() -> None:
        async with target.sessions(count):
            parent.send("open")
            await asyncio.to_thread(parent.poll, None)

    run(wait())


@contextlib.contextmanager
def idle_streams(target: BenchTarget, count: int) -> Iterator[None]:
    """Held by another process, as other people's streams would be."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    holder = context.Process(target=hold, args=(target, count, theirs))
    holder.start()
    theirs.close()
    try:
        ours.recv()
        yield
    finally:
        ours.close()
        holder.join()


def idle(target: BenchTarget, args: argparse.Namespace) -> None:
    runs: dict[int, list[Measurement]] = {0: [], args.streams: []}
    for _ in range(args.rounds):
        for count, measured in runs.items():
            with idle_streams(target, count):
                measured.append(measure(target, 1, args.seconds))
    heading("A lone stream in a closed loop (gru)", "Idle streams beside it", "p50 ms", "p99 ms")
    for count, measured in runs.items():
        row(f"{count:,}", f"{median(measured, 'p50_ms'):.2f}", f"{median(measured, 'p99_ms'):.2f}")


def overload(args: argparse.Namespace) -> None:
    settings = {"max_streams": SLEEPER_STREAMS, "batch_ms": SLEEPER_BATCH_MS, "item_ms": 0}
    flags = [f"--set=sleeper.{key}={value}" for key, value in settings.items()]
    most = 1000 / SLEEPER_BATCH_MS

    async def crowd(url: str) -> list[object]:
        async with streamproc.connect_async(url) as client:
            sessions = [client.session("sleeper") for _ in range(args.streams)]
            return list(await asyncio.gather(*sessions, return_exceptions=True))

    with own_server(WORKLOADS["sleeper"][0], "--device=cpu", "--max-load=inf", *flags) as url:
        opens = run(crowd(url))
        accepted = sum(isinstance(each, streamproc.AsyncSession) for each in opens)
        refused = sum(isinstance(each, streamproc.Overloaded) for each in opens)
        title = (
            f"Overload (a stand-in that sleeps, good for {SLEEPER_STREAMS} streams and "
            f"{most * SLEEPER_STREAMS:,.0f} frames/s). Of {len(opens):,} opens at once, {accepted} were "
            f"accepted, {refused:,} got `overloaded` "
            f"and {len(opens) - accepted - refused:,} failed otherwise."
        )
        heading(title, "Mode", "Offered frames/s", "Results/s", "Drops/s", "p99 ms")
        for mode, factor in (("live", 0.5), ("live", 2), ("live", 8), ("lossless", 8)):
            target = BenchTarget(url, "sleeper", SleeperScript, mode)  # type: ignore[arg-type]
            measured = measure(target, SLEEPER_STREAMS, args.seconds, factor * most)
            rates = (
                factor * most * SLEEPER_STREAMS,
                measured.frames_per_second,
                measured.dropped / args.seconds,
            )
            lag = "senders held back" if measured.unanswered else f"{measured.p99_ms:,.0f}"
            row(mode, *(f"{rate:,.0f}" for rate in rates), lag)


def main() -> None:
    on_gru = {"memory": memory, "cpu": cpu, "idle": idle}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*on_gru, "overload"], default=[*on_gru, "overload"])
    parser.add_argument(
        "--streams", type=int, default=2000, help="compared with a tenth as many (default: 2000)"
    )
    parser.add_argument("--seconds", type=float, default=2.0, help="of each measurement (default: 2)")
    parser.add_argument("--rounds", type=int, default=3, help="the tables give medians (default: 3)")
    args = parser.parse_args()
    if args.streams < 10 or args.seconds <= 0 or args.rounds < 1:
        parser.error("this needs 10 or more --streams, and --seconds and --rounds above 0")
    args.few = args.streams // 10

    if parts := [part for name, part in on_gru.items() if name in args.parts]:
        with own_server(
            WORKLOADS["gru"][0], "--device=cpu", f"--set=gru.max_streams={2 * args.streams}"
        ) as url:
            # Memory comes first, while the server has no freed memory to reuse.
            for part in parts:
                part(BenchTarget(url, "gru", GruScript), args)
    if "overload" in args.parts:
        overload(args)


if __name__ == "__main__":
    main()

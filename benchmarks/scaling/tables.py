"""Each table's servers and loads. Streams run in a closed loop, and every reply is checked."""

import contextlib
import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks import processes
from benchmarks.serving.peers import yardstick
from streamproc._bench import target
from streamproc._bench.load import Load, Measurement
from streamproc._bench.scripts import WORKLOADS, GruScript, Script
from streamproc._cli.own_server import launched
from tests.scaling.cluster import Cluster
from tests.servers import cli

WARM_UP_SECONDS = 0.4
SINK = "sink=benchmarks.scaling.handlers:Sink"
#: Ray Serve's proxy, and the port that its throughput preset gives the replica itself.
SERVE_PORTS = {"Ray Serve, through its proxy": 8000, "Ray Serve, straight to the replica": 30000}


class Figures(NamedTuple):
    frames_per_second: float
    p50_ms: float
    cpu_us: float


class Server(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]


class SizeScript:
    def __init__(self, size: int, stream: int) -> None:
        self._frame = os.urandom(size)

    def frame(self, seq: int) -> bytes:
        return self._frame

    def accepts(self, seq: int, reply: Any) -> bool:
        return bool(reply == len(self._frame))


@dataclass
class Bench:
    cluster: Cluster
    seconds: float
    rounds: int

    @contextlib.contextmanager
    def serving(self, link: str, *arguments: str) -> Iterator[Server]:
        ray = [f"--ray={self.cluster.address}"] if link == "Ray" else []
        with launched(*arguments, "--device=cpu", *ray) as server:
            yield Server(*server)

    def all_pids(self, link: str, server: Server) -> list[int]:
        on_ray = processes.tree(self.cluster.process.pid) if link == "Ray" else []
        return processes.tree(server.process.pid) + on_ray

    def measure(
        self, streams: Callable[[], Any], scripts: Callable[[], list[Script]], pids: list[int]
    ) -> Figures:
        """`streams` opens one call for each script. CPU time is that of `pids`."""

        async def probe() -> dict[str, float]:
            # Ray ends its idle processes at times of its own.
            return {
                "cpu_seconds": processes.cpu_seconds(pid for pid in pids if os.path.exists(f"/proc/{pid}"))
            }

        async def once() -> Measurement:
            load = Load(self.seconds, WARM_UP_SECONDS)
            async with streams() as calls:
                return await load.measure(map(load.closed_loop, calls, scripts()), probe)

        runs = [target.run(once()) for _ in range(self.rounds)]
        if bad := [run for run in runs if run.wrong or run.errors or not run.results]:
            sys.exit(f"wrong replies or none: {bad[0]}")
        rows = [(run.frames_per_second, run.p50_ms, run.server_cpu_us) for run in runs]
        return Figures(*map(statistics.median, zip(*rows, strict=True)))

    def load(
        self, server: Server, handler: str, script: Callable[[int], Script], count: int, pids: list[int]
    ) -> Figures:
        @contextlib.asynccontextmanager
        async def streams() -> Any:
            async with target.BenchTarget(server.url, handler, script).sessions(count) as (_, sessions):
                yield [target.caller(session) for session in sessions]

        return self.measure(streams, lambda: [script(number) for number in range(count)], pids)


def _markdown(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def workers(bench: Bench) -> str:
    handler, script = WORKLOADS["sleeper"]
    model = ["--set=sleeper.batch_ms=20", "--set=sleeper.item_ms=1", "--set=sleeper.step.max_size=16"]
    rows = []
    for link in ("Child process", "Ray"):
        rates = []
        with bench.serving(link, handler, *model) as server:
            for count in (1, 2, 4):
                cli("scale", "sleeper", count, "--server", server.url, check=True)
                rates.append(bench.load(server, "sleeper", script, 128, []).frames_per_second)
        rows.append([link, *(f"{rate:,.0f}" for rate in rates), f"{rates[-1] / rates[0]:.2f}"])
    return _markdown(["Link", "1 worker", "2 workers", "4 workers", "4 over 1"], rows)


def links(bench: Bench) -> str:
    handler, counts, rows = WORKLOADS["gru"][0], (1, 64), {}
    for link in ("Child process", "Ray"):
        with bench.serving(link, handler) as server:
            pids = bench.all_pids(link, server)
            rows[f"streamproc, {link} link"] = [bench.load(server, "gru", GruScript, n, pids) for n in counts]
    command = [sys.executable, "-m", "benchmarks.scaling.ray_serve", bench.cluster.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as serve:
        if "ready\n" not in serve.stdout:
            sys.exit("Ray Serve did not start")
        pids = processes.tree(bench.cluster.process.pid)
        for name, port in SERVE_PORTS.items():
            rows[name] = [
                bench.measure(
                    functools.partial(yardstick.streams, "gru", port, n),
                    lambda n=n: [GruScript(number) for number in range(n)],
                    pids,
                )
                for n in counts
            ]
        serve.kill()
    ours = rows["streamproc, Ray link"][1].frames_per_second
    head = ["Server", "1 stream: p50 ms", "CPU µs", "64 streams: frames/s", "CPU µs", "Ray link over this"]
    cells = [
        [
            *(name, f"{one.p50_ms:.2f}", f"{one.cpu_us:,.0f}"),
            *(
                f"{many.frames_per_second:,.0f}",
                f"{many.cpu_us:,.0f}",
                f"{ours / many.frames_per_second:.2f}",
            ),
        ]
        for name, (one, many) in rows.items()
    ]
    return _markdown(head, cells)


def gateway(bench: Bench) -> str:
    rows = []
    for link in ("Child process", "Ray"):
        with bench.serving(link, SINK) as server:
            for size, count in ((1_000, 256), (100_000, 64), (921_600, 16)):
                got = bench.load(
                    server, "sink", functools.partial(SizeScript, size), count, [server.process.pid]
                )
                figures = (size, count, got.frames_per_second, got.cpu_us, 1e6 / got.cpu_us)
                rows.append([link, *(f"{figure:,.0f}" for figure in figures)])
    head = ["Link", "Frame bytes", "Streams", "Frames/s reached", "Gateway CPU µs", "Frames per CPU second"]
    return _markdown(head, rows)

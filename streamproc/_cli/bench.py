"""`streamproc bench`."""

import argparse
import asyncio
import contextlib
import dataclasses
import functools
import json
import math
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from streamproc._bench import search, table
from streamproc._bench.load import Load, Measurement
from streamproc._bench.scripts import WORKLOADS, Script, Unchecked
from streamproc._bench.target import BenchTarget
from streamproc._bench.target import run as run_load
from streamproc._cli import connection
from streamproc._cli.own_server import own_server
from streamproc._client.client import Mode
from streamproc._worker.loading import split_target
from streamproc.errors import Overloaded, SetupError

HELP = "put load on a handler, and report throughput, latency and CPU per frame"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("handler", metavar="HANDLER", help=f"a built-in workload ({', '.join(WORKLOADS)}), or as for serve")
    add("--frames", nargs="+", type=Path, metavar="FILE", help="what to send: .json, .npy, or else bytes")
    add("--data", metavar="JSON", help="one frame to send, in place of --frames")
    add("--options", default="{}", metavar="JSON", help="each stream's options")
    add("--live", action="store_true", help="open the streams in live mode")
    add("--streams", type=_counts, metavar="N,N", help="one run for each (default: 1,8,64)")
    add("--rate", type=_positive, metavar="FPS", help="frames/s for each stream (default: a closed loop)")
    add("--latency", type=_positive, metavar="MS", help="find the most streams with this p99 at --rate")
    add(
        "--max-streams", type=_count, default=4096, metavar="N", help="where that search ends (default: 4096)"
    )
    add("--seconds", type=_positive, default=3.0, help="measured in each run (default: 3)")
    add("--warm-up", type=_positive, default=1.0, metavar="SECONDS", help="before each run (default: 1)")
    add("--format", choices=("table", "jsonl"), default="table")
    connection.add_server_arguments(parser, "start one")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a handler setting, without --server")
    add("--device", default="auto", help="as for serve, without --server")
    add("--workers", type=_count, metavar="N", help="as for serve, without --server")


def run(args: argparse.Namespace) -> int:
    if args.latency and not args.rate:
        raise SetupError("--latency needs --rate: the frames/s that each stream must hold")
    if args.rate and args.rate * args.seconds < 1:
        raise SetupError(f"at --rate {args.rate:g}, a stream sends no frame in --seconds {args.seconds:g}")
    if args.latency and args.streams and len(args.streams) > 1:
        raise SetupError("with --latency, --streams is the one number that the search starts from")
    if args.server and (args.set or args.workers or args.device != "auto"):
        raise SetupError("--set, --device and --workers have no effect with --server: give them to its serve")
    options = connection.parse_options(args.options)
    served, script = _workload(args)
    # Another server's handler need not be installed here.
    name = served.partition("=")[0] if args.server else split_target(served)[0]

    # Turn SIGTERM into an exit, so that the private server is stopped too.
    signal.signal(signal.SIGTERM, _exit)
    with contextlib.ExitStack() as stack:
        url = args.server or stack.enter_context(own_server(*_serve_arguments(args, name), "--", served))
        mode: Mode = "live" if args.live else "lossless"
        ssl = connection.ssl_context(args) if args.server else None
        target = BenchTarget(url, name, script, mode, options, args.api_key, ssl)
        runs = _Runs(args, target)
        if args.latency:
            runs.find_most_streams()
        else:
            for streams in args.streams or (1, 8, 64):
                runs.report(runs.measure(streams))
    return int(runs.failed)


def _exit(number: int, _: object) -> None:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        sys.exit(128 + number)
    # Raised here, the exit could land in a socket's callback, where uvloop takes it for a broken connection.
    loop.call_soon_threadsafe(sys.exit, 128 + number)


class _Runs:
    def __init__(self, args: argparse.Namespace, target: BenchTarget) -> None:
        self._args = args
        self._target = target
        self._titled = False
        #: Whether any reply was wrong, or any frame failed.
        self.failed = False

    def measure(self, streams: int) -> Measurement:
        args = self._args
        load = Load(args.seconds, args.warm_up, args.rate, patience=max(1.0, (args.latency or 0) / 1000))
        measured = run_load(self._target.measure(streams, load))
        self.failed |= bool(measured.wrong or measured.errors)
        return measured

    def report(self, measured: Measurement, verdict: str | None = None) -> None:
        fields = dataclasses.asdict(measured) | ({"verdict": verdict} if verdict else {})
        self._print(table.line(measured, verdict), fields)

    def find_most_streams(self) -> None:
        args = self._args
        most = search.most_streams(self._holds, args.streams[0] if args.streams else 1, args.max_streams)
        found = f"{most:,}" + (" (--max-streams ended the search)" if most == args.max_streams else "")
        promise = f"{args.rate:g} frames/s with a p99 of {args.latency:g} ms or less"
        self._print(f"most streams that hold {promise}: {found}", {"most_streams": most})

    def _holds(self, streams: int) -> bool:
        try:
            measured = self.measure(streams)
        except Overloaded as error:
            self._print(table.refused(streams, str(error)), {"streams": streams, "verdict": "overloaded"})
            return False
        shortfall = search.shortfall(measured, self._args.latency)
        self.report(measured, shortfall or "holds")
        return shortfall is None

    def _print(self, line: str, fields: dict[str, Any]) -> None:
        if self._args.format == "jsonl":
            line = json.dumps(fields)
        elif not self._titled:
            self._titled = True
            print(self._title(), table.HEADER, sep="\n")
        print(line, flush=True)

    def _title(self) -> str:
        args, name = self._args, self._target.handler
        checked = args.frames is None and args.data is None
        stand_in = " (a stand-in that sleeps, not a model)" if args.handler == "sleeper" else ""
        pace = f"{args.rate:g} frames/s per stream" if args.rate else "closed loop"
        return f"{name}{stand_in}: {pace}, {'every reply checked' if checked else 'replies not checked'}"


def _workload(args: argparse.Namespace) -> tuple[str, Callable[[int], Script]]:
    """The handler as `serve` takes it, and what its streams send."""
    served, script = WORKLOADS.get(args.handler, (args.handler, None))
    if args.frames is not None and args.data is not None:
        raise SetupError("give --frames or --data, not both")
    if args.frames is not None:
        return served, functools.partial(Unchecked, [_read(path) for path in args.frames])
    if args.data is not None:
        return served, functools.partial(Unchecked, [connection.parse_json("--data", args.data)])
    if script is None:
        raise SetupError(
            f"{args.handler!r} is not a built-in workload ({', '.join(WORKLOADS)}), "
            "so say what to send it with --frames FILE or --data JSON"
        )
    return served, script


def _serve_arguments(args: argparse.Namespace, name: str) -> list[str]:
    settings = connection.pairs("--set", args.set)
    arguments = [f"--set={name}.{key.removeprefix(f'{name}.')}={value}" for key, value in settings.items()]
    # The point is to find where streams fall behind, so none is refused before that.
    arguments += [f"--device={args.device}", "--max-load=inf"]
    return [*arguments, *([f"--workers={args.workers}"] if args.workers else [])]


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError):
        raise SetupError(f"{path} is not a numpy file of numbers") from None
    return connection.parse_json(str(path), data) if path.suffix.lower() == ".json" else data


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(part.strip()) for part in text.split(",")]

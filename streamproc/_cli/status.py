"""`streamproc status`."""

import argparse
import json
import sys
import time
from collections import Counter
from typing import Any, NoReturn

import streamproc
from streamproc._cli import connection
from streamproc._text import one_line
from streamproc.errors import SetupError, Unavailable

HELP = "show a server's workers and their streams, and the gateways that share its state"

_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print /v1/status as it is")
    parser.add_argument(
        "--watch",
        nargs="?",
        const=1.0,
        type=float,
        metavar="SECONDS",
        help="show it again and again, with rates (default: every second)",
    )
    connection.add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.watch is not None and not 0.05 <= args.watch <= 3600:
        raise SetupError(f"--watch takes from 0.05 to 3600 seconds, not {args.watch:g}")
    with connection.connect(args) as client:
        status = client.status()
        if args.watch is not None:
            _watch(client, status, args.watch, args.json)
    print(json.dumps(status, indent=2) if args.json else table(status))
    return 0


def _watch(client: streamproc.Client, before: dict[str, Any], seconds: float, as_json: bool) -> NoReturn:
    """Print the status every `seconds`, and keep going through a restart of the server."""
    before_at = time.monotonic()
    text = json.dumps(before) if as_json else table(before)
    while True:
        if as_json:
            print(text, flush=True)
        else:
            print(f"{_CLEAR_SCREEN * sys.stdout.isatty()}{time.strftime('%X')}\n{text}\n", flush=True)
        time.sleep(seconds)
        try:
            status, now = client.status(), time.monotonic()
        except Unavailable as error:
            text = json.dumps({"error": str(error)}) if as_json else one_line(str(error))
            continue
        text = (
            json.dumps(status) if as_json else f"{table(status)}\n\n{rates(before, status, now - before_at)}"
        )
        before, before_at = status, now


def rates(before: dict[str, Any], status: dict[str, Any], seconds: float) -> str:
    rows: list[list[object]] = [["HANDLER", "STREAMS", "RESULTS/S", "DROPS/S", "ERRORS/S", "MEAN LATENCY"]]
    for name, now in status["handlers"].items():
        then = before["handlers"].get(name)
        if then is None or before["pid"] != status["pid"] or then["result_seconds"] > now["result_seconds"]:
            then = {"outcomes": {}, "result_seconds": 0}  # a new server counts from zero
        new = Counter(now["outcomes"]) - Counter(then["outcomes"])
        results, drops = new.pop("result", 0), new.pop("dropped", 0)
        total_ms = 1000 * (now["result_seconds"] - then["result_seconds"])
        per_second = [f"{count / seconds:.1f}" for count in (results, drops, new.total())]
        rows.append([name, now["streams"], *per_second, f"{total_ms / results:.1f} ms" if results else "-"])
    return "\n".join(aligned(rows))


def aligned(rows: list[list[object]]) -> list[str]:
    texts = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in texts]


def _gateways(gateways: list[dict[str, Any]]) -> list[str]:
    rows: list[list[object]] = [["GATEWAY", "STATE", "HOST", "URL", "STREAMS", "WORKERS"]]
    for each in gateways:
        silent = each["state"] == "silent"
        name = each["id"] + " (this one)" * each["this"]
        state = f"silent for {each['silence_seconds']:.0f} s" if silent else each["state"]
        known = each["workers"] is not None and not silent
        load = [each["streams"], f"{each['ready_workers']}/{each['workers']}"] if known else ["-", "-"]
        rows.append([name, state, each["host"] or "-", each["url"] or "-", *load])
    return aligned(rows)


def table(status: dict[str, Any]) -> str:
    rows: list[list[object]] = [
        ["WORKER", "STATE", "PID", "DEVICE", "STREAMS", "LOAD", "MEAN BATCH", "RESTARTS", "VERSION"]
    ]
    for worker in status["workers"]:
        mean = f"{worker['items'] / worker['batches']:.1f}" if worker["batches"] else "-"
        device = f"{worker['device']} on {worker['node']}" if worker["node"] else worker["device"]
        cells = [
            worker["id"],
            worker["state"],
            worker["pid"] or "-",
            device,
            worker["streams"],
            f"{worker['load']:.0%}",
            mean,
            worker["restarts"],
            worker["version"] or "-",
        ]
        rows.append(cells)
    lines = aligned(rows)
    if asleep := [
        f"{each['asleep']} of {name}" for name, each in status["handlers"].items() if each["asleep"]
    ]:
        lines.append(f"asleep: {', '.join(asleep)}")
    if refused := [
        f"{each['refused']} of {name}" for name, each in status["handlers"].items() if each["refused"]
    ]:
        lines.append(f"refused for load: {', '.join(refused)}")
    if gateways := status.get("gateways"):
        lines += ["", *_gateways(gateways)]
    problems = [
        f"{name} cannot start: {each['start_error']}"
        for name, each in status["handlers"].items()
        if each["start_error"]
    ]
    problems += [f"{each['id']} is hung: {each['hang']}" for each in status["workers"] if each["hang"]]
    return "\n".join(lines + [one_line(problem) for problem in [*problems, status["store_error"]] if problem])

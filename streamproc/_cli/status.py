"""`streamproc status`."""

import argparse
import json
from typing import Any

from streamproc._cli import connection
from streamproc._text import one_line

HELP = "show a server's workers and their streams"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print /v1/status as it is")
    connection.add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    status = connection.remote(args).request("GET", "/v1/status")
    print(json.dumps(status, indent=2) if args.json else table(status))
    return 0


def table(status: dict[str, Any]) -> str:
    rows = [["WORKER", "STATE", "PID", "DEVICE", "STREAMS", "MEAN BATCH", "RESTARTS"]]
    for worker in status["workers"]:
        mean = f"{worker['items'] / worker['batches']:.1f}" if worker["batches"] else "-"
        device = f"{worker['device']} on {worker['node']}" if worker["node"] else worker["device"]
        cells = [
            worker["id"],
            worker["state"],
            worker["pid"] or "-",
            device,
            worker["streams"],
            mean,
            worker["restarts"],
        ]
        rows.append([one_line(str(cell)) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    problems = [
        f"{name} cannot start: {each['start_error']}"
        for name, each in status["handlers"].items()
        if each["start_error"]
    ]
    return "\n".join(lines + [one_line(problem) for problem in [*problems, status["store_error"]] if problem])

"""`streamproc drain`."""

import argparse
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from streamproc._cli import connection
from streamproc._client.remote import Remote
from streamproc.errors import Unavailable

HELP = "move a worker's streams to other workers, then restart it with the handler's current code"

_POLL_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("worker", metavar="WORKER", help="an ID from `streamproc status`")
    connection.add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    server = connection.remote(args)
    status = server.request("POST", f"/v1/workers/{quote(args.worker, safe='')}/drain")
    handler = next(worker["handler"] for worker in status["workers"] if worker["id"] == args.worker)
    print(f"draining {args.worker}", flush=True)
    wait_for(server, handler, lambda worker: worker["id"] != args.worker or worker["state"] == "ready")
    print(f"{args.worker} has restarted")
    return 0


def wait_for(server: Remote, handler: str, settled: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """The server's status, once each of the handler's workers has settled."""
    earlier_failures = None
    while True:
        status = server.request("GET", "/v1/status")
        if all(settled(worker) for worker in status["workers"] if worker["handler"] == handler):
            return status
        state = status["handlers"][handler]
        if earlier_failures is not None and state["failed_starts"] > earlier_failures:
            raise Unavailable(
                f"the new worker cannot start, and the server keeps trying: {state['start_error']}"
            )
        earlier_failures = state["failed_starts"]
        time.sleep(_POLL_SECONDS)

"""`streamproc scale`."""

import argparse
from urllib.parse import quote

from streamproc._cli import connection
from streamproc._cli.drain import wait_for
from streamproc._cli.status import table

HELP = "add or drain a handler's workers while its streams run, and even the load out"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("handler", metavar="HANDLER")
    parser.add_argument("workers", metavar="N", type=int)
    connection.add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    server = connection.remote(args)
    server.request("POST", f"/v1/handlers/{quote(args.handler, safe='')}/scale?workers={args.workers}")
    status = wait_for(server, args.handler, lambda each: each["state"] == "ready" and not each["leaving"])
    print(table(status))
    return 0

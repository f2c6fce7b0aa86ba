"""`streamproc call`."""

import argparse
import json
import sys
from typing import Any

import streamproc
from streamproc._cli import connection
from streamproc._protocol import json_text

HELP = "send one frame to a server and print its result as JSON"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("handler", metavar="HANDLER")
    parser.add_argument("frame", metavar="JSON", help="the frame; - reads it from standard input")
    parser.add_argument("--options", default="{}", metavar="JSON", help="the stream's options")
    connection.add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    frame = _parse("the frame", sys.stdin.buffer.read() if args.frame == "-" else args.frame)
    options = _parse("--options", args.options)
    if not isinstance(options, dict):
        raise streamproc.SetupError('--options takes a JSON object, such as {"language": "en"}')
    with connection.connect(args) as client:
        result = client.call(args.handler, frame, options=options)
    try:
        print(json_text.encode(result).decode())
    except TypeError as error:
        raise streamproc.Error(f"the result cannot be shown as JSON: {error}") from None
    return 0


def _parse(what: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise streamproc.SetupError(f"{what} is not JSON: {error}") from None

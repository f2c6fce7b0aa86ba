"""`streamproc call`."""

import argparse
import sys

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
    frame = connection.parse_json("the frame", sys.stdin.buffer.read() if args.frame == "-" else args.frame)
    options = connection.parse_options(args.options)
    with connection.connect(args) as client:
        result = client.call(args.handler, frame, options=options)
    try:
        print(json_text.encode(result).decode())
    except TypeError as error:
        raise streamproc.Error(f"the result cannot be shown as JSON: {error}") from None
    return 0

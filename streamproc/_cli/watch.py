"""`streamproc watch`."""

import argparse
import sys
from typing import Any

import streamproc
from streamproc._cli import connection
from streamproc._cli.status import aligned
from streamproc._protocol import json_text
from streamproc._text import one_line

HELP = "print a running stream's outcomes as JSON lines, or list the streams"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("handler", metavar="HANDLER", nargs="?", help="without it, list every stream")
    parser.add_argument("stream_id", metavar="STREAM", nargs="?", help="without it, list the handler's")
    parser.add_argument(
        "--frames", action="store_true", help="add each outcome's frame, with bytes as base64"
    )
    parser.add_argument("--errors", action="store_true", help="list only the streams that have had an error")
    connection.add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with connection.connect(args) as client:
        if args.stream_id is None:
            print(_table(client.streams(args.handler, errors=args.errors), args.errors))
        else:
            _follow(client.watch(args.handler, args.stream_id, frames=args.frames), args.frames)
    return 0


def _follow(watch: streamproc.Watch, frames: bool) -> None:
    told = 0
    for outcome in watch:
        if outcome.skipped:
            _print(type="skipped", count=outcome.skipped)
            told += outcome.skipped
        frame = {"frame": outcome.frame} if frames else {}
        if (error := outcome.error) is not None:
            fields = {"code": error.code, "message": str(error), "retryable": error.retryable}
            _print(type="error", seq=outcome.seq, **fields, **frame)
        elif outcome.dropped:
            _print(type="dropped", seq=outcome.seq)
        else:
            _print(type="result", seq=outcome.seq, data=outcome.result, **frame)
    if watch.skipped > told:
        _print(type="skipped", count=watch.skipped - told)
    _print(type="closed", data=watch.final)


def _print(**message: Any) -> None:
    try:
        line = json_text.encode(message)
    except TypeError as error:
        reason = f"the result cannot be shown as JSON: {error}"
        return _print(
            type="error", seq=message.get("seq"), code="handler_error", message=reason, retryable=False
        )
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def _table(streams: list[dict[str, Any]], errors: bool) -> str:
    rows: list[list[object]] = [["HANDLER", "STREAM", "CLIENT", "OUTCOMES/S", "LAG", "ERRORS", "VIEWERS"]]
    rows[0] += ["LAST ERROR"] * errors
    for each in streams:
        client = "attached" if each["attached"] else "gone" if each["state"] == "failed" else "away"
        rate, lag = f"{each['rate']:.1f}", f"{each['lag']:.2f} s"
        rows.append([each["handler"], each["id"], client, rate, lag, each["errors"], each["viewers"]])
        if errors:
            rows[-1].append(f"{each['last_error_seconds']:.0f} s ago: {one_line(each['last_error'])}")
    return "\n".join(aligned(rows))

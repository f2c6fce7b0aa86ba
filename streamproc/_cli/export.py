"""`streamproc export`."""

import argparse
import os
from pathlib import Path

from streamproc._cli import connection
from streamproc._client.failover import all_failed
from streamproc._client.remote import remotes
from streamproc._text import escaped
from streamproc.errors import SetupError, Unavailable
from streamproc.testing import _export_file

HELP = "save a running, sleeping or lately failed stream, for `streamproc replay`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("handler", metavar="HANDLER")
    parser.add_argument("stream_id", metavar="STREAM_ID")
    parser.add_argument("file", metavar="FILE", type=Path, help="it must not exist yet")
    parser.add_argument("--space", help="needed only if several API keys have a stream of this ID")
    connection.add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    data = _fetch(args)
    export = _export_file.parse(data, "the server's answer")
    try:
        # An earlier export may be the only copy of a failure. The file holds somebody's data.
        with open(args.file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(data)
    except OSError as error:
        raise SetupError(f"cannot write {args.file}: {error.strerror}") from None
    print(f"wrote {escaped(str(args.file))}, {len(data):,} bytes: {_export_file.summary(export)}")
    return 0


def _fetch(args: argparse.Namespace) -> bytes:
    failures = []
    for remote in remotes(args.server, args.api_key, connection.ssl_context(args)):
        try:
            return remote.export(args.handler, args.stream_id, args.space)
        except Unavailable as error:
            failures.append(error)
    raise all_failed(failures)

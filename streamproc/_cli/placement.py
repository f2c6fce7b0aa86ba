"""The flags of `streamproc serve` that say where workers run."""

import argparse
import contextlib
from collections.abc import Iterator

from streamproc._links import Placement
from streamproc._links.process import ProcessLink
from streamproc._server.devices import cores, parse_devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, metavar="N", help="per handler (default: one per device)")
    parser.add_argument("--device", default="auto", help="auto, cpu, or a list such as cuda:1,cuda:2")


@contextlib.contextmanager
def placement(args: argparse.Namespace) -> Iterator[Placement]:
    yield Placement(ProcessLink, parse_devices(args.device), cores())

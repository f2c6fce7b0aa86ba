"""`streamproc serve`."""

import argparse
import dataclasses
import logging
from pathlib import Path

from streamproc._cli import placement
from streamproc._cli.connection import pairs
from streamproc._router.limits import Limits
from streamproc._server.engine import Service
from streamproc._server.serve import Config, serve
from streamproc._worker.arguments import unknown
from streamproc._worker.loading import split_target
from streamproc.errors import SetupError

HELP = "serve handlers over websockets"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "handlers",
        nargs="+",
        metavar="HANDLER",
        help="tracking, speech, name=package.module:Class or name=file.py:Class",
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8765, help="0 picks a free one (default: %(default)s)")
    placement.add_arguments(parser)
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME.KEY=VALUE", help="a handler's setting"
    )
    parser.add_argument(
        "--state-dir", type=Path, metavar="DIR", help="keep sessions here, to survive a restart"
    )
    parser.add_argument("--debug", action="store_true", help="send tracebacks to clients")
    limits = parser.add_argument_group("limits")
    for limit in dataclasses.fields(Limits):
        limits.add_argument(
            f"--{limit.name.replace('_', '-')}",
            type=int if limit.type is int else float,
            default=limit.default,
            metavar="N",
            help=f"{limit.metadata['help']} (default: %(default)s)",
        )


def run(args: argparse.Namespace) -> int:
    if args.workers is not None and args.workers < 1:
        raise SetupError(f"--workers must be 1 or more, not {args.workers}")
    limits = Limits(**{limit.name: getattr(args, limit.name) for limit in dataclasses.fields(Limits)})
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with placement.placement(args) as where:
        services = _services(args.handlers, args.workers or len(where.devices), pairs("--set", args.set))
        serve(Config(services, where, args.host, args.port, args.state_dir, args.debug, limits))
    return 0


def _services(handlers: list[str], workers: int, settings: dict[str, str]) -> list[Service]:
    services: dict[str, Service] = {}
    for name, target in map(split_target, handlers):
        if name in services:
            raise SetupError(f"two handlers are named {name!r}")
        services[name] = Service(name, target, workers)
    for key, value in settings.items():
        name, _, setting = key.partition(".")
        if not setting:
            raise SetupError(f"--set takes NAME.KEY=VALUE, as in {next(iter(services))}.{key}={value}")
        if name not in services:
            raise SetupError(f"--set {key}: {unknown('handler', name, services)}")
        services[name].settings[setting] = value
    return list(services.values())

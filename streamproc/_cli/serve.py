"""`streamproc serve`."""

import argparse
import dataclasses
import os
from pathlib import Path

from streamproc._children import ADMIN_KEYS, API_KEYS, SECRETS, STATE_SECRET
from streamproc._cli import placement, settings
from streamproc._cli.connection import pairs
from streamproc._engine.fleet import Service
from streamproc._gateway import access, logs
from streamproc._gateway.tls import Certificate
from streamproc._router.limits import Limits
from streamproc._run.server import DEFAULT_TRACE_RATIO, Config, serve
from streamproc._run.stores import choose_storage
from streamproc._worker.arguments import unknown
from streamproc._worker.loading import split_target
from streamproc.errors import SetupError

HELP = "serve handlers over websockets and HTTP"
parse = settings.parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "handlers",
        nargs="*",
        metavar="HANDLER",
        help="tracking, speech, name=package.module:Class or name=file.py:Class",
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8765, help="0 picks a free one (default: %(default)s)")
    parser.add_argument(
        "--grpc-port", type=int, metavar="PORT", help="also serve Triton's gRPC clients, here"
    )
    placement.add_arguments(parser)
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME.KEY=VALUE", help="a handler's setting"
    )
    parser.add_argument(
        "--state-dir",
        metavar="DIR",
        help="where sessions are kept (default: $STATE_DIRECTORY, or ~/.local/state/streamproc/PORT)",
    )
    parser.add_argument(
        "--state-db",
        metavar="URL",
        help=f"or in Postgres (postgresql://...), for any gateway to carry on; needs {STATE_SECRET}",
    )
    parser.add_argument(
        "--no-state", action="store_true", help="write nothing to disk: sessions end with the server"
    )
    parser.add_argument("--debug", action="store_true", help="send tracebacks to clients")
    parser.add_argument(
        "--log-level",
        choices=["debug", "info", "warning", "error"],
        default="info",
        help="debug adds every stream's open and close (default: %(default)s)",
    )
    parser.add_argument(
        "--log-format", choices=["text", "json"], default="text", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--otlp-endpoint", metavar="URL", help="send OpenTelemetry spans here, such as http://localhost:4318"
    )
    parser.add_argument(
        "--trace-ratio",
        type=float,
        default=DEFAULT_TRACE_RATIO,
        metavar="SHARE",
        help="the share of frames to trace, of those without a traceparent (default: %(default)s)",
    )
    _add_access(parser)
    _add_limits(parser)
    settings.add_sources(parser)


def _add_access(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("access").add_argument
    add("--cert", type=Path, metavar="FILE", help="serve TLS with this certificate chain, in PEM")
    add("--key", type=Path, metavar="FILE", help="the certificate's private key")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="let in pages from this origin")
    add("--allow-host", action="append", default=[], metavar="NAME", help="without keys, answer to this name")
    add("--allow-no-keys", action="store_true", help="listen beyond loopback without keys, open to anyone")
    add(
        "--max-streams-per-key",
        type=int,
        default=access.DEFAULT_STREAMS_PER_KEY,
        metavar="N",
        help="the streams that each API key may have open (default: %(default)s)",
    )


def _add_limits(parser: argparse.ArgumentParser) -> None:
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
    if not args.handlers:
        raise SetupError("name a handler to serve, such as tracking, speech or name=file.py:Class")
    if args.key and not args.cert:
        raise SetupError(f"--key is the private key of --cert; API keys come from {API_KEYS}")
    if args.workers is not None and args.workers < 1:
        raise SetupError(f"--workers must be 1 or more, not {args.workers}")
    limits = Limits(**{limit.name: getattr(args, limit.name) for limit in dataclasses.fields(Limits)})
    rules = access.Access(
        access.read_keys(API_KEYS),
        access.read_keys(ADMIN_KEYS),
        max_streams_per_key=args.max_streams_per_key,
        origins=args.allow_origin,
        hosts=args.allow_host,
        allow_no_keys=args.allow_no_keys,
    )
    certificate = Certificate(args.cert, args.key) if args.cert else None
    storage = choose_storage(args.port, args.state_dir, args.state_db, args.no_state)
    # Libraries, such as Ray, start processes of their own.
    for variable in SECRETS:
        os.environ.pop(variable, None)
    logs.configure(args.log_level, as_json=args.log_format == "json")
    with placement.placement(args) as where:
        services = _services(args.handlers, args.workers, pairs("--set", args.set))
        serve(
            Config(
                services,
                where,
                args.host,
                args.port,
                storage,
                args.debug,
                limits,
                rules,
                certificate,
                args.grpc_port,
                args.otlp_endpoint,
                args.trace_ratio,
            )
        )
    return 0


def _services(handlers: list[str], workers: int | None, given: dict[str, str]) -> list[Service]:
    services: dict[str, Service] = {}
    for name, target in map(split_target, handlers):
        if name in services:
            raise SetupError(f"two handlers are named {name!r}")
        services[name] = Service(name, target, workers)
    for key, value in given.items():
        name, _, setting = key.partition(".")
        if not setting:
            raise SetupError(f"--set takes NAME.KEY=VALUE, as in {next(iter(services))}.{key}={value}")
        if name not in services:
            raise SetupError(f"--set {key}: {unknown('handler', name, services)}")
        services[name].settings[setting] = value
    return list(services.values())

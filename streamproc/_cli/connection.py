"""The flags by which a command reaches a server, or runs a handler itself."""

import argparse
import os
from typing import Any

import streamproc
from streamproc._client.client import DEFAULT_URL
from streamproc._client.remote import Remote
from streamproc.errors import SetupError


def add_server_arguments(parser: argparse.ArgumentParser, default: str | None = DEFAULT_URL) -> None:
    without = default or "run the handler in this process"
    parser.add_argument("--server", metavar="URL", default=default, help=f"the server (default: {without})")
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        default=os.environ.get("STREAMPROC_API_KEY"),
        help="the key for the server (default: $STREAMPROC_API_KEY)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser, None)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting of the handler, without --server",
    )
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda:N, without --server")


def pairs(flag: str, texts: list[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise SetupError(f"{flag} takes KEY=VALUE, not {text!r}")
    return dict(text.split("=", 1) for text in texts)


def open_client(
    args: argparse.Namespace, handler: str, settings: dict[str, Any] | None = None
) -> streamproc.Client:
    """`settings` are the command's own defaults, for a handler in this process."""
    if args.server is not None:
        if args.set or args.device != "auto":
            raise SetupError(
                "--set and --device have no effect with --server: give them to `streamproc serve`"
            )
        return streamproc.connect(args.server, api_key=args.api_key)
    given = {key.removeprefix(f"{handler}."): value for key, value in pairs("--set", args.set).items()}
    return streamproc.local(handler, settings=(settings or {}) | given, device=args.device)


def remote(args: argparse.Namespace) -> Remote:
    return Remote(args.server, args.api_key, None)

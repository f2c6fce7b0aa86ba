"""The flags by which a command reaches a server, or runs a handler itself, and their parsing."""

import argparse
import json
import os
import ssl
from typing import Any

import streamproc
from streamproc._client.client import DEFAULT_URL
from streamproc.errors import SetupError


class _AddUrl(argparse.Action):
    """Keeps the URLs in one text, as `connect` takes them."""

    def __call__(self, parser: object, args: argparse.Namespace, url: Any, flag: str | None = None) -> None:
        args.server = url if args.server is self.default else f"{args.server},{url}"


def add_server_arguments(parser: argparse.ArgumentParser, otherwise: str | None = None) -> None:
    """`otherwise` says what the command does without --server, if it does not use the default URL."""
    default = otherwise or DEFAULT_URL
    parser.add_argument(
        "--server",
        action=_AddUrl,
        metavar="URL",
        default=None if otherwise else DEFAULT_URL,
        help=f"the server; repeat it, or use commas, for several gateways (default: {default})",
    )
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        default=os.environ.get("STREAMPROC_API_KEY"),
        help="the key for the server (default: $STREAMPROC_API_KEY)",
    )
    parser.add_argument(
        "--ca-cert",
        metavar="FILE",
        default=os.environ.get("STREAMPROC_CA_CERT"),
        help="trust this certificate, or those it signed, for wss:// (default: $STREAMPROC_CA_CERT)",
    )


def add_client_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `open_client` reads: --server, --api-key, --ca-cert, --set and --device."""
    add_server_arguments(parser, "run the handler in this process")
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


def parse_json(what: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{what} is not JSON: {error}") from None


def parse_options(text: str) -> dict[str, Any]:
    if not isinstance(options := parse_json("--options", text), dict):
        raise SetupError('--options takes a JSON object, such as {"language": "en"}')
    return options


def open_client(
    args: argparse.Namespace,
    handler: str,
    *,
    settings: dict[str, Any] | None = None,
    reconnect_for: float = 60,
) -> streamproc.Client:
    """A client of --server, or else of the handler in this process, where --set overrides `settings`."""
    if args.server is not None:
        if args.set or args.device != "auto":
            raise SetupError(
                "--set and --device have no effect with --server: give them to `streamproc serve`"
            )
        return connect(args, reconnect_for)
    given = {key.removeprefix(f"{handler}."): value for key, value in pairs("--set", args.set).items()}
    return streamproc.local(handler, settings=(settings or {}) | given, device=args.device)


def connect(args: argparse.Namespace, reconnect_for: float = 60) -> streamproc.Client:
    return streamproc.connect(
        args.server, api_key=args.api_key, reconnect_for=reconnect_for, ssl=ssl_context(args)
    )


def ssl_context(args: argparse.Namespace) -> ssl.SSLContext | None:
    try:
        return ssl.create_default_context(cafile=args.ca_cert) if args.ca_cert else None
    except OSError as error:
        cause = "it holds no certificate in PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise SetupError(f"cannot use --ca-cert {args.ca_cert}: {cause}") from None

"""The `streamproc` command. Each subcommand is a module with `HELP`, `add_arguments` and `run`."""

import argparse
import importlib
import importlib.metadata
import os
import sys
from typing import NoReturn

from streamproc._text import one_line
from streamproc.errors import Error

COMMANDS = ("serve", "track", "transcribe", "call", "status", "drain", "scale", "demo", "bench")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)} (see --help)\n")


def _parser(argv: list[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="streamproc", description="A model server for streams that have memory.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("streamproc"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.HELP, description=module.HELP, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        args = _parser(argv).parse_args(argv)
        status: int = args.run(args)
    except Error as error:
        if "--debug" in argv:
            print(*getattr(error, "__notes__", []), sep="", end="", file=sys.stderr)
        print(f"streamproc: {one_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # As after `| head`. Without this, Python complains again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status

"""The `streamproc` command. Each subcommand is a module with `HELP`, `add_arguments` and `run`."""

import argparse
import importlib.metadata
import os
import sys
from importlib.metadata import EntryPoint
from typing import Any, NoReturn

from streamproc._source_names import without_secrets
from streamproc._text import one_line
from streamproc.errors import Error, SetupError

_GROUP = "streamproc.commands"
_OWN = {
    name: EntryPoint(name, f"{__name__}.{name.replace('-', '_')}", _GROUP)
    for name in (
        "serve",
        "call",
        "watch",
        "status",
        "drain",
        "roll",
        "scale",
        "export",
        "replay",
        "copy-state",
        "bench",
    )
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse repeats an argument that is out of place, which may be a URL with a password.
        message = " ".join(map(without_secrets, message.split()))
        self.exit(2, f"{self.prog}: {one_line(message)} (see --help)\n")


def _commands() -> dict[str, EntryPoint]:
    """Every command by name. The built-in ones come first, so that no plug-in replaces one."""
    commands = dict(_OWN)
    for point in sorted(importlib.metadata.entry_points(group=_GROUP), key=_ours_first):
        commands.setdefault(point.name, point)
    return commands


def _ours_first(point: EntryPoint) -> bool:
    return point.dist is None or point.dist.name != "streamproc"


def _load(point: EntryPoint) -> tuple[Any, argparse.ArgumentParser]:
    """The command's module, and its parser."""
    try:
        module = point.load()
        parser = _Parser(f"streamproc {point.name}", description=module.HELP, allow_abbrev=False)
        module.add_arguments(parser)
        if not callable(module.run):
            raise TypeError("its run is not a function")
        return module, parser
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise SetupError(f"the command {point.name!r} ({point.value}) cannot be loaded: {cause}") from error


def _overview(commands: dict[str, EntryPoint]) -> argparse.ArgumentParser:
    """Answers `--help`, `--version` and a command line that names no command."""
    parser = _Parser("streamproc", description="A model server for streams that have memory.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("streamproc"))
    listed = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, point in commands.items():
        try:
            summary = str(_load(point)[1].description)
        except SetupError as error:
            summary = one_line(str(error))
        listed.add_parser(name, help=summary.replace("%", "%%"))
    return parser


def _run(argv: list[str]) -> int:
    commands = _commands()
    if not argv or argv[0] not in commands:
        overview = _overview(commands)
        overview.parse_args(argv)
        overview.error("the command comes first")
    module, parser = _load(commands[argv[0]])
    # `serve` also takes its flags from the environment and a file.
    parse = getattr(module, "parse", _Parser.parse_args) if argv[0] in _OWN else _Parser.parse_args
    return module.run(parse(parser, argv[1:])) or 0


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        return _run(argv)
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

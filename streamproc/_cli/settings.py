"""Lets every flag of a command also come from the environment or a TOML file. A new flag needs nothing here.

ConfigArgParse ranks the three sources. This file adds the spelling of lists and tables, and hints for typos.
"""

import argparse
import difflib
import functools
import json
import os
import shlex
import tomllib
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

import configargparse

from streamproc._children import ADMIN_KEYS, API_KEYS, STATE_SECRET
from streamproc._worker.arguments import from_text, unknown
from streamproc.errors import SetupError

_PREFIX = "STREAMPROC_"
#: Variables that are read elsewhere.
_OTHERS = (API_KEYS, ADMIN_KEYS, STATE_SECRET, "STREAMPROC_API_KEY", "STREAMPROC_CA_CERT", "STREAMPROC_CACHE")


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        is_config_file=True,
        env_var=f"{_PREFIX}CONFIG",
        metavar="FILE",
        help="a TOML file of these settings",
    )
    parser.epilog = (
        "Each flag is also a variable (--state-dir is STREAMPROC_STATE_DIR) and a key of the --config file "
        f"(state_dir). API keys come only from {API_KEYS} and {ADMIN_KEYS}."
    )


def parse(flags: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """A flag beats the environment, which beats the file. `--set` adds up over all three."""
    # The flags are parsed alone first, so that --help and mistakes behave as in any other command.
    flags.parse_args(argv)
    defaults = vars(flags.parse_args([]))

    class TomlParser(configargparse.ConfigFileParser):  # type: ignore[misc]
        def parse(self, stream: TextIO) -> dict[str, Any]:
            return _file(stream, defaults)

    parser = _LayeredParser(
        parents=[flags],
        add_help=False,
        exit_on_error=False,
        auto_env_var_prefix=_PREFIX,
        config_file_parser_class=TomlParser,
        config_file_open_func=functools.partial(open, encoding="utf-8-sig"),
    )
    # ConfigArgParse fills no positional argument, and takes each flag from only one source. So the handlers,
    # and `--set` from the file and from the environment, go through these hidden flags.
    for stand_in in "--listed-handlers", "--file-set", "--environment-set":
        parser.add_argument(stand_in, action="append", default=[])
    try:
        args: argparse.Namespace = parser.parse_args(argv, env_vars=_environment(defaults))
    except argparse.ArgumentError as error:
        raise SetupError(parser.explain(error)) from None
    args.handlers = args.handlers or args.listed_handlers
    args.set = args.file_set + args.environment_set + args.set
    return args


class _LayeredParser(configargparse.ArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise SetupError(message)

    def explain(self, error: argparse.ArgumentError) -> str:
        """Name the variable or the file's key. argparse would name a flag that the user never typed."""
        for source, settings in self.get_source_to_settings_dict().items():
            for key, (action, text) in settings.items():
                if action and error.argument_name in action.option_strings:
                    path = source.partition("|")[2]
                    where = f"{path}: {key.replace('-', '_')}" if path else key
                    if action.choices:
                        return f"{where}: {unknown('value', text, action.choices)}"
                    return f"{where}: expected {action.type.__name__.replace('_', ' ')}, got {text!r}"
        return error.message


def _file(stream: TextIO, defaults: dict[str, Any]) -> dict[str, Any]:
    known = defaults.keys() - {"config"}
    try:
        table = tomllib.loads(stream.read())
    except ValueError as error:
        raise SetupError(f"{stream.name} is not TOML: {error}") from None
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if (variable := _PREFIX + name.upper()) in (API_KEYS, ADMIN_KEYS, STATE_SECRET):
            raise SetupError(f"{stream.name}: keys are kept out of this file; set {variable}")
        if name not in known:
            if isinstance(value, dict) and not difflib.get_close_matches(name, known):
                hint = "a handler's settings go in [set.NAME]"
                raise SetupError(f"{stream.name}: unknown table [{key}]; {hint}")
            raise SetupError(f"{stream.name}: {unknown('key', key, known)}")
        flag = {"handlers": "listed-handlers", "set": "file-set"}.get(name, name.replace("_", "-"))
        values[flag] = _as_text(name, value, defaults[name], f"{stream.name}: {key}")
    return values


def _environment(defaults: dict[str, Any]) -> dict[str, str]:
    known = [*map(str.upper, defaults), *(each.removeprefix(_PREFIX) for each in _OTHERS)]
    values = {}
    for variable, text in os.environ.items():
        # Kubernetes sets STREAMPROC_PORT=tcp://... where a service has our name.
        if not variable.startswith(_PREFIX) or not text or text.startswith("tcp://"):
            continue
        name = variable.removeprefix(_PREFIX)
        if name.isupper() and name.lower() in defaults:
            value = _as_text(name.lower(), text, defaults[name.lower()], variable)
            name = {"HANDLERS": "LISTED_HANDLERS", "SET": "ENVIRONMENT_SET"}.get(name, name)
            values[_PREFIX + name] = value if isinstance(value, str) else json.dumps(value)
        # A handler may have variables of its own, so only a near miss is an error.
        elif name not in known and (close := difflib.get_close_matches(name.upper(), known, 1, 0.75)):
            raise SetupError(f"unknown variable {variable}; did you mean {_PREFIX}{close[0]}?")
    return values


def _as_text(name: str, value: Any, default: Any, source: str) -> str | list[str]:
    """A variable's text or a TOML value, as it would be typed after the flag."""
    try:
        if name == "set" and isinstance(value, dict):
            return list(_pairs(value))
        if isinstance(value, list):
            words = list(map(_word, value))
            return words if isinstance(default, list) else ",".join(words)
        if isinstance(default, list):
            return shlex.split(_word(value) if name == "set" else _word(value).replace(",", " "))
        return _word(from_text(_word(value), bool) if isinstance(default, bool) else value)
    except ValueError as error:
        raise SetupError(f"{source}: {error}") from None


def _word(value: Any) -> str:
    if isinstance(value, dict):
        raise ValueError("expected a value, got a table")
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _pairs(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _pairs(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={_word(value)}"

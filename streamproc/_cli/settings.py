"""Lets every flag of a command also come from the environment or a TOML file.

A flag beats the environment, which beats the file. A new flag needs nothing here.
"""

import argparse
import difflib
import json
import os
import shlex
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamproc._server.access import ADMIN_KEYS, API_KEYS
from streamproc._worker.arguments import from_text, unknown
from streamproc.errors import SetupError

_PREFIX = "STREAMPROC_"
#: Variables that are read elsewhere.
_OTHERS = (API_KEYS, ADMIN_KEYS, "STREAMPROC_API_KEY", "STREAMPROC_CA_CERT", "STREAMPROC_CACHE")
#: Its KEY=VALUE pairs are a table in the file, and add up over the three sources.
_PAIRS = "set"


@dataclass(frozen=True)
class _Setting:
    action: argparse.Action
    default: Any

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, list) or self.action.nargs in ("*", "+")

    def read(self, value: Any, source: str) -> Any:
        """`value` is a variable's text, or whatever the file had."""
        try:
            if self.action.dest == _PAIRS:
                return list(_flatten(value)) if isinstance(value, dict) else _words(value)
            if self.is_list:
                return [self._one(each) for each in _words(value, commas=True)]
            return self._one(",".join(map(_text, value)) if isinstance(value, list) else _text(value))
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise SetupError(f"{source}: {error}") from None

    def _one(self, text: str) -> Any:
        action = self.action
        if action.nargs == 0:
            return from_text(text, bool)
        try:
            value = action.type(text) if callable(action.type) else text
        except ValueError:
            raise ValueError(f"expected {getattr(action.type, '__name__', '')}, got {text!r}") from None
        if action.choices is not None and value not in action.choices:
            raise ValueError(unknown("value", text, map(str, action.choices)))
        return value


def add_sources(parser: argparse.ArgumentParser) -> None:
    """Call last. What is not on the command line is then absent from the arguments until `complete`."""
    settings = {}
    for action in parser._actions:
        if action.default is not argparse.SUPPRESS:
            name = action.option_strings[-1].lstrip("-") if action.option_strings else action.dest
            settings[name.replace("-", "_")] = _Setting(action, action.default)
            action.help = action.help and action.help.replace("%(default)s", str(action.default))
            action.default = argparse.SUPPRESS
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of these settings")
    parser.epilog = (
        "Each flag is also a variable (--state-dir is STREAMPROC_STATE_DIR) and a key of the --config file "
        f"(state_dir). API keys come only from {API_KEYS} and {ADMIN_KEYS}."
    )
    parser.set_defaults(settings=settings)


def complete(args: argparse.Namespace) -> None:
    settings: dict[str, _Setting] = args.settings
    path = args.config or os.environ.get(f"{_PREFIX}CONFIG")
    layers = [_from_file(Path(path), settings) if path else {}, _from_environment(settings)]
    for name, setting in settings.items():
        dest = setting.action.dest
        values = [setting.default, *(layer[name] for layer in layers if name in layer)]
        values += [getattr(args, dest)] if dest in args else []
        setattr(args, dest, [pair for pairs in values for pair in pairs] if dest == _PAIRS else values[-1])


def _from_file(path: Path, settings: dict[str, _Setting]) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path} is not TOML: {error}") from None
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if (variable := _PREFIX + name.upper()) in (API_KEYS, ADMIN_KEYS):
            raise SetupError(f"{path}: keys are kept out of this file; set {variable}")
        if name not in settings:
            if isinstance(value, dict) and not difflib.get_close_matches(name, settings):
                raise SetupError(f"{path}: unknown table [{key}]; a handler's settings go in [set.NAME]")
            raise SetupError(f"{path}: {unknown('key', key, settings)}")
        values[name] = settings[name].read(value, f"{path}: {key}")
    return values


def _from_environment(settings: dict[str, _Setting]) -> dict[str, Any]:
    known = [*map(str.upper, settings), "CONFIG", *(each.removeprefix(_PREFIX) for each in _OTHERS)]
    values = {}
    for variable, text in os.environ.items():
        # Kubernetes sets STREAMPROC_PORT=tcp://... where a service has our name.
        if not variable.startswith(_PREFIX) or not text or text.startswith("tcp://"):
            continue
        name = variable.removeprefix(_PREFIX)
        if name.isupper() and name.lower() in settings:
            values[name.lower()] = settings[name.lower()].read(text, variable)
        # A handler may have variables of its own, so only a near miss is an error.
        elif name not in known and (close := difflib.get_close_matches(name.upper(), known, 1, 0.75)):
            raise SetupError(f"unknown variable {variable}; did you mean {_PREFIX}{close[0]}?")
    return values


def _text(value: Any) -> str:
    if isinstance(value, dict):
        raise ValueError("expected a value, got a table")
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _words(value: Any, commas: bool = False) -> list[str]:
    if isinstance(value, list):
        return [_text(each) for each in value]
    return shlex.split(_text(value).replace(",", " ") if commas else _text(value))


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={_text(value)}"

"""Checks settings and options against the signature that takes them, and converts those given as text."""

import contextlib
import difflib
import inspect
import json
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a misspelt name."""
    known = sorted(known)
    if close := difflib.get_close_matches(str(name), known, n=1):
        hint = f"did you mean {close[0]!r}?"
    else:
        hint = f"choose from: {', '.join(known)}" if known else "there are none"
    return f"unknown {kind} {str(name)[:100]!r}; {hint}"


def from_text(text: str, kind: Any) -> Any:
    """Read `text` as a `kind`: as it stands, as JSON, or as a comma-separated list."""
    readings: list[Any] = [text, [part.strip() for part in text.split(",") if part.strip()]]
    with contextlib.suppress(ValueError, RecursionError):
        readings.insert(0 if kind is Any else 1, json.loads(text))
    if text.lower() in ("none", "yes", "no", "on", "off"):
        readings.insert(1, None if text.lower() == "none" else text.lower() in ("yes", "on"))
    for reading in readings:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(reading, kind, strict=False)
    raise ValueError(f"expected {getattr(kind, '__name__', kind)}, got {text[:100]!r}")


def _checkable(kind: Any) -> bool:
    try:
        return "CustomType" not in repr(msgspec.inspect.type_info(kind))
    except (TypeError, NameError):
        return False


class Parameters:
    """The keyword parameters of `__init__` or `open`."""

    def __init__(self, fn: Callable[..., Any], kind: str, *, skip: Iterable[str] = ()) -> None:
        self._kind = kind
        try:
            hints = typing.get_type_hints(fn, include_extras=True)
        except (NameError, TypeError):
            hints = {}
        every = inspect.signature(fn).parameters.values()
        named = [p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in every)
        self.defaults = {p.name: p.default for p in named if p.name not in skip}
        self._types = {name: hint for name, hint in hints.items() if _checkable(hint)}

    def bind(self, given: Mapping[Any, Any], *, text: bool) -> dict[str, Any]:
        """Raise ValueError, naming the cause, unless `given` fits."""
        for name in given:
            if name not in self.defaults and not (self.takes_any and isinstance(name, str)):
                raise ValueError(unknown(self._kind, name, self.defaults))
        for name, default in self.defaults.items():
            if default is inspect.Parameter.empty and name not in given:
                raise ValueError(f"the {self._kind} {name!r} is required")
        return {name: self._convert(name, value, text) for name, value in given.items()}

    def _convert(self, name: str, value: Any, text: bool) -> Any:
        try:
            if text and isinstance(value, str):
                default = type(self.defaults.get(name))
                guess = default if default in (bool, int, float, str, list, tuple, dict) else Any
                return from_text(value, self._types.get(name, guess))
            return msgspec.convert(value, self._types[name]) if name in self._types else value
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"the {self._kind} {name!r}: {error}") from None

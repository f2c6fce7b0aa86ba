"""Checks settings and options against the signature that takes them, and converts those given as text."""

import contextlib
import difflib
import inspect
import json
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import msgspec

from streamproc.handler import Handler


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


def _overrides(handler: Handler, method: str) -> Iterator[Callable[..., Any]]:
    """The method, then each one that it overrides, short of `Handler`'s own."""
    if method in vars(handler):
        yield vars(handler)[method]
    for cls in type(handler).__mro__:
        if cls is Handler:
            return
        if method in vars(cls):
            yield vars(cls)[method].__get__(handler, type(handler))


class Parameters:
    """The keyword parameters of `__init__` or `open`. With `**`, also those of the method it overrides."""

    def __init__(self, handler: Handler, method: str, kind: str) -> None:
        self._kind = kind
        self.takes_any = False
        self.defaults: dict[str, Any] = {}
        self._required: list[str] = []
        self._types: dict[str, Any] = {}
        for depth, fn in enumerate(_overrides(handler, method)):
            try:
                hints = typing.get_type_hints(fn, include_extras=True)
            except (NameError, TypeError):
                hints = {}
            every = inspect.signature(fn).parameters.values()
            for each in every:
                if (
                    each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
                    and each.name not in self.defaults
                ):
                    self.defaults[each.name] = each.default
                    if each.name in hints and _checkable(hints[each.name]):
                        self._types[each.name] = hints[each.name]
                    # An override may well supply what the overridden method requires.
                    if each.default is each.empty and depth == 0:
                        self._required.append(each.name)
            if not any(each.kind is each.VAR_KEYWORD for each in every):
                break
            self.takes_any = True

    @contextlib.contextmanager
    def naming_unknown(self, given: Iterable[str], error_type: type[Exception]) -> Iterator[None]:
        """Turn the TypeError for an unknown keyword into a clear error.

        Only the call itself can show that a name is wrong, since an override may pop names from its `**`.
        """
        try:
            yield
        except TypeError as error:
            for name in given:
                if name not in self.defaults and f"unexpected keyword argument {name!r}" in str(error):
                    raise error_type(unknown(self._kind, name, self.defaults.keys() - {"device"})) from None
            raise

    def bind(self, given: Mapping[Any, Any], *, text: bool) -> dict[str, Any]:
        """Raise ValueError, naming the cause, unless `given` fits."""
        for name in given:
            if name not in self.defaults and not (self.takes_any and isinstance(name, str)):
                raise ValueError(unknown(self._kind, name, self.defaults))
        for name in self._required:
            if name not in given:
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


def by_stage(
    given: Mapping[Any, Any], known: Mapping[str, Collection[str]], catch_all: str | None, kind: str
) -> dict[str, dict[Any, Any]]:
    """Divide a chain's options or settings by stage: `STAGE.NAME`, a map under `STAGE`, or a bare name.

    A bare name goes to the first stage that knows it, or else to `catch_all`, a stage that takes any.
    """
    shares: dict[str, dict[Any, Any]] = {stage: {} for stage in known}
    for key, value in given.items():
        stage, _, name = str(key).partition(".")
        if stage in known and (name or isinstance(value, dict)):
            values = {name: value} if name else value
        elif (taker := next((each for each in known if key in known[each]), catch_all)) is not None:
            stage, values = taker, {key: value}
        else:
            names = [f"{each}.{name}" for each in known for name in known[each]]
            raise ValueError(
                unknown(kind, key, names if name else {n for each in known.values() for n in each})
            )
        if twice := shares[stage].keys() & values.keys():
            raise ValueError(f"the {kind} {str(twice.pop())[:100]!r} of {stage!r} is given twice")
        shares[stage] |= values
    return shares

"""Checks a handler's class, and builds it with its settings."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from streamproc import _pickles
from streamproc._calls import Batched
from streamproc._protocol import link
from streamproc._worker.arguments import Parameters, from_text, unknown
from streamproc.errors import SetupError
from streamproc.handler import Handler

_Positive = Annotated[int, Meta(ge=1)]
_Seconds = Annotated[float, Meta(ge=0)]
TRAITS: dict[str, Any] = {
    "window": _Positive,
    "max_streams": _Positive | None,
    "expected_load": Annotated[float, Meta(ge=0)],
    "snapshot_frames": _Positive,
    "snapshot_bytes": _Positive,
    "snapshot_seconds": _Seconds,
    "sleep_seconds": _Seconds,
    "keep_seconds": _Seconds | None,
    "lossless": bool,
    "recoverable": bool,
}
_BATCH_LIMITS: dict[str, Any] = {"max_size": _Positive, "max_wait": _Seconds, "background": bool}


def check(cls: Any) -> type[Handler]:
    if not (isinstance(cls, type) and issubclass(cls, Handler)):
        raise SetupError(f"{cls!r} is not a subclass of streamproc.Handler")
    if not inspect.iscoroutinefunction(cls.process) or cls.process is Handler.process:
        raise SetupError(f"{cls.__name__} needs `async def process(self, stream, frame)`")
    if not inspect.iscoroutinefunction(cls.close):
        raise SetupError(f"{cls.__name__}.close must be `async def`")
    names = "open", "decode", "is_real_time", "release", "snapshot", "restore"
    plain = {name: getattr(cls, name) for name in names}
    for name, fn in (plain | {name: method.fn for name, method in batched_methods(cls).items()}).items():
        if inspect.iscoroutinefunction(fn):
            raise SetupError(f"{cls.__name__}.{name} must be a plain `def`, not `async def`")
    return cls


def batched_methods(cls: type) -> dict[str, Batched[Any, Any]]:
    return dict(inspect.getmembers(cls, lambda member: isinstance(member, Batched)))


class Builder:
    def __init__(self, cls: type[Handler]) -> None:
        self._handler = cls.__new__(cls)
        self._parameters = parameters = Parameters(self._handler, "__init__", "setting")
        limits = {
            f"{name}.{limit}": kind for name in batched_methods(cls) for limit, kind in _BATCH_LIMITS.items()
        }
        #: The settings that every handler has.
        self.standard_settings = {
            name: kind for name, kind in (TRAITS | limits).items() if name not in parameters.defaults
        }
        self.settings = {*parameters.defaults, *self.standard_settings} - {"device"}
        self.takes_any = parameters.takes_any
        #: The settings that `__init__` was given.
        self.arguments: dict[str, Any] = {}

    def build(self, settings: Mapping[str, Any], device: str) -> Handler:
        handler, parameters, ours = self._handler, self._parameters, self.standard_settings
        arguments = dict(settings)
        if "device" in arguments:
            raise SetupError("the device is not a setting: use --device")
        overrides = {
            name: _convert(name, arguments.pop(name), ours[name]) for name in ours if name in arguments
        }
        for name in arguments:
            if name not in self.settings and not self.takes_any:
                raise SetupError(unknown("setting", name, self.settings))
        if "device" in parameters.defaults or self.takes_any:
            arguments["device"] = device
        try:
            arguments = parameters.bind(arguments, text=True)
        except ValueError as error:
            raise SetupError(str(error)) from None
        self.arguments = {name: arguments[name] for name in sorted(arguments) if name != "device"}
        # The overrides are set before `__init__`, which may read them, and again after, in case it set them.
        _override(handler, overrides)
        with parameters.naming_unknown(arguments, SetupError):
            type(handler).__init__(handler, **arguments)
        _override(handler, overrides)
        for name, kind in TRAITS.items():
            _convert(name, getattr(handler, name), kind)
        for name in ("kserve_inputs", "kserve_outputs"):
            if (signature := getattr(handler, name)) is not None:
                setattr(handler, name, _convert(name, signature, link.Signature))
        _pickles.note_owned(handler, device)
        return handler


def _convert(name: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(from_text(value, Any) if isinstance(value, str) else value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"the setting {name!r}: {error}") from None


def _override(handler: Handler, overrides: dict[str, Any]) -> None:
    for name, value in overrides.items():
        method, _, attribute = name.rpartition(".")
        setattr(getattr(handler, method) if method else handler, attribute, value)

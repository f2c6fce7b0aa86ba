"""A state's snapshot, in the handler's own format or the default one."""

from collections.abc import Callable
from typing import Any

from streamproc._pickles import dump, loads
from streamproc.handler import Handler


def _has_own_format(handler: Handler) -> bool:
    return type(handler).snapshot is not Handler.snapshot or type(handler).restore is not Handler.restore


def save(handler: Handler, state: Any, put: Callable[[bytes], None]) -> None:
    """Take a snapshot of the state, and call `put` with each of its pieces."""
    dump(handler, handler.snapshot(state) if _has_own_format(handler) else state, put)


def restore(handler: Handler, pieces: list[bytes]) -> Any:
    value = loads(handler, pieces)
    return handler.restore(value) if _has_own_format(handler) else value

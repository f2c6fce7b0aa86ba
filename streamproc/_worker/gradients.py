"""Sets torch's gradient mode on the threads that run a handler's code, without importing torch.

With gradients on, a recurrent state holds the graph of every frame before it. torch keeps the mode for each
thread, so each thread sets its own, as soon as anything has imported torch.
"""

import contextlib
import importlib.abc
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_WANTED = "_streamproc_gradients"


class _PendingMode(threading.local):
    #: The mode that this thread is to have once torch is there, or None if there is nothing to do.
    enabled: bool | None = None


_pending = _PendingMode()


@contextlib.contextmanager
def mode(enabled: bool) -> Iterator[None]:
    """Set this thread's mode, and put it back afterwards, since the thread may be the user's own."""
    before, _pending.enabled = _is_enabled(), enabled
    if "torch" not in sys.modules and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    apply_pending()
    try:
        yield
    finally:
        _pending.enabled = before
        apply_pending()
        if before:
            _pending.enabled = None  # torch's own default


def apply_pending() -> None:
    """Call before a handler's code, because another thread may have imported torch since the last time."""
    if _pending.enabled is not None and (torch := _torch()):
        torch.set_grad_enabled(_pending.enabled)
        _pending.enabled = None


def note_wanted(handler: object) -> None:
    """Call right after `__init__`. If that turned gradients on, they are on for all of the handler's code."""
    vars(handler)[_WANTED] = _is_enabled()


def wanted_by(handler: object) -> bool:
    return bool(vars(handler).get(_WANTED))


def _is_enabled() -> bool:
    if _pending.enabled is not None:
        return _pending.enabled
    return bool(torch.is_grad_enabled()) if (torch := _torch()) else True


def _torch() -> Any:
    # A module is in `sys.modules` while another thread is still importing it.
    torch = sys.modules.get("torch")
    return torch if torch and hasattr(torch, "set_grad_enabled") else None


class _TorchFinder(importlib.abc.MetaPathFinder):
    """For a method that imports torch and uses it in the same call."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or _pending.enabled is None:
            return None
        finders = [each for each in sys.meta_path[sys.meta_path.index(self) :] if each is not self]
        specs = (each.find_spec(name, path, target) for each in finders if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _TorchLoader(spec, spec.loader)
        return spec


class _TorchLoader(importlib.abc.Loader):
    def __init__(self, spec: ModuleSpec, loader: importlib.abc.Loader) -> None:
        self._spec, self._loader = spec, loader

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        apply_pending()


_FINDER = _TorchFinder()

"""Snapshots by pickle, in pieces. Only ever reads what the server's own workers wrote."""

import functools
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from streamproc._calls import Batched

PIECE_BYTES = 2**20
#: Stored snapshots may name a module as it was called when they were written.
_MOVED_MODULES = {"streamproc._worker.pickling": __name__}
_OWNED = "_streamproc_owned"
_VALUES = (str, bytes, int, float, tuple, frozenset, list, dict, set, np.generic, type, types.NoneType)


class _Owned:
    """The objects that a handler's `__init__` made. A snapshot holds their names in place of copies."""

    def __init__(self, handler: object, device: str) -> None:
        self.device = device
        self.by_name: dict[str, Any] = {"": handler}
        torch = sys.modules.get("torch")
        for name, value in list(vars(handler).items()):
            if torch is not None and isinstance(value, torch.nn.Module):
                self.by_name.update(value.named_modules(prefix=name))
                self.by_name.update(value.named_parameters(prefix=name))
            # Arrays and tensors are copied: a state may start out as one of the handler's.
            elif not isinstance(value, (*_VALUES, Batched, np.ndarray, torch.Tensor if torch else ())):
                self.by_name[name] = value
        self.names = {id(value): name for name, value in self.by_name.items()}


def note_owned(handler: object, device: str) -> None:
    """Call right after `__init__`: what is assigned later would be missing from a fresh worker."""
    vars(handler)[_OWNED] = _Owned(handler, device)


def _owned(handler: object) -> _Owned:
    if _OWNED not in vars(handler):
        note_owned(handler, "cpu")
    owned: _Owned = vars(handler)[_OWNED]
    return owned


# Stored snapshots name these two functions, so they keep their names and arguments.
def _reference(owned: _Owned, name: str) -> Any:
    if name not in owned.by_name:
        raise pickle.UnpicklingError(f"the state refers to the handler's '{name}', which it no longer has")
    return owned.by_name[name]


def _tensor(owned: _Owned, data: Any, dtype: str, shape: tuple[int, ...], on_cpu: bool) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return tensor if on_cpu else tensor.to(owned.device)


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, owned: _Owned) -> None:
        super().__init__(file, protocol=5)
        self._names = owned.names

    def reducer_override(self, value: Any) -> Any:
        if (name := self._names.get(id(value))) is not None:
            return _reference, (name,)
        torch = sys.modules.get("torch")
        if torch is None or type(value) is not torch.Tensor or value.layout is not torch.strided:
            return NotImplemented
        # torch's own pickling would save the whole batch behind a view.
        flat = value.detach().cpu().resolve_conj().contiguous().view(-1)
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        return _tensor, (data, str(value.dtype).removeprefix("torch."), tuple(value.shape), value.is_cpu)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, owned: _Owned) -> None:
        super().__init__(file)
        self._owned = owned

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(_MOVED_MODULES.get(module, module), name)
        return functools.partial(found, self._owned) if found in (_reference, _tensor) else found


def dump(handler: object, value: Any, put: Callable[[bytes], None]) -> None:
    def write(data: Any) -> None:
        # Small copies, so that no single one holds the interpreter for long.
        view = pickle.PickleBuffer(data).raw()
        for start in range(0, len(view), PIECE_BYTES):
            put(bytes(view[start : start + PIECE_BYTES]))

    _Pickler(types.SimpleNamespace(write=write), _owned(handler)).dump(value)


def dumps(handler: object, value: Any) -> list[bytes]:
    pieces: list[bytes] = []
    dump(handler, value, pieces.append)
    return pieces


def loads(handler: object, pieces: list[bytes]) -> Any:
    return _Unpickler(io.BytesIO(b"".join(pieces)), _owned(handler)).load()

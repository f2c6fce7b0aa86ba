"""Snapshots by pickle, in pieces. Only ever reads what the server's own workers wrote.

Joined, the pieces are a pickle, or else each large buffer that it refers to, the pickle, its length and
`_WITH_BUFFERS`. Where they are cut means nothing to a reader.
"""

import functools
import importlib
import importlib.util
import io
import marshal
import pickle
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from streamproc import _chunking
from streamproc._calls import Batched

#: Arrays, bytes and text of this size are kept out of the pickle, where any change would shift them.
BUFFER_BYTES = 2**12
_WITH_BUFFERS = b"buffers1"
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
            elif (isinstance(value, type) and "<" in value.__qualname__) or not isinstance(
                value, (*_VALUES, Batched, np.ndarray, torch.Tensor if torch else ())
            ):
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


# Stored snapshots name the next functions, so they keep their names and arguments.
def _reference(owned: _Owned, name: str) -> Any:
    if name not in owned.by_name:
        raise pickle.UnpicklingError(f"the state refers to the handler's '{name}', which it no longer has")
    return owned.by_name[name]


def _tensor(owned: _Owned, data: Any, dtype: str, shape: tuple[int, ...], on_cpu: bool) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    tensor.view(-1).view(torch.uint8).numpy()[:] = data.reshape(-1)
    return tensor if on_cpu else tensor.to(owned.device)


def _function(python: bytes, code: bytes, module: str, cells: Any) -> Any:
    if python != importlib.util.MAGIC_NUMBER:
        raise pickle.UnpicklingError("the state holds a lambda or a local function of another Python version")
    return types.FunctionType(marshal.loads(code), vars(importlib.import_module(module)), closure=cells)


def _cell() -> Any:
    return types.CellType()


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def _reduce_local_function(function: types.FunctionType) -> Any:
    """It has no name to be found by, so its code is saved. Unlike with cloudpickle, its globals are not."""
    module = function.__globals__.get("__name__", "")
    if getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
        return NotImplemented
    arguments = importlib.util.MAGIC_NUMBER, marshal.dumps(function.__code__), module, function.__closure__
    defaults = {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")}
    return _function, arguments, vars(function) | defaults, None, None, _set_attributes


def _reduce_cell(cell: types.CellType) -> Any:
    try:
        return _cell, (), {"cell_contents": cell.cell_contents}, None, None, _set_attributes
    except ValueError:  # its variable has no value
        return _cell, ()


class _Pickler(pickle.Pickler):
    """Large buffers go to `put` as they are met, and the pickle itself to `stream`."""

    def __init__(self, owned: _Owned, put: Callable[[bytes], None]) -> None:
        self.stream = stream = bytearray()
        #: By `id`: each buffer's number, and the buffer, so that nothing else takes that `id`.
        self.buffers: dict[int, tuple[int, object]] = {}
        self._names, self._put = owned.names, put

        def write(data: bytes) -> None:
            # Frames are optional, and their headers would fall elsewhere after any change in length.
            start = 0 if stream else 2
            is_frame = data[start : start + 1] == pickle.FRAME
            stream.extend(data[:start] + data[start + 9 :] if is_frame else data)

        super().__init__(types.SimpleNamespace(write=write), protocol=5)

    def persistent_id(self, value: Any) -> Any:
        if (kind := type(value)) is pickle.PickleBuffer:
            view = memoryview(value)
            if view.nbytes < BUFFER_BYTES:
                return None
            kind, data, shape = bytes if view.readonly else bytearray, value.raw(), view.shape or ()
        elif (kind is str or kind is bytes or kind is bytearray) and len(value) >= BUFFER_BYTES:
            data, shape = memoryview(value.encode(errors="surrogatepass") if kind is str else value), ()
        else:
            return None
        if (known := self.buffers.get(id(value))) is not None:
            return known[0]
        self.buffers[id(value)] = len(self.buffers), value
        for piece in _chunking.pieces(data, shape):
            self._put(piece)
        return kind.__name__, len(data)

    def reducer_override(self, value: Any) -> Any:
        if (name := self._names.get(id(value))) is not None:
            return _reference, (name,)
        kind = type(value)
        if kind is np.ndarray and value.nbytes >= BUFFER_BYTES and not value.flags.forc:
            return np.ascontiguousarray(value).__reduce_ex__(5)  # so that it is cut by its shape
        if kind is types.FunctionType:
            return _reduce_local_function(value) if "<" in value.__qualname__ else NotImplemented
        if kind is types.CellType:
            return _reduce_cell(value)
        if kind is types.ModuleType and sys.modules.get(module := value.__name__) is value:
            return importlib.import_module, (module,)
        torch = sys.modules.get("torch")
        if torch is None or kind is not torch.Tensor or value.layout is not torch.strided:
            return NotImplemented
        # torch's own pickling would save the whole batch behind a view.
        flat = value.detach().cpu().resolve_conj().contiguous().view(-1)
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        data = data.reshape(*value.shape, value.element_size())
        return _tensor, (data, str(value.dtype).removeprefix("torch."), tuple(value.shape), value.is_cpu)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pieces: list[bytes], owned: _Owned) -> None:
        self._owned, self._unread = owned, deque([memoryview(piece) for piece in pieces])
        self._buffers: list[Any] = []
        size, end = sum(map(len, pieces)), b"".join([piece[-16:] for piece in pieces[-16:]])[-16:]
        if end.endswith(_WITH_BUFFERS):
            before = self._take(size - len(end) - int.from_bytes(end[:8]))
            stream, self._unread = b"".join(self._unread), deque(before)
        else:
            stream = b"".join(pieces)
        super().__init__(io.BytesIO(stream))

    def _take(self, size: int) -> list[memoryview]:
        taken = []
        while size > 0:
            taken.append((piece := self._unread.popleft())[:size])
            if len(piece) > size:
                self._unread.appendleft(piece[size:])
            size -= len(piece)
        return taken

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return self._buffers[reference]
        kind, size = reference
        data = (bytearray() if kind == "bytearray" else b"").join(self._take(size))
        self._buffers.append(data.decode(errors="surrogatepass") if kind == "str" else data)
        return self._buffers[-1]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(_MOVED_MODULES.get(module, module), name)
        return functools.partial(found, self._owned) if found in (_reference, _tensor) else found


def dump(handler: object, value: Any, put: Callable[[bytes], None]) -> None:
    (pickler := _Pickler(_owned(handler), put)).dump(value)
    if pickler.buffers:
        pickler.stream += len(pickler.stream).to_bytes(8) + _WITH_BUFFERS
    for piece in _chunking.pieces(memoryview(pickler.stream)):
        put(piece)


def dumps(handler: object, value: Any) -> list[bytes]:
    pieces: list[bytes] = []
    dump(handler, value, pieces.append)
    return pieces


def loads(handler: object, pieces: list[bytes]) -> Any:
    return _Unpickler(pieces, _owned(handler)).load()

"""Users' values to and from msgpack, with arrays as ext type 1."""

import gc
import math
import re
import sys
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from streamproc._protocol.structure import check_structure

ARRAY_EXT = 1
_BIN8, _EXT8, _FIXEXT16 = 0xC4, 0xC7, b"\xd8"
#: The first byte of an encoded text, and of encoded bytes.
TEXT_MARKERS, BYTES_MARKERS = {*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB}, {_BIN8, 0xC5, 0xC6}
MAX_DIMENSIONS = 32
#: An empty array takes no bytes whatever its shape, but `tolist` makes a list for every index before its
#: first 0. The limits allow an empty set of masks for an 8-megapixel image, with the 0 on any axis.
_MAX_EMPTY_ROWS = 2**23
_MAX_EMPTY_SIDES = 2**32
#: What msgspec raises for bytes that are not what was asked for.
DECODE_ERRORS = (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError)
_SCALARS = frozenset([type(None), bool, int, float, str, bytes])

_pack = msgspec.msgpack.Encoder().encode
_unpack_array = msgspec.msgpack.Decoder(tuple[str, tuple[int, ...], memoryview]).decode


def _simplify(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor):
            return _simplify_scalar(value)
        # numpy has no bfloat16.
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return msgspec.Raw(_write_array(value))


@lru_cache(maxsize=256)
def _array_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """All of an array's encoding that comes before its bytes."""
    if dtype.kind not in "biufc":
        raise TypeError(f"an array of {dtype} cannot be sent: only numbers and booleans can")
    size = math.prod(shape) * dtype.itemsize
    body = b"\x93" + _pack(dtype.str) + _pack(shape) + _length(_BIN8, size)
    ext = _FIXEXT16 if len(body) + size == 16 else _length(_EXT8, len(body) + size)
    return ext + bytes([ARRAY_EXT]) + body


def _length(first: int, length: int) -> bytes:
    step = (length >= 2**8) + (length >= 2**16)
    return bytes([first + step]) + length.to_bytes(2**step)


def _write_array(array: np.ndarray[Any, Any]) -> bytes:
    header = _array_header(array.dtype, array.shape)
    return header + (array.data if array.nbytes > 2**14 and array.flags.c_contiguous else array.tobytes())


def _simplify_scalar(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.generic) and not isinstance(value, np.complexfloating):
        return value.item()
    plain: Any
    for plain in (str, int, float, bytes):
        if isinstance(value, plain):
            return plain(value)
    raise TypeError(
        f"a {type(value).__name__} cannot be sent: use maps, lists, text, bytes, numbers, arrays or tensors"
    )


@lru_cache(maxsize=256)
def _checked_dtype(name: str, shape: tuple[int, ...], size: int) -> np.dtype[Any]:
    if not re.fullmatch(r"[<>|=]?[biufc][0-9]{1,2}", name):
        raise ValueError(f"an array's dtype must be a number or boolean such as '<f4', not {name[:20]!r}")
    dtype = np.dtype(name)
    if math.prod(shape) * dtype.itemsize != size or (shape and min(shape) < 0):
        raise ValueError(f"an array of shape {shape} and dtype {name} does not fit its {size} bytes")
    _check_empty(shape)
    return dtype


def _check_empty(shape: tuple[int, ...]) -> None:
    if 0 in shape and (
        math.prod(shape[: shape.index(0)]) > _MAX_EMPTY_ROWS
        or math.prod(filter(None, shape)) > _MAX_EMPTY_SIDES
    ):
        raise ValueError(
            f"an empty array has shape {shape}; the sides before its first 0 may span {_MAX_EMPTY_ROWS}, "
            f"and all of them {_MAX_EMPTY_SIDES}"
        )


def _view_array(code: int, body: memoryview) -> np.ndarray[Any, Any]:
    if code != ARRAY_EXT:
        raise ValueError(f"ext type {code} is unknown; an array is ext type {ARRAY_EXT}")
    name, shape, data = _unpack_array(body)
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"an array has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    return np.ndarray(shape, _checked_dtype(name, shape, len(data)), data)


def _read_array(code: int, body: memoryview) -> np.ndarray[Any, Any]:
    # A copy is aligned and writable, and a handler that edits it cannot alter the log.
    array = _view_array(code, body)
    return array.copy() if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


_encode = msgspec.msgpack.Encoder(enc_hook=_simplify).encode


def encode(value: Any) -> bytes:
    return _write_array(value) if type(value) is np.ndarray else _encode(value)


#: For bytes from the server. A client's go through `decode_untrusted`.
decode = msgspec.msgpack.Decoder(ext_hook=_read_array).decode


_decode_in_place = msgspec.msgpack.Decoder(ext_hook=_view_array).decode


def check_readable(value: Any, data: bytes) -> None:
    """Raise if `decode` would refuse the value's encoding, as it does a map whose keys are maps."""
    kind = type(value)
    if kind not in _SCALARS and not (kind is np.ndarray and value.size and value.ndim <= MAX_DIMENSIONS):
        # Garbage collection would triple the time to decode many containers, which are all freed at once.
        if paused := len(data) > 2**20 and gc.isenabled():
            gc.disable()
        try:
            _decode_in_place(data)
        except DECODE_ERRORS as error:
            raise TypeError(f"no client could read this {kind.__name__}: {error}") from None
        finally:
            if paused:
                gc.enable()


def decode_untrusted(data: bytes | memoryview, max_depth: int, max_elements: int) -> Any:
    """Decode within limits. Whatever is wrong with `data` comes out as a ValueError."""
    try:
        check_structure(data, max_depth, max_elements)
        return decode(data)
    except DECODE_ERRORS as error:
        raise ValueError(str(error)) from None

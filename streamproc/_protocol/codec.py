"""Users' values to and from msgpack, with arrays as ext type 1."""

import math
import re
import sys
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from streamproc._protocol.structure import check_structure

ARRAY_EXT = 1
MAX_DIMENSIONS = 32
#: An empty array costs no bytes whatever its other sides, but a list made from it would.
_MAX_EMPTY_SIDES = 2**20
#: What msgspec raises for bytes that are not what was asked for.
DECODE_ERRORS = (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError)

_pack = msgspec.msgpack.Encoder().encode
_unpack_array = msgspec.msgpack.Decoder(tuple[str, list[int], memoryview]).decode


def _simplify(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor):
            return _simplify_scalar(value)
        # numpy has no bfloat16.
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if value.dtype.kind not in "biufc":
        raise TypeError(f"an array of {value.dtype} cannot be sent: only numbers and booleans can")
    flat = np.ascontiguousarray(value).data if value.size else b""
    return msgspec.msgpack.Ext(ARRAY_EXT, _pack((value.dtype.str, value.shape, flat)))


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


@lru_cache(maxsize=64)
def _dtype(name: str) -> np.dtype[Any]:
    if not re.fullmatch(r"[<>|=]?[biufc][0-9]{1,2}", name):
        raise ValueError(f"an array's dtype must be a number or boolean such as '<f4', not {name[:20]!r}")
    return np.dtype(name)


def _read_array(code: int, body: memoryview) -> np.ndarray[Any, Any]:
    if code != ARRAY_EXT:
        raise ValueError(f"ext type {code} is unknown; an array is ext type {ARRAY_EXT}")
    name, shape, data = _unpack_array(body)
    dtype = _dtype(name)
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"an array has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    if math.prod(shape) * dtype.itemsize != len(data) or (shape and min(shape) < 0):
        raise ValueError(f"an array of shape {shape} and dtype {name} does not fit its {len(data)} bytes")
    if not data and math.prod(side or 1 for side in shape) > _MAX_EMPTY_SIDES:
        raise ValueError(f"an empty array has shape {shape}; its other sides may span {_MAX_EMPTY_SIDES}")
    # A copy is aligned and writable, and a handler that edits it cannot alter the log.
    array = np.frombuffer(data, dtype).reshape(shape)
    return array.copy() if dtype.isnative else array.astype(dtype.newbyteorder("="))


encode = msgspec.msgpack.Encoder(enc_hook=_simplify).encode
#: For bytes from the server. A client's go through `decode_untrusted`.
decode = msgspec.msgpack.Decoder(ext_hook=_read_array).decode


def decode_untrusted(data: bytes | memoryview, max_depth: int, max_elements: int) -> Any:
    """Decode within limits. Whatever is wrong with `data` comes out as a ValueError."""
    try:
        check_structure(data, max_depth, max_elements)
        return decode(data)
    except DECODE_ERRORS as error:
        raise ValueError(str(error)) from None

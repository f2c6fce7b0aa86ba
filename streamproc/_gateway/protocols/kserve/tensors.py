"""KServe's tensors to and from a handler's values: arrays, or for BYTES nested lists of bytes."""

import contextlib
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamproc import errors
from streamproc._protocol import codec, json_text

_DTYPES = {"BOOL": np.dtype("?"), "BYTES": np.dtype(object)} | {
    f"{name}{8 * size}": np.dtype(f"<{kind}{size}")
    for name, kind in [("UINT", "u"), ("INT", "i"), ("FP", "f")]
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
#: In binary form each element of a BYTES tensor follows its length.
_LENGTH = struct.Struct("<I")
#: By the kind of dtype that is wanted, the types of the values that may be given for it.
_ACCEPTED_TYPES: dict[str, set[type]] = {"b": {bool}, "u": {int}, "i": {int}, "f": {int, float}}


class KServeTensor(NamedTuple):
    name: str
    #: Of objects that are bytes, for the datatype BYTES.
    array: NDArray[Any]

    @property
    def datatype(self) -> str:
        return _DATATYPES[self.array.dtype]

    def as_value(self) -> Any:
        return self.array.tolist() if self.array.dtype == object else self.array

    def as_binary(self) -> bytes:
        if self.array.dtype != object:
            return self.array.tobytes()
        return b"".join(_LENGTH.pack(len(each)) + each for each in self.array.flat)

    def as_flat_values(self) -> Any:
        if self.array.dtype != object:
            return self.array.ravel()
        return [each.decode(errors="replace") for each in self.array.flat]


def bad_input(name: str, problem: str) -> errors.Error:
    return errors.BadFrame(f"the input {name[:100]!r} {problem}")


def _checked_dtype(name: str, datatype: str, shape: Sequence[int], max_elements: int) -> np.dtype[Any]:
    if datatype not in _DTYPES:
        raise bad_input(name, f"has the datatype {datatype[:20]!r}, which is none of {', '.join(_DTYPES)}")
    if len(shape) > codec.MAX_DIMENSIONS or not all(0 <= side < 2**32 for side in shape):
        raise bad_input(name, f"has the impossible shape {str(list(shape))[:100]}")
    # Lists cost memory that an empty tensor's bytes do not show.
    if (datatype == "BYTES" or 0 in shape) and math.prod(filter(None, shape)) * len(shape) > max_elements:
        raise errors.TooLarge(f"the input {name[:100]!r} has over {max_elements} elements (--max-elements)")
    return _DTYPES[datatype]


def from_binary(
    name: str, datatype: str, shape: Sequence[int], data: bytes | memoryview, max_elements: int
) -> KServeTensor:
    dtype, count = _checked_dtype(name, datatype, shape, max_elements), math.prod(shape)
    if datatype != "BYTES":
        if len(data) != (size := count * dtype.itemsize):
            raise bad_input(
                name, f"has {len(data)} bytes, but {datatype} of shape {list(shape)} takes {size}"
            )
        return KServeTensor(name, np.ndarray(shape, dtype, data))
    values, end = list[bytes](), 0
    while len(values) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        values.append(bytes(data[start:end]))
    if end != len(data):
        raise bad_input(name, f"is not {count} elements of BYTES, each after its length")
    return from_values(name, datatype, shape, values, max_elements)


def from_values(
    name: str, datatype: str, shape: Sequence[int], values: Any, max_elements: int
) -> KServeTensor:
    """The values may be flat or nested."""
    dtype = _checked_dtype(name, datatype, shape, max_elements)
    try:
        array = _converted(values, dtype)
    except (ValueError, TypeError, OverflowError):
        raise bad_input(name, f"has data that is not an array of {datatype}") from None
    if array.size != (count := math.prod(shape)):
        raise bad_input(name, f"has {array.size} elements, but its shape {list(shape)} takes {count}")
    return KServeTensor(name, array.reshape(shape))


def _converted(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Raises where numpy would cut a fraction off, wrap a number around, or read one from text."""
    if (array := np.array(values, object)).ndim > codec.MAX_DIMENSIONS:
        raise ValueError
    types = set(map(type, array.flat))
    if dtype.kind == "O" and types <= {str, bytes}:
        flat = [each.encode() if isinstance(each, str) else each for each in array.flat]
        return np.array(flat, object).reshape(array.shape)
    if not types <= _ACCEPTED_TYPES.get(dtype.kind, set()):
        raise TypeError
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "iu" and (converted != array).any():
        raise OverflowError
    return converted


def from_result(name: str, value: Any, datatype: str | None) -> KServeTensor:
    """One output, as its declared datatype if it has one. What is no tensor goes as JSON, in BYTES."""
    array = value if isinstance(value, np.ndarray) else _as_array(value)
    if array is None or array.dtype not in _DATATYPES:
        array = np.array([json_text.encode(value)], object)
    if datatype is not None and array.dtype != (dtype := _DTYPES[datatype]):
        if array.size and object in (array.dtype, dtype):
            raise errors.HandlerError(f"the output {name!r} is {_DATATYPES[array.dtype]}, not {datatype}")
        array = array.astype(dtype)
    return KServeTensor(name, array)


def _as_array(value: Any) -> NDArray[Any] | None:
    # A lone value is a tensor of one element, since Triton has none without dimensions.
    values = value if isinstance(value, list) else [value]
    for datatype in ("BOOL", "INT64", "FP64", "BYTES"):
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            return _converted(values, _DTYPES[datatype])
    return None

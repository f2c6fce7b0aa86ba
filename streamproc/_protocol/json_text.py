"""Users' values as JSON: arrays become lists, bytes base64, and what is not finite null.

Run as a program, it converts the wire messages on its input, each preceded by its length.
"""

import itertools
import math
import operator
import struct
import sys
from typing import Any

import msgspec
import numpy as np

from streamproc._protocol import codec, wire

LENGTH = struct.Struct("<Q")
#: An empty array costs no bytes whatever its other sides, but the lists in its place would.
_MAX_EMPTY_LISTS = 1024


class TooManyLists(Exception):
    pass


class TooManyElements(ValueError):
    pass


def _simplify(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist() if _count_lists(value) else []
    if isinstance(value, complex):
        return [value.real, value.imag]
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _count_lists(array: np.ndarray[Any, Any]) -> int:
    """The number of lists in the array's JSON form. It is 0 for an empty array that would have too many."""
    if array.size:
        return 1 + sum(itertools.accumulate(array.shape[:-1], operator.mul))
    rows = list(itertools.accumulate(array.shape[: array.shape.index(0)], operator.mul))
    return 0 if rows and rows[-1] > _MAX_EMPTY_LISTS else 1 + sum(rows)


def check_elements(text: bytes | bytearray, limit: int) -> None:
    """Count them before anything is allocated: every element follows one of these marks."""
    if len(text) > limit and sum(map(text.count, b",:[{")) > limit:
        raise TooManyElements(f"the JSON has more than the limit of {limit} elements (--max-elements)")


def to_frame(text: bytes | bytearray, max_elements: int) -> bytes:
    """A client's JSON as an encoded frame. Raises one of `codec.DECODE_ERRORS`."""
    check_elements(text, max_elements)
    return codec.encode(msgspec.json.decode(text))


encode = msgspec.json.Encoder(enc_hook=_simplify).encode


def message(given: wire.ServerMessage | wire.ViewerMessage, max_lists: float = math.inf) -> bytes:
    """The message as JSON. Raises `TooManyLists` if its arrays would become more than `max_lists` lists.

    Size alone does not bound the work, since one byte in 32 dimensions becomes 32 lists.
    """
    if not isinstance(given, wire.WithData):
        return encode(given)

    def simplify(value: Any) -> Any:
        nonlocal max_lists
        if isinstance(value, np.ndarray) and (max_lists := max_lists - _count_lists(value)) < 0:
            raise TooManyLists
        return _simplify(value)

    try:
        data = msgspec.json.encode(codec.decode(given.data), enc_hook=simplify)
    except codec.DECODE_ERRORS as error:
        return failed(given, str(error))
    return encode(msgspec.structs.replace(given, data=msgspec.Raw(data)))


def failed(given: wire.WithData, cause: str) -> bytes:
    """What is sent in place of a message whose data has no JSON form."""
    if isinstance(given, wire.Result | wire.Closed):
        seq = given.seq if isinstance(given, wire.Result) else None
        return encode(wire.error("handler_error", f"the result cannot be sent as JSON: {cause}", seq))
    # Any other message gets null data, since an error would be taken for the frame's outcome.
    return encode(msgspec.structs.replace(given, data=msgspec.Raw(b"null")))


def _main() -> None:
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while head := source.read(LENGTH.size):
        text = message(msgspec.msgpack.decode(source.read(*LENGTH.unpack(head)), type=wire.WithData))
        sink.writelines([LENGTH.pack(len(text)), text])
        sink.flush()


if __name__ == "__main__":
    _main()

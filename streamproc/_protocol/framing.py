"""The header and the mask of a websocket frame (RFC 6455, section 5.2)."""

import os
import struct

import numpy as np

try:
    from websockets.speedups import apply_mask
except ImportError:
    from websockets.utils import apply_mask

__all__ = ["BINARY", "TEXT", "apply_mask", "read_header", "unmask_in_place", "write"]

#: The first byte of a frame that is a whole message.
TEXT, BINARY = 0x81, 0x82
_MASKED = 0x80

_short, _long = struct.Struct("!BBH").pack, struct.Struct("!BBQ").pack


def write(first: int, data: bytes, masked: bool) -> tuple[bytes, bytes]:
    """The frame's header and its body."""
    length, flag = len(data), _MASKED if masked else 0
    if length < 126:
        header = bytes((first, flag | length))
    else:
        header = _short(first, flag | 126, length) if length < 2**16 else _long(first, flag | 127, length)
    if not masked:
        return header, data
    mask = os.urandom(4)
    return header + mask, apply_mask(data, mask)


def read_header(data: bytes, at: int) -> tuple[int, int, bytes] | None:
    """Where the body starts, its length, and its mask if any. None if the header is not all there."""
    if len(data) < at + 2:
        return None
    second, start = data[at + 1], at + 2
    if (length := second & 0x7F) >= 126:
        start += 2 if length == 126 else 8
        length = int.from_bytes(data[at + 2 : start])
    body = start + 4 if second & _MASKED else start
    return (body, length, data[start:body]) if body <= len(data) else None


def unmask_in_place(body: memoryview, mask: bytes) -> None:
    whole = len(body) // 8 * 8
    words = np.frombuffer(body[:whole], np.uint64)
    words ^= np.frombuffer(mask * 2, np.uint64)[0]
    body[whole:] = apply_mask(bytes(body[whole:]), mask)

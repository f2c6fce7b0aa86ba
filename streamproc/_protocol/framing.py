"""The header and the mask of a websocket frame (RFC 6455, section 5.2)."""

import os
import struct
from collections.abc import Iterator

import numpy as np

try:
    from websockets.speedups import apply_mask as apply_mask
except ImportError:
    from websockets.utils import apply_mask as apply_mask

#: The first byte of a frame that is a whole message.
TEXT, BINARY = 0x81, 0x82
_MASKED = 0x80
#: From this size on, avoiding a copy of a body is worth an extra call.
LARGE_BYTES = 2**16
_MASKS_DRAWN = 16

_tiny, _short, _long = (struct.Struct(layout).pack for layout in ("!BB", "!BBH", "!BBQ"))
_split_masks = struct.Struct("4s" * _MASKS_DRAWN).unpack


def write_header(first: int, length: int, mask: bytes) -> bytes:
    flag = _MASKED if mask else 0
    if length < 126:
        return _tiny(first, flag | length) + mask
    return (_short(first, flag | 126, length) if length < 2**16 else _long(first, flag | 127, length)) + mask


def masks() -> Iterator[bytes]:
    """Random masks, drawn several at a time to spare each frame a system call."""
    while True:
        yield from _split_masks(os.urandom(4 * _MASKS_DRAWN))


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

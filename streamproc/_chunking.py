"""Cuts a buffer into pieces, so that a small change to it leaves most of the pieces as they were.

The cuts are content-defined: they follow the bytes, not the offsets, so they survive an insertion or a
sliding window. Changing these rules is safe, and costs each stream one snapshot in full.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

#: A buffer up to this size is one piece.
WHOLE_BYTES = 2**16
_MIN_BYTES, _MEAN_BYTES, _MAX_BYTES = 2**13, 2**15, 2**17
#: The end of a long run of an array is where it grows, so that is cut finer.
_TAIL_BYTES = 2**12
_BLOCK_BYTES = 2**22
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def pieces(data: memoryview, shape: Sequence[int] = ()) -> Iterator[bytes]:
    """`data` is flat bytes. `shape` is that of the array that they hold, if they do."""
    if len(data) <= WHOLE_BYTES:
        yield bytes(data)
        return
    run_bytes, row_bytes = _runs(len(data), shape)
    for offset in range(0, len(data), run_bytes):
        run, start = data[offset : offset + run_bytes], 0
        for end in _cuts(run, row_bytes):
            yield bytes(run[start:end])
            start = end
        step = _TAIL_BYTES if shape and run_bytes > _MAX_BYTES else run_bytes
        for at in range(start, run_bytes, step):
            yield bytes(run[at : at + step])


def _runs(size: int, shape: Sequence[int]) -> tuple[int, int]:
    """The bytes of a run along the innermost long axis, and of one of its rows.

    An array that grows along an inner axis, as a key-value cache does, grows at the end of each such run.
    """
    row = size // math.prod(shape) if shape else 1
    if row >= _MEAN_BYTES:  # items as large as this, such as records that hold a picture, are cut as bytes
        return size, 1
    for length in reversed(shape):
        if row * length >= _MEAN_BYTES:
            return row * length, row
        row *= length
    return size, row


def _cuts(run: memoryview, row_bytes: int) -> Iterator[int]:
    last = 0
    for candidate in (*_candidates(run, row_bytes), len(run)):
        while candidate - last > _MAX_BYTES:
            last += _MAX_BYTES - _MAX_BYTES % row_bytes
            yield last
        if candidate - last >= _MIN_BYTES and candidate < len(run):
            yield (last := candidate)


def _candidates(run: memoryview, row_bytes: int) -> Iterator[int]:
    """The starts of the rows whose first eight bytes hash to a rare value."""
    if len(run) <= WHOLE_BYTES:
        return
    rare = np.uint64(min(2**64 * row_bytes // (_MEAN_BYTES - _MIN_BYTES), 2**63))
    starts = np.ndarray((len(run) - 8) // row_bytes + 1, "<u8", run, strides=(row_bytes,))
    rows_per_block = _BLOCK_BYTES // 8
    for first in range(0, len(starts), rows_per_block):
        # The complement keeps zeros, which are common, from being candidates.
        rows = np.flatnonzero(starts[first : first + rows_per_block] * _MIXER > ~rare) + first
        # Repeated values can make every row one, and one in each stretch is enough.
        offsets = rows * row_bytes
        yield from offsets[np.diff(offsets, prepend=-_MIN_BYTES) > 64].tolist()

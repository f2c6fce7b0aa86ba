"""Memory that the gateway shares with its child workers.

A large frame is written here once, as it arrives. The log keeps it in place and the worker reads it in
place. Where there is no such memory, or it is full, frames go through the worker's socket instead.
"""

import bisect
import functools
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

#: Address space. Only the pages that are in use take memory.
_SIZE = 4 * 2**30
#: Free blocks keep their pages up to this much, because fresh pages cost a fault each.
_WARM_BYTES = 128 * 2**20


def view(memory: mmap.mmap, offset: int, length: int, on_freed: Callable[[], object]) -> memoryview:
    """Part of `memory`. `on_freed` is called once nothing refers to it, or to any slice of it."""
    block = np.ndarray(length, np.uint8, memory, offset)
    weakref.finalize(block, on_freed).atexit = False
    return block.data


def _block_size(length: int) -> int:
    """Eight sizes per doubling, so that frames of about one size reuse each other's blocks."""
    step = max(mmap.PAGESIZE, 1 << max(0, length.bit_length() - 4))
    return -(-length // step) * step


class Arena:
    def __init__(self, size: int = _SIZE) -> None:
        # A memfd, unlike /dev/shm, has no name to leak and no small quota in a container.
        self.fd = os.memfd_create("streamproc-frames")
        weakref.finalize(self, os.close, self.fd).atexit = False
        os.ftruncate(self.fd, size)
        self._memory = mmap.mmap(self.fd, size)
        self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        #: The offsets of free blocks that still have their pages, by size. The size freed last comes last.
        self._warm: dict[int, list[int]] = {}
        self._warm_bytes = 0
        #: Free space without pages, as starts and ends in order. Neighbours are merged.
        self._cold = [(0, size)]
        #: Freed blocks wait here, since the garbage collector can free one at any moment, on any thread.
        self._freed: deque[tuple[int, int]] = deque()
        self._changing = threading.Lock()

    def allocate(self, length: int) -> memoryview:
        size = _block_size(length)
        with self._changing:
            offset = self._take(size)
        self._take_back()
        if offset is None:
            return np.empty(length, np.uint8).data
        return view(self._memory, offset, length, functools.partial(self._free, offset, size))

    def _take(self, size: int) -> int | None:
        if warm := self._warm.get(size):
            self._warm_bytes -= size
            return warm.pop()
        for index, (start, end) in enumerate(self._cold):
            if end - start >= size:
                self._cold[index : index + 1] = [(start + size, end)] if end - start > size else []
                return start
        if not self._warm_bytes:
            return None
        self._cool_down_to(0)
        return self._take(size)

    def _free(self, offset: int, size: int) -> None:
        self._freed.append((offset, size))
        self._take_back()

    def _take_back(self) -> None:
        while self._freed and self._changing.acquire(blocking=False):
            while self._freed:
                offset, size = self._freed.popleft()
                self._warm_bytes += size
                self._warm[size] = blocks = self._warm.pop(size, [])
                blocks.append(offset)
            self._cool_down_to(_WARM_BYTES)
            self._changing.release()

    def _cool_down_to(self, warm_bytes: int) -> None:
        # Release the size that was freed longest ago first, or sizes that nobody sends any more would stay.
        while self._warm_bytes > warm_bytes:
            size, blocks = next(iter(self._warm.items()))
            if blocks:
                self._cool(blocks.pop(), size)
            else:
                del self._warm[size]

    def _cool(self, start: int, size: int) -> None:
        self._warm_bytes -= size
        self._memory.madvise(mmap.MADV_REMOVE, start, size)
        cold, end = self._cold, start + size
        index = bisect.bisect(cold, (start, end))
        if index < len(cold) and cold[index][0] == end:
            end = cold.pop(index)[1]
        if index and cold[index - 1][1] == start:
            index -= 1
            start = cold.pop(index)[0]
        cold.insert(index, (start, end))

    def find(self, data: memoryview) -> int | None:
        """The offset of `data`, if it lies here."""
        offset: int = np.frombuffer(data, np.uint8).ctypes.data - self._address
        return offset if 0 <= offset < len(self._memory) else None


def create() -> Arena | None:
    """An arena for one server, where the system offers one."""
    try:
        return Arena()
    except (AttributeError, OSError):
        return None

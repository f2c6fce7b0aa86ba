"""Answers that the event loop writes and the user's code reads, possibly on another thread."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from streamproc import errors

T = TypeVar("T")

#: The `seq` of a frame that the event loop has not taken yet.
UNNUMBERED = -1
#: The memory that a queued item takes beyond its data.
_ITEM_BYTES = 256


@dataclass(frozen=True, slots=True)
class Partial:
    """A provisional output. A higher `attempt` voids the earlier ones. A reconnection can leave gaps."""

    index: int
    attempt: int
    data: Any


@dataclass(frozen=True, slots=True)
class Outcome:
    """One frame and its answer. `seq` is None for a frame that was never sent."""

    seq: int | None
    frame: Any
    result: Any
    error: errors.Error | None
    dropped: bool
    #: For a viewer: how many outcomes it missed just before this one.
    skipped: int = 0


def oldest(queue: deque[T]) -> T | None:
    """The queue's first item, or None. This is safe while another thread takes from the queue."""
    try:
        return queue[0]
    except IndexError:
        return None


class NewestItems(Generic[T]):
    """A queue that drops its oldest items to stay within `max_bytes`. The loop adds; any thread takes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        #: Each item with the total of the bytes added before it, so that `take` needs no lock.
        self._items: deque[tuple[int, T]] = deque()
        self._added = 0

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[T]:
        return (item for _, item in self._items.copy())

    def add(self, item: T, size: int) -> None:
        start = self._added
        self._added += size + _ITEM_BYTES
        while (first := oldest(self._items)) and self._added - first[0] > self._max_bytes:
            self.take()
        self._items.append((start, item))

    def take(self) -> T | None:
        with contextlib.suppress(IndexError):
            return self._items.popleft()[1]
        return None


class Reply(msgspec.Struct, eq=False):
    """What is known of one frame's answer."""

    seq: int | None = UNNUMBERED
    #: False where the user has no future to read partials from.
    wants_partials: bool = True
    #: The caller's trace, which the frame is sent with.
    traceparent: str | None = None
    done: bool = False
    value: Any = None
    error: errors.Error | None = None
    partials: NewestItems[Partial] | None = None

    def fail(self, error: errors.Error) -> None:
        self.error = error
        self.done = True

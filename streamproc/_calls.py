"""What a handler awaits: a call on a thread, and a place in a batch. The worker answers both."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator, Hashable, Iterable
from typing import Any, Generic, Self, TypeVar

import msgspec

Item = TypeVar("Item")
Output = TypeVar("Output")


class ThreadCall:
    __slots__ = ("args", "fn")

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.fn = fn
        self.args = args

    def __await__(self) -> Generator[ThreadCall, Any, Any]:
        return (yield self)


class BatchCall(msgspec.Struct, eq=False):
    method: Batched[Any, Any]
    items: list[Any]
    single: bool

    def __await__(self) -> Generator[BatchCall, list[Any], Any]:
        outputs = (yield self) if self.items else []
        return outputs[0] if self.single else outputs


class Batched(Generic[Item, Output]):
    """A `@batched` method. Reading it from a handler gives that handler's own bound copy."""

    def __init__(
        self,
        fn: Callable[..., Any],
        max_size: int,
        max_wait: float,
        key: Callable[[Any], Hashable] | None,
        background: bool = False,
    ) -> None:
        self.name: str = fn.__name__
        if max_size < 1 or max_wait < 0:
            raise ValueError(
                f"{self.name} needs max_size >= 1 and max_wait >= 0, not {max_size} and {max_wait}"
            )
        self.fn = fn
        self.max_size = max_size
        self.max_wait = max_wait
        self.key = key
        self.background = background
        self.__doc__ = fn.__doc__

    def __get__(self, handler: object, owner: type | None = None) -> Self:
        if handler is None:
            return self
        # Kept by identity, so that an override and the method it reaches through super() stay apart.
        copies = vars(handler).setdefault("_streamproc_batched", {})
        if self not in copies:
            fn = self.fn.__get__(handler)
            copies[self] = type(self)(fn, self.max_size, self.max_wait, self.key, self.background)
        bound: Self = copies[self]
        if getattr(type(handler), self.name, None) is self:
            vars(handler)[self.name] = bound
        return bound

    def __call__(self, item: Item) -> Awaitable[Output]:
        return BatchCall(self, [item], True)

    def map(self, items: Iterable[Item]) -> Awaitable[list[Output]]:
        """Give each item's output, in order. The items may be split over batches."""
        return BatchCall(self, list(items), False)

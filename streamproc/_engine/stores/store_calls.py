"""Coroutines that wait for the store, with no event loop.

Each goes on inside the callback that answers it. So answers take effect in the order in which the store gave
them, with nothing in between, and the simulation can run the same code.
"""

import types
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, Generic, TypeVar

from streamproc._engine.stores.backend import CallQueue, StoreError

A = TypeVar("A")
B = TypeVar("B")
T = TypeVar("T")

Resume = Callable[[Any], None]


def start(coroutine: Coroutine[Any, Any, None], answer: object = None) -> None:
    try:
        subscribe = coroutine.throw(answer) if isinstance(answer, StoreError) else coroutine.send(answer)
    except StopIteration:
        return
    subscribe(partial(start, coroutine))


@types.coroutine
def wait(subscribe: Callable[[Resume], object]) -> Generator[Any, Any, Any]:
    """Return what the callback that `subscribe` is given gets called with, or raise it if it is an error."""
    return (yield subscribe)


async def ask(calls: CallQueue[B], job: Callable[[B], T]) -> T:
    answer: T = await wait(partial(calls.run, job))
    return answer


class Grouped(Generic[B, A, T]):
    """Calls the store for one item. The items that come while one call runs go together in the next."""

    def __init__(self, calls: CallQueue[B], call: Callable[[B, list[A]], list[T]]) -> None:
        self._calls, self._call = calls, call
        self._waiting: list[tuple[A, Resume]] = []
        self._calling = False

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def __call__(self, item: A) -> T:
        answer: T = await wait(partial(self._add, item))
        return answer

    def _add(self, item: A, resume: Resume) -> None:
        self._waiting.append((item, resume))
        if not self._calling:
            self._send()

    def _send(self) -> None:
        group, self._waiting, self._calling = self._waiting, [], True
        items = [item for item, _ in group]
        self._calls.run(lambda table: self._call(table, items), partial(self._answered, group))

    def _answered(self, group: list[tuple[A, Resume]], answers: list[T] | StoreError) -> None:
        self._calling = False
        if self._waiting:
            self._send()
        for index, (_, resume) in enumerate(group):
            resume(answers if isinstance(answers, StoreError) else answers[index])

"""Work that many events ask for, and that is done once for all of them."""

import asyncio
from collections.abc import Callable


class Coalesced:
    """However often it is called in one turn of the event loop, `fn` runs once, in the next."""

    def __init__(self, fn: Callable[[], None]) -> None:
        self._fn, self._loop = fn, asyncio.get_running_loop()
        self._asked = False

    def __call__(self) -> None:
        if not self._asked:
            self._asked = True
            self._loop.call_soon(self._run)

    def _run(self) -> None:
        self._asked = False
        self._fn()

"""Where a worker's commands come from."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from streamproc._protocol import link

#: None asks the worker to release every state and return.
Message = list[link.Command] | None


class CommandSource(Protocol):
    def receive(self, seconds: float | None) -> list[Message]:
        """The messages that have arrived. Waits for one for at most `seconds`, or until `wake`."""

    def wake(self) -> None:
        """End the wait in `receive`. Any thread may call this."""


class Mailbox:
    """A source that other threads fill."""

    def __init__(self) -> None:
        self._arrivals: queue.SimpleQueue[list[Message]] = queue.SimpleQueue()

    def put(self, messages: list[Message]) -> None:
        self._arrivals.put(messages)

    def wake(self) -> None:
        self.put([])

    def receive(self, seconds: float | None) -> list[Message]:
        messages: list[Message] = []
        with contextlib.suppress(queue.Empty):
            messages += self._arrivals.get(timeout=seconds)
            while not self._arrivals.empty():
                messages += self._arrivals.get()
        return messages


class ReadAhead:
    """Reads a source on a thread, so that the next frames are decoded while the model runs.

    The worker makes its model call in a `with` block of this, and during that block the thread applies
    the commands that it reads. Switching threads costs as much as a small model's call, so this is used
    only for a handler that has `decode`.
    """

    def __init__(self, source: CommandSource, apply: Callable[[Message], None]) -> None:
        # Held by the worker's thread, except while a batch runs.
        self._busy = threading.Lock()
        self._busy.acquire()
        self._apply = apply
        self._unread: deque[Message] = deque()
        self._wakeups = Mailbox()
        threading.Thread(target=self._listen, args=(source,), name="link", daemon=True).start()

    def wake(self) -> None:
        self._wakeups.wake()

    def _listen(self, source: CommandSource) -> None:
        stopping = False
        while not stopping:
            messages = source.receive(None)
            stopping = None in messages
            self._unread += messages
            if self._busy.acquire(blocking=False):
                while self._unread:
                    self._apply(self._unread.popleft())
                self._busy.release()
            self.wake()

    def receive(self, seconds: float | None) -> list[Message]:
        self._wakeups.receive(seconds)
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def __enter__(self) -> None:
        self._busy.release()

    def __exit__(self, *_: object) -> None:
        self._busy.acquire()

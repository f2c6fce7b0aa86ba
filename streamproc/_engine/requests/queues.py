"""Gives each request to its stream's queue. A queue exists only while it has requests. No I/O."""

from collections.abc import Callable

from streamproc._engine.directory import Directory
from streamproc._engine.frame_request import FrameRequest, Requester
from streamproc._engine.requests.queue import QueueContext, RequestQueue
from streamproc._engine.stores.writer import StoreWriter
from streamproc._router.record import StreamName
from streamproc._router.router import Router


class Requests:
    """`wake` is called when `advance` has something to do."""

    def __init__(
        self,
        router: Router,
        directory: Directory,
        writer: StoreWriter,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        self._context = QueueContext(router, directory, writer, clock, self._note_change)
        self._queues: dict[StreamName, RequestQueue] = {}
        self._changed: dict[RequestQueue, None] = {}
        self._wake = wake
        directory.answer_forwarded(self.submit)

    def __len__(self) -> int:
        return len(self._queues)

    def submit(self, request: FrameRequest, requester: Requester) -> None:
        """The requester gets exactly one reply. Its leaving changes nothing."""
        if (queue := self._queues.get(request.name)) is None:
            queue = self._queues[request.name] = RequestQueue(request.name, self._context)
        queue.add(request, requester)
        self._advance(queue)

    def _note_change(self, queue: RequestQueue) -> None:
        self._changed[queue] = None
        self._wake()

    def advance(self) -> None:
        changed, self._changed = self._changed, {}
        for queue in changed:
            self._advance(queue)

    def _advance(self, queue: RequestQueue) -> None:
        queue.advance()
        if queue.is_finished and self._queues.get(queue.name) is queue:
            del self._queues[queue.name]

    def tick(self) -> None:
        """Call about ten times a second."""
        for queue in list(self._queues.values()):
            if queue.waiting:
                queue.may_join = True
                self._advance(queue)

"""What all the streams of a worker share."""

import os
import threading
from collections.abc import Callable
from typing import Any

from streamproc._protocol import codec, link
from streamproc._worker.activity_table import ActivityRow
from streamproc._worker.chain import opener
from streamproc._worker.work_queue import SPARE, Executor, Work, WorkQueue
from streamproc.errors import BadFrame, BadOptions, TooLarge
from streamproc.handler import Handler

#: For `run_in_thread`, whose work mostly waits.
_THREADS = 32
#: The outbox is sent early if its partials reach this size. Sending blocks while the
#: server is behind, which bounds a worker's memory.
_OUTBOX_BYTES = 2**20
_EVENT_BYTES = 256
_DEFER_SECONDS = 0.05


class WorkerContext:
    """`new_pool` puts named threads around a queue. `check_device` raises if the worker has to end."""

    def __init__(
        self,
        handler: Handler,
        spec: link.Spec,
        send: Callable[[list[link.Event]], None],
        row: ActivityRow,
        new_pool: Callable[[str, WorkQueue], Executor],
        check_device: Callable[[], None] = lambda: None,
    ) -> None:
        self.handler = handler
        #: Events for the next message.
        self.outbox: list[link.Event] = []
        #: The row of the activity table that the worker's loop writes.
        self.row = row
        self.check_device = check_device
        self.decodes = type(handler).decode is not Handler.decode
        self.asks_if_real_time = type(handler).is_real_time is not Handler.is_real_time
        #: The size of the latest snapshot, as a guess at a new stream's.
        self.snapshot_size: int | None = None
        self.pools: list[Executor] = []
        self._send, self._spec, self._new_pool = send, spec, new_pool
        cores = spec.threads or os.cpu_count() or 1
        # The pools are separate, so that a snapshot never queues behind a handler's work.
        self._pools_by_kind = {
            link.DECODE: self.add_pool("decode", cores),
            link.THREAD: self.add_pool("handler", _THREADS),
            link.SNAPSHOT: self.add_pool("snapshot", max(2, cores)),
        }
        self._thread = threading.get_ident()
        self._posted_bytes = 0
        #: Events that are sent at the front of the next message, whichever thread sends that.
        self._deferred: list[link.Event] = []
        #: When the deferred events must be sent at the latest; None if there are none.
        self.flush_at: float | None = None
        self._sending = threading.Lock()
        self._open = opener(handler)

    def add_pool(self, name: str, size: int, spare: int = SPARE) -> Executor:
        self.pools.append(self._new_pool(name, WorkQueue(size, spare)))
        return self.pools[-1]

    def start(self, work: Work) -> Work:
        self._pools_by_kind[work.kind].submit(work)
        return work

    def post(self, event: link.Event, size: int = 0) -> None:
        """Add an event to the outbox. Only the loop's thread may use that, so others send at once."""
        if threading.get_ident() != self._thread:
            return self._send_behind_deferred([event])
        self.outbox.append(event)
        self._posted_bytes += size + _EVENT_BYTES
        if self._posted_bytes > _OUTBOX_BYTES:
            self.flush()

    def post_now(self, events: list[link.Event]) -> None:
        """Send them, from any thread."""
        if threading.get_ident() != self._thread:
            return self._send_behind_deferred(events)
        self.outbox += events
        self.flush()

    def flush(self) -> None:
        if self.outbox or self._deferred:
            events, self.outbox, self._posted_bytes = self.outbox, [], 0
            self._send_behind_deferred(events)

    def defer(self, now: float) -> None:
        """Hold the outbox back briefly, to send fewer messages: each wakes the gateway and the client."""
        with self._sending:
            if self.outbox and not self._deferred:
                self.flush_at = now + _DEFER_SECONDS
            self._deferred += self.outbox
            self.outbox = []

    def _send_behind_deferred(self, events: list[link.Event]) -> None:
        with self._sending:
            if self._deferred:
                events, self._deferred, self.flush_at = self._deferred + events, [], None
            if events:
                self._send(events)

    def open(self, command: link.OpenStream) -> Any:
        """A new stream's state."""
        try:
            options = codec.decode_untrusted(command.options, self._spec.max_depth, self._spec.max_elements)
            if not isinstance(options, dict | None):
                raise ValueError(f"options must be a map, not a {type(options).__name__}")
        except ValueError as error:
            raise BadOptions(str(error)) from None
        return self._open(options or {}, command.options_are_text)

    def decode(self, data: memoryview) -> Any:
        try:
            value = codec.decode_untrusted(data, self._spec.max_depth, self._spec.max_elements)
        except ValueError as error:
            raise BadFrame(f"the frame's data cannot be read: {error}") from None
        return self.handler.decode(value) if self.decodes else value

    def encode(self, output: Any) -> bytes:
        """Encode a result or a partial. Raises if it is too large, or if no client could decode it."""
        data = codec.encode(output)
        if len(data) > (limit := self._spec.max_result_bytes):
            raise TooLarge(f"the output has {len(data)} bytes; the limit is {limit} (--max-result-bytes)")
        codec.check_readable(output, data)
        return data

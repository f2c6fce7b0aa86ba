"""What all the streams of a worker share."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from streamproc._protocol import codec, link
from streamproc._worker.arguments import Parameters
from streamproc.errors import BadFrame, BadOptions
from streamproc.handler import Handler


class Host:
    def __init__(
        self,
        handler: Handler,
        spec: link.Spec,
        send: Callable[[list[link.Event]], None],
        decoders: Executor,
        threads: Executor,
    ) -> None:
        self.handler = handler
        #: Sends events at once, as one message. Safe on any thread.
        self.send = send
        #: Events for the next message.
        self.outbox: list[link.Event] = []
        self.threads = threads
        self.decodes = type(handler).decode is not Handler.decode
        #: The size of the latest snapshot, as a guess at a new stream's.
        self.snapshot_size: int | None = None
        self._decoders = decoders
        self._thread = threading.get_ident()
        self._limits = spec.max_depth, spec.max_elements
        takes_none = type(handler).open is Handler.open
        self._options = Parameters((lambda: None) if takes_none else handler.open, "option")

    def post(self, event: link.Event) -> None:
        """Add to the outbox, or send at once from a thread that does not own it."""
        if threading.get_ident() == self._thread:
            self.outbox.append(event)
        else:
            self.send([event])

    def flush(self) -> None:
        if self.outbox:
            events, self.outbox = self.outbox, []
            self.send(events)

    def options(self, command: link.Open) -> dict[str, Any]:
        try:
            options = codec.decode_untrusted(command.options, *self._limits)
            if not isinstance(options, dict | None):
                raise ValueError(f"options must be a map, not a {type(options).__name__}")
            return self._options.bind(options or {}, text=command.options_are_text)
        except ValueError as error:
            raise BadOptions(str(error)) from None

    def decode(self, data: memoryview) -> Any:
        try:
            value = codec.decode_untrusted(data, *self._limits)
        except ValueError as error:
            raise BadFrame(f"the frame's data cannot be read: {error}") from None
        return self.handler.decode(value) if self.decodes else value

    def start_decoding(self, data: memoryview) -> Future[Any]:
        return self._decoders.submit(self.decode, data)

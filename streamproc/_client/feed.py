"""Pipelines an iterable through a session, and pairs each frame with its answer."""

import threading
from collections import deque
from collections.abc import AsyncGenerator
from typing import Any

from streamproc import errors
from streamproc._client.core import encode
from streamproc._client.reply import Outcome, Reply, oldest
from streamproc._client.sender import Sender
from streamproc._client.waiting import Frames

#: How many windows a live source may run ahead of the loop that reads its outcomes.
_LIVE_WINDOWS = 4


class Feed:
    """The source is read apart from the answers, so that a source that stalls holds none of them back."""

    def __init__(self, sender: Sender, frames: Frames, timeout: float | None) -> None:
        #: None once the reader has left, so that a source that blocks does not keep the session open.
        self._sender: Sender | None = sender
        self._core, self._waiting = sender.core, sender.waiting
        self._frames = frames
        self._timeout = timeout
        self._sent: deque[tuple[Any, Reply]] = deque()
        self._source_ended = False
        self._source_error: BaseException | None = None
        #: Once the reader has left, no frame of the source may slip in behind what it sends next.
        self._leaving = threading.RLock()

    async def outcomes(self) -> AsyncGenerator[Outcome, None]:
        sender, core, sent, waiting = self._sender, self._core, self._sent, self._waiting
        assert sender is not None
        await sender.open()
        interrupt = waiting.spawn(self._feed())
        try:
            while True:
                await waiting.until(self._ready)
                if not sent or not sent[0][1].done:  # the source or the session has ended
                    break
                frame, reply = sent.popleft()
                waiting.notify()
                if reply.error is not None and reply.error is core.error:
                    raise sender.reporting(reply.error)
                dropped = isinstance(reply.error, errors.Dropped)
                yield Outcome(reply.seq, frame, reply.value, None if dropped else reply.error, dropped)
        finally:
            with self._leaving:
                self._sender = None
            waiting.notify()
            interrupt()
        if self._source_error is not None:
            raise self._source_error
        if (sent or not self._source_ended) and core.error is not None:
            raise sender.reporting(core.error)

    def _ready(self) -> object:
        ended = self._source_ended or self._core.error
        return first[1].done if (first := oldest(self._sent)) else ended

    async def _feed(self) -> None:
        core, waiting = self._core, self._waiting
        assert core.opened is not None
        ahead = core.opened.window * (_LIVE_WINDOWS if core.live else 1)
        try:
            async for frame in waiting.iterate(self._frames):
                await self._send(frame)
                await waiting.until(lambda: len(self._sent) < ahead or self._sender is None)
                if self._sender is None:
                    break
        except BaseException as error:
            self._source_error = error
        self._source_ended = True
        waiting.notify()

    async def _send(self, frame: Any) -> None:
        reply = Reply(wants_partials=False)
        try:
            data = encode(frame, errors.BadFrame)
            while not self._try_to_send(data, reply) and (sender := self._sender) is not None:
                await sender.wait_for_room(len(data))
        except (errors.BadFrame, errors.TooLarge) as error:
            reply.seq = None
            reply.fail(error)
        self._sent.append((frame, reply))
        self._waiting.notify()

    def _try_to_send(self, data: bytes, reply: Reply) -> bool:
        with self._leaving:
            return self._sender is None or self._sender.try_submit(data, self._timeout, False, reply)

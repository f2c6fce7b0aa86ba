"""The router's store. What piles up during one commit makes the next. No I/O."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from streamproc._engine.stores.backend import LARGE_BYTES, Backend, CallQueue, Change, StoreError
from streamproc._engine.stores.health import StoreHealth
from streamproc._router.record import Record
from streamproc._router.router import Router

logger = logging.getLogger("streamproc")

_RETRY_SECONDS = 0.5
_OVERSIZED_RETRY_SECONDS = 2.0


class _Written(NamedTuple):
    #: The uids whose epoch is over.
    refused: set[str]
    #: By uid: large records that do not fit, though the store works.
    oversized: dict[str, StoreError]


def _write_what_fits(changes: list[Change], backend: Backend) -> _Written:
    small: list[Change] = []
    large: list[Change] = []
    for change in changes:
        (large if change.size > LARGE_BYTES else small).append(change)
    written = _Written(backend.write(small) if small or not large else set(), {})
    for change in large:
        try:
            written.refused.update(backend.write([change]))
        except StoreError as error:
            if error.reason != "full":
                raise
            backend.write([])
            written.oversized[change.uid] = error
    return written


class StoreWriter:
    def __init__(self, calls: CallQueue[Backend], clock: Callable[[], float], shared: bool) -> None:
        self.shared = shared
        self.sure_until = math.inf
        self.commits = self.written_bytes = 0
        self._calls, self._clock = calls, clock
        # Each is by uid. Only a session's newest change is kept, which bounds them.
        self._waiting: dict[str, Change] = {}
        self._oversized: dict[str, Change] = {}
        self._writing: dict[str, Change] | None = None
        #: When to write again after a failure, even if nothing is waiting.
        self._retry_at: float | None = None
        self._retry_oversized_at = 0.0
        self._named_as_oversized: set[str] = set()

    def attach(
        self, router: Router, health: StoreHealth, on_refused: Callable[[], None] = lambda: None
    ) -> None:
        self._router, self._health, self._on_refused = router, health, on_refused

    def save(self, record: Record) -> None:
        self._add(Change(record.identity.uid, record.epoch, record))

    def delete(self, uid: str, epoch: int) -> None:
        self._named_as_oversized.discard(uid)
        self._add(Change(uid, epoch, None))

    def is_pending(self, uid: str) -> bool:
        return uid in self._waiting or uid in self._oversized or uid in (self._writing or ())

    @property
    def settled(self) -> bool:
        """Whether all is written that can be for now."""
        return self._writing is None and (not self._waiting or self._retry_at is not None)

    def tick(self) -> None:
        now = self._clock()
        if self._oversized and now >= self._retry_oversized_at:
            self._waiting, self._oversized = self._oversized | self._waiting, {}
        if self._retry_at is not None and now >= self._retry_at:
            self._retry_at = None
            self._write()
        else:
            self._write_if_free()

    def _add(self, change: Change) -> None:
        self._oversized.pop(change.uid, None)
        self._waiting[change.uid] = change
        self._write_if_free()

    def _write_if_free(self) -> None:
        if self._waiting and self._writing is None and self._retry_at is None:
            self._write()

    def _write(self) -> None:
        self._writing, self._waiting = self._waiting, {}
        self._calls.run(partial(_write_what_fits, list(self._writing.values())), self._answered)

    def _answered(self, written: _Written | StoreError) -> None:
        changes, self._writing = self._writing or {}, None
        if isinstance(written, StoreError):
            self._waiting, self._retry_at = changes | self._waiting, self._clock() + _RETRY_SECONDS
            return self._health.report("writes", written)
        self._write_if_free()
        self._health.clear("writes")
        self.commits += 1
        for uid, change in changes.items():
            if change.record is None or uid in written.refused:
                continue
            if uid in written.oversized:
                self._set_aside(change, change.record, written.oversized[uid])
            else:
                self.written_bytes += change.size
                self._named_as_oversized.discard(uid)
                self._router.committed(change.record)
        if written.refused:
            self._on_refused()

    def _set_aside(self, change: Change, record: Record, error: StoreError) -> None:
        message = f"this session's {change.size} bytes cannot be saved: {error}"
        if not self.is_pending(change.uid):
            self._oversized[change.uid] = change
            self._retry_oversized_at = self._clock() + _OVERSIZED_RETRY_SECONDS
            if change.uid not in self._named_as_oversized:
                self._named_as_oversized.add(change.uid)
                logger.error("stream %r: %s; the others go on", record.identity.name.id, message)
        self._router.not_committed(record, message)

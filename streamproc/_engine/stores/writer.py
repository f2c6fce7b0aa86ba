"""The router's store. The changes that come during one commit go together in the next. No I/O."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from streamproc._engine.stores.backend import (
    LARGE_BYTES,
    Backend,
    CallQueue,
    Change,
    NoOwner,
    StoreError,
    Wake,
)
from streamproc._engine.stores.health import StoreHealth
from streamproc._router.record import Record, StoreUsage, Unsaved
from streamproc._router.router import Router
from streamproc._router.snapshot_parts import KEPT_BYTES

logger = logging.getLogger("streamproc")

_RETRY_SECONDS = 0.5
_OVERSIZED_RETRY_SECONDS = 2.0
#: Adding up a shared store reads every row. It is done this often, or so that it takes at most this share.
_USAGE_SECONDS, _USAGE_SHARE = 1.0, 0.02


class _Load(NamedTuple):
    uid: str
    epoch: int
    digests: list[bytes]


class _Written(NamedTuple):
    #: The uids whose epoch is over.
    refused: set[str]
    #: By uid: large records that do not fit, though the store works.
    oversized: dict[str, StoreError]
    #: By uid, of the sessions that were woken.
    snapshots: dict[str, list[bytes]]
    usage: StoreUsage | None = None


def _write_what_fits(changes: list[Change], measure: bool, backend: Backend) -> _Written:
    small: list[Change] = []
    large: list[Change] = []
    for change in changes:
        (large if change.size > LARGE_BYTES else small).append(change)
    written = _Written(backend.write(small) if small or not large else set(), {}, {})
    for change in large:
        try:
            written.refused.update(backend.write([change]))
        except StoreError as error:
            if error.reason != "full":
                raise
            backend.write([])
            written.oversized[change.uid] = error
    for uid, _, to in small:
        if isinstance(to, Wake) and to.read and (record := backend.read(uid)):
            written.snapshots[uid] = record.snapshot
    return written._replace(usage=backend.usage()) if measure else written


def _read_parts(load: _Load, shared: bool, backend: Backend) -> dict[bytes, bytes] | None:
    """None if another gateway has taken the session, and so may have collected them."""
    parts = backend.read_parts(load.uid, load.digests)
    if shared and len(parts) < len(load.digests) and (record := backend.read(load.uid)):
        return parts if record.epoch == load.epoch else None
    return parts


class StoreWriter:
    def __init__(
        self,
        calls: CallQueue[Backend],
        clock: Callable[[], float],
        *,
        durable: bool = True,
        shared: bool = False,
    ) -> None:
        self.durable, self.shared = durable, shared
        self.sure_until = math.inf
        self.usage = StoreUsage(Counter(), Counter())
        self.commits = self.written_bytes = 0
        #: Those that only passed through memory: of sessions that fell asleep, and of large snapshots.
        self.transient_bytes = 0
        self._calls, self._clock = calls, clock
        # Each is by uid. Only a session's newest change is kept, which bounds them.
        self._waiting: dict[str, Change] = {}
        self._oversized: dict[str, Change] = {}
        self._writing: dict[str, Change] | None = None
        #: When to write again after a failure, even if nothing is waiting.
        self._retry_at: float | None = None
        self._retry_oversized_at = 0.0
        self._measure_at = 0.0
        self._named_as_oversized: set[str] = set()
        #: Each with when to try it again.
        self._failed_loads: list[tuple[float, _Load]] = []
        self._when_written: list[tuple[str, Callable[[], None]]] = []

    def attach(
        self, router: Router, health: StoreHealth, on_refused: Callable[[], None] = lambda: None
    ) -> None:
        self._router, self._health, self._on_refused = router, health, on_refused

    def save(self, record: Record) -> None:
        self._add(Change(record.identity.uid, record.epoch, record))

    # A session wakes or is released only after its last record's commit, so neither displaces a record.

    def wake(self, uid: str, epoch: int, unsaved: Unsaved, read: bool) -> None:
        self._add(Change(uid, epoch, Wake(unsaved, read)))

    def load(self, uid: str, epoch: int, digests: list[bytes]) -> None:
        load = _Load(uid, epoch, digests)
        self._calls.run(partial(_read_parts, load, self.shared), partial(self._loaded, load))

    def read_parts(self, uid: str, digests: list[bytes], then: Callable[[dict[bytes, bytes]], None]) -> None:
        def answered(parts: dict[bytes, bytes] | StoreError) -> None:
            if not isinstance(parts, StoreError):
                then(parts)

        self._calls.run(lambda backend: backend.read_parts(uid, digests), answered)

    def _loaded(self, load: _Load, parts: dict[bytes, bytes] | StoreError | None) -> None:
        if isinstance(parts, dict):
            self._health.clear("reads")
            self.transient_bytes += sum(map(len, parts.values()))
            return self._router.loaded(
                load.uid, load.epoch, parts if len(parts) == len(load.digests) else None
            )
        self._failed_loads.append((self._clock() + _RETRY_SECONDS, load))
        if parts is None:
            self._on_refused()
        else:
            self._health.report("reads", parts)

    def _retry_loads(self, now: float) -> None:
        while self._failed_loads and now >= self._failed_loads[0][0]:
            _, load = self._failed_loads.pop(0)
            if (session := self._router.registry.session(load.uid)) and session.epoch == load.epoch:
                self.load(*load)
            else:
                self._health.clear("reads")

    def release(self, uid: str, epoch: int) -> None:
        self._add(Change(uid, epoch, NoOwner()))

    def delete(self, uid: str, epoch: int) -> None:
        self._named_as_oversized.discard(uid)
        self._add(Change(uid, epoch, None))

    def pending(self, uid: str) -> Change | None:
        """The session's newest change that has not been committed."""
        return self._waiting.get(uid) or self._oversized.get(uid) or (self._writing or {}).get(uid)

    def when_written(self, uid: str, then: Callable[[], None]) -> None:
        """Call `then` once the session has no change on its way to a lasting store, or that store fails."""
        if self.durable and self.pending(uid) and self._retry_at is None:
            self._when_written.append((uid, then))
        else:
            then()

    @property
    def settled(self) -> bool:
        """Whether all is written that can be for now."""
        return self._writing is None and (not self._waiting or self._retry_at is not None)

    def tick(self) -> None:
        now = self._clock()
        if now >= self._measure_at:
            self._measure_at = math.inf
            self._calls.run(lambda backend: backend.usage(), partial(self._measured, now))
        self._retry_loads(now)
        if self._oversized and now >= self._retry_oversized_at:
            self._waiting, self._oversized = self._oversized | self._waiting, {}
        if self._retry_at is not None and now >= self._retry_at:
            self._retry_at = None
            self._write()
        else:
            self._write_if_free()

    def _measured(self, since: float, usage: StoreUsage | StoreError) -> None:
        """Other gateways change a shared store. Any other is measured with each commit."""
        if not isinstance(usage, StoreError):
            self.usage = usage
        if self.shared:
            now = self._clock()
            self._measure_at = now + min(max(_USAGE_SECONDS, (now - since) / _USAGE_SHARE), 30.0)

    def _add(self, change: Change) -> None:
        self._oversized.pop(change.uid, None)
        self._waiting[change.uid] = change
        self._write_if_free()

    def _write_if_free(self) -> None:
        if self._waiting and self._writing is None and self._retry_at is None:
            self._write()

    def _write(self) -> None:
        self._writing, self._waiting = self._waiting, {}
        self._calls.run(
            partial(_write_what_fits, list(self._writing.values()), not self.shared), self._answered
        )

    def _answered(self, written: _Written | StoreError) -> None:
        changes, self._writing = self._writing or {}, None
        if isinstance(written, StoreError):
            self._failed(changes, written)
        else:
            self._succeeded(changes, written)
        waiting, self._when_written = self._when_written, []
        for uid, then in waiting:
            self.when_written(uid, then)

    def _succeeded(self, changes: dict[str, Change], written: _Written) -> None:
        # A record that was made before this commit was answered carries these parts again.
        for uid, (_, epoch, to) in changes.items():
            if isinstance(to, Record) and to.parts and uid not in written.oversized:
                following = self._waiting.get(uid)
                if following and following.epoch == epoch and isinstance(following.to, Record):
                    for digest in to.parts.keys() & following.to.parts.keys():
                        del following.to.parts[digest]
        self._write_if_free()
        self._health.clear("writes")
        self.commits += 1
        self.usage = written.usage or self.usage
        for uid, change in changes.items():
            if uid in written.refused:
                continue
            if isinstance(change.to, Wake):
                self._router.woken(uid, change.epoch, written.snapshots.get(uid, []))
            elif isinstance(change.to, Record) and uid in written.oversized:
                self._set_aside(change, change.to, written.oversized[uid])
            elif isinstance(change.to, Record):
                self.written_bytes += change.size
                self.transient_bytes += change.size if change.to.asleep or change.size > KEPT_BYTES else 0
                self._named_as_oversized.discard(uid)
                self._router.committed(change.to)
        if written.refused:
            self._on_refused()

    def _failed(self, changes: dict[str, Change], error: StoreError) -> None:
        self._retry_at = self._clock() + _RETRY_SECONDS
        if self.durable:
            self._waiting = changes | self._waiting
            return self._health.report("writes", error)
        # Such a store only saves memory, so a session that it cannot take goes on without it.
        saves = [(change, change.to) for change in changes.values() if isinstance(change.to, Record)]
        self._waiting = {uid: each for uid, each in changes.items() if not each.size} | self._waiting
        for change, record in saves:
            self._set_aside(change, record, error)

    def _set_aside(self, change: Change, record: Record, error: StoreError) -> None:
        message = f"this session's {change.size} bytes cannot be saved: {error}"
        if not self.pending(change.uid):
            self._oversized[change.uid] = change
            self._retry_oversized_at = self._clock() + _OVERSIZED_RETRY_SECONDS
            if change.uid not in self._named_as_oversized:
                self._named_as_oversized.add(change.uid)
                logger.error("stream %r: %s; the others go on", record.identity.name.id, message)
        self._router.not_committed(record, message)

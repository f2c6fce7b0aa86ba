"""Renews this gateway's lease, tracks the others', and checks which sessions are still this gateway's."""

import logging
import math
from collections.abc import Callable
from typing import Any

from streamproc._engine.cluster.messages import MessageBus, SessionTaken
from streamproc._engine.stores.backend import CallQueue, StoreError
from streamproc._engine.stores.health import StoreHealth
from streamproc._engine.stores.store_calls import ask, start
from streamproc._engine.stores.table import LEASE_SECONDS, Gateway, SessionRow, SessionTable
from streamproc._engine.stores.writer import StoreWriter
from streamproc._protocol import wire
from streamproc._router.router import Router
from streamproc._router.session import ServerSession

logger = logging.getLogger("streamproc")

_BEAT_SECONDS = 0.5
#: How often our rows are compared with our sessions, if no message or refused write has called for it.
_RECONCILE_SECONDS = 5.0
#: A process that stood still for this long may have been replaced meanwhile.
_STALL_SECONDS = 0.5

SUPERSEDED = wire.error("superseded", "another connection took the session over, through another gateway")
#: Only the store knows what became of a session that has left this gateway, so its client is told to resume.
DISOWNED = wire.error("unavailable", "this gateway no longer has the session", retry_after=0.05)


def disown(router: Router, session: ServerSession, reason: wire.Failure) -> None:
    """Give the session up. Its client is told to resume, since its own late `open` may be what took it."""
    session.send_away(DISOWNED)
    router.give_up(session, reason)


class Membership:
    def __init__(
        self,
        id: str,
        router: Router,
        calls: CallQueue[SessionTable],
        writer: StoreWriter,
        health: StoreHealth,
        bus: MessageBus,
        clock: Callable[[], float],
        summarise: Callable[[], dict[str, Any]],
    ) -> None:
        self.id = id
        #: All gateways, this one included, as of the last renewal of the lease.
        self.gateways: list[Gateway] = []
        self.expired = 0
        self._router, self._calls, self._writer, self._health = router, calls, writer, health
        self._bus, self._clock, self._summarise = bus, clock, summarise
        self._ticked_at = self._in_touch_since = self._ready_since = now = clock()
        self._heard_at = -math.inf
        #: When each periodic call is next due. It is infinite while the call runs.
        self._beat_at = self._reconcile_at = self._expire_at = now
        self._reconcile_wanted = False
        #: How often the process has stood still, and how many of those stalls `reconcile` has followed.
        self._stalls = self._stalls_checked = 0
        bus.on(SessionTaken, lambda sender, message: self.reconcile())

    @property
    def in_touch_seconds(self) -> float:
        """How long the store has answered without a break. After an outage, every lease looks lapsed."""
        now = self._clock()
        return now - self._in_touch_since if now - self._heard_at < LEASE_SECONDS / 2 else 0.0

    @property
    def is_alone(self) -> bool:
        return not any(each.id != self.id and each.silence < LEASE_SECONDS for each in self.gateways)

    def owner_lives(self, row: SessionRow) -> bool:
        return row.owner is not None and min(row.silence, self.in_touch_seconds) < LEASE_SECONDS

    def tick(self) -> None:
        now = self._clock()
        if now > self._ticked_at + _STALL_SECONDS:
            self._stalls += 1
            self.reconcile()
        self._ticked_at = now
        self._extend_sure_until()
        if any(pool.traits is None for pool in self._router.pools.values()):
            self._ready_since = now
        if now >= self._beat_at:
            start(self._beat())
        if now >= self._reconcile_at:
            self.reconcile()
        if now >= self._expire_at:
            start(self._expire())

    def _extend_sure_until(self) -> None:
        """After a stall, clients get nothing until `reconcile` has run, unless the store cannot be asked."""
        if self._stalls_checked == self._stalls or self._health.error is not None:
            was_unsure = self._clock() > self._writer.sure_until
            self._writer.sure_until = self._ticked_at + _STALL_SECONDS
            if was_unsure:
                self._router.deliver_all()

    async def _beat(self) -> None:
        self._beat_at, summary = math.inf, self._summarise()
        try:
            gateways = await ask(self._calls, lambda table: table.beat(summary))
        except StoreError as error:
            self._heard_at = -math.inf
            self._health.report("lease", error)
        else:
            if not self.in_touch_seconds:
                self._in_touch_since = self._clock()
            self._heard_at = self._clock()
            self._log_unknown_secrets(gateways)
            self.gateways = gateways
            self._health.clear("lease")
            self._bus.collect()
        self._beat_at = self._clock() + _BEAT_SECONDS

    def _log_unknown_secrets(self, gateways: list[Gateway]) -> None:
        known = {each.id for each in self.gateways}
        for each in gateways:
            if each.summary is None and each.id not in known and each.silence < LEASE_SECONDS:
                logger.error("gateway %r signs with a secret that this one lacks", each.id)

    def reconcile(self) -> None:
        """Give up the sessions whose rows are no longer ours, and release the rows that have no session."""
        self._reconcile_wanted = True
        if self._reconcile_at < math.inf:
            start(self._reconcile_until_current())

    async def _reconcile_until_current(self) -> None:
        self._reconcile_at = math.inf
        try:
            while self._reconcile_wanted:
                self._reconcile_wanted = False
                await self._reconcile_once()
        except StoreError:
            self._reconcile_at = self._clock() + _BEAT_SECONDS
        else:
            self._reconcile_at = self._clock() + _RECONCILE_SECONDS

    async def _reconcile_once(self) -> None:
        router, stalls = self._router, self._stalls
        # Claims use the same call queue, so every session that is here afterwards had its row at this read.
        owned = await ask(self._calls, lambda table: table.owned())
        lost = [each for each in router.registry.sessions() if owned.get(each.identity.uid) != each.epoch]
        unused = {
            uid: epoch
            for uid, epoch in owned.items()
            if router.registry.session(uid) is None and not self._writer.pending(uid)
        }
        if lost:
            uids = [session.identity.uid for session in lost]
            epochs = await ask(self._calls, lambda table: table.epochs(uids))
            for uid, session in zip(uids, lost, strict=True):
                disown(router, session, SUPERSEDED if epochs.get(uid, 0) > session.epoch else DISOWNED)
            self._reconcile_wanted = True  # one may have been taken by this gateway, in a claim that failed
        self._stalls_checked = stalls
        self._extend_sure_until()
        if unused:
            await ask(self._calls, lambda table: table.release(unused))

    async def _expire(self) -> None:
        self._expire_at, keep = math.inf, self._router.keep_seconds
        # No client could have claimed anything here before the handlers were ready.
        watched = min(self.in_touch_seconds, self._clock() - self._ready_since)
        try:
            for name in await ask(self._calls, lambda table: table.expire(keep, watched)):
                self.expired += 1
                logger.debug("stream %r expired: no client came back in time", name.id)
        except StoreError:
            pass  # the lease's renewal says why
        self._expire_at = self._clock() + min(max(min(keep.values()) / 12, 0.5), 5.0)

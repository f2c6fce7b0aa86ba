"""The router on an event loop, with its clock, its workers and its store."""

import asyncio
import math
import time
from typing import Any

from streamproc._engine.coalesced import Coalesced
from streamproc._engine.fleet import Fleet, Service
from streamproc._engine.port import Port
from streamproc._engine.status import describe, describe_store, summarise
from streamproc._engine.storage import TICK_SECONDS, Storage
from streamproc._links import Placement
from streamproc._router.limits import Limits
from streamproc._router.router import Router


class Engine:
    def __init__(
        self,
        services: list[Service],
        placement: Placement,
        limits: Limits,
        *,
        storage: Storage | None = None,
        debug: bool = False,
        url: str = "",
    ) -> None:
        """`url` is what other gateways' status calls this one."""
        flush_soon = Coalesced(self._flush)
        self.router = Router(limits, time.monotonic, flush_soon, storage.writer if storage else None, debug)
        self.placement = placement
        self._loop = asyncio.get_running_loop()
        self.storage = storage
        self._armed_for = math.inf
        self._deadline_timer: asyncio.TimerHandle | None = None
        self.fleet = Fleet(self.router, services, placement, flush_soon)
        self.cluster = None
        if storage is not None:
            self.cluster = storage.attach(self.router, lambda: summarise(self.router, self.healthy, url))
            self._tick(storage)
        self.port = Port(self.router, self.cluster)
        self._sweep(due=time.monotonic())

    @property
    def healthy(self) -> bool:
        router = self.router
        return not (router.stopping or router.store_error) and all(
            pool.healthy for pool in router.pools.values()
        )

    def status(self, space: str | None = None) -> dict[str, Any]:
        """With a `space`, only that one's stream IDs are listed."""
        return describe(self.router, self.fleet, self.healthy, space) | describe_store(
            self.storage, self.cluster
        )

    async def stop(self, hurry: asyncio.Event | None = None) -> None:
        """Finish what was accepted, save, and end the workers. `hurry` cuts the finishing short."""
        deadline = time.monotonic() + self.router.limits.shutdown_seconds
        while not self.router.wind_down(force=time.monotonic() > deadline or bool(hurry and hurry.is_set())):
            await asyncio.sleep(0.01)
        self._sweeper.cancel()
        if self.storage is not None:
            self._ticker.cancel()
            await self.storage.close()
        await self.fleet.stop()

    def _tick(self, storage: Storage) -> None:
        self._ticker = self._loop.call_later(TICK_SECONDS, self._tick, storage)
        storage.tick()

    def _flush(self) -> None:
        """Whatever one turn of the loop has read goes to each worker as one message."""
        self.fleet.flush()
        if self.router.next_deadline < self._armed_for:
            if self._deadline_timer is not None:
                self._deadline_timer.cancel()
            self._armed_for = self.router.next_deadline
            seconds = min(self._armed_for - time.monotonic(), 3600)
            self._deadline_timer = self._loop.call_later(seconds, self._enforce_deadlines)

    def _enforce_deadlines(self) -> None:
        self._armed_for = math.inf
        self.router.enforce_deadlines()

    def _sweep(self, due: float) -> None:
        limits = self.router.limits
        seconds = min(1.0, limits.detached_seconds / 4, limits.idle_seconds / 4)
        now = time.monotonic()
        self._sweeper = self._loop.call_later(seconds, self._sweep, now + seconds)
        if now - due > seconds:
            self.router.excuse_silence()
        self.router.sweep()

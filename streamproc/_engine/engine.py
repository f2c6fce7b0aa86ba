"""The router on an event loop, with its clock, its workers and its store."""

import asyncio
import math
import time
from typing import Any

from streamproc._engine import exports
from streamproc._engine.autoscaler import LOOK_SECONDS, Autoscaler
from streamproc._engine.coalesced import Coalesced
from streamproc._engine.fleet import Fleet, Service
from streamproc._engine.inspector import Inspector
from streamproc._engine.machine import Machine
from streamproc._engine.port import Port
from streamproc._engine.requests.queues import Requests
from streamproc._engine.status import describe, describe_store, summarise
from streamproc._engine.storage import TICK_SECONDS, Storage
from streamproc._links import Placement
from streamproc._protocol.export import Export
from streamproc._router.limits import Limits
from streamproc._router.router import Router
from streamproc._runtime import return_free_memory

_SHORTEST_SWEEP_SECONDS = 0.01
#: Memory is given back to the system each time that this much state has gone to the store, or come from it.
_TRIM_BYTES = 8 * 2**20


class Engine:
    def __init__(
        self,
        services: list[Service],
        placement: Placement,
        limits: Limits,
        storage: Storage,
        *,
        debug: bool = False,
        url: str = "",
    ) -> None:
        """`url` is what other gateways' status calls this one."""
        flush_soon = Coalesced(self._flush)
        self.router = Router(limits, time.monotonic, flush_soon, storage.writer, debug)
        self.placement = placement
        self._settings = {service.name: service.settings for service in services}
        self._loop = asyncio.get_running_loop()
        self.storage = storage
        self._armed_for = math.inf
        self._deadline_timer: asyncio.TimerHandle | None = None
        self.fleet = Fleet(self.router, services, placement, flush_soon)
        self._autoscaler = Autoscaler(self.router, self.fleet, placement.devices, Machine())
        self.directory = storage.attach(self.router, lambda: summarise(self.router, self.healthy, url))
        self.port = Port(self.router, self.directory)
        self.inspector = Inspector(self.router, self.directory)
        advance_soon = Coalesced(lambda: self.requests.advance())
        self.requests: Requests = Requests(
            self.router, self.directory, storage.writer, time.monotonic, advance_soon
        )
        self._bytes_at_trim = self._trims_due = 0
        self._tick()
        self._looker = self._loop.call_later(LOOK_SECONDS, self._look)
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
            self.storage, self.directory
        )

    async def export(self, query: exports.ExportQuery) -> Export:
        return await self.inspector.export(query, self._settings.get(query.handler, {}))

    async def drain(self, worker_id: str, stop_first: bool) -> None:
        trial = [] if stop_first else await self.inspector.trial(self.fleet.find(worker_id).slot.pool)
        self.fleet.drain(worker_id, stop_first, trial)

    async def stop(self, hurry: asyncio.Event | None = None) -> None:
        """Finish what was accepted, save, and end the workers. `hurry` cuts the finishing short."""
        deadline = time.monotonic() + self.router.limits.shutdown_seconds
        while True:
            force = time.monotonic() > deadline or bool(hurry and hurry.is_set())
            self.requests.advance()  # a close that follows its frame must come before the session is put away
            # Requests that were forwarded to other gateways have no session here.
            if self.router.wind_down(force) and (force or not self.requests):
                break
            await asyncio.sleep(0.01)
        self._sweeper.cancel()
        self._looker.cancel()
        if not self._ticker.cancelled():  # `stop` may be called twice
            self._ticker.cancel()
            await self.storage.close()
        await self.fleet.stop()

    def _tick(self) -> None:
        self._ticker = self._loop.call_later(TICK_SECONDS, self._tick)
        self.storage.tick()
        self.requests.tick()

    def _look(self) -> None:
        self._looker = self._loop.call_later(LOOK_SECONDS, self._look)
        self._autoscaler.look()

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
        pools = self.router.pools.values()
        waits = [seconds for pool in pools for seconds in (pool.sleep_seconds, pool.keep_seconds)]
        seconds = min(1.0, max(min(self.router.limits.idle_seconds, *waits) / 4, _SHORTEST_SWEEP_SECONDS))
        now = time.monotonic()
        self._sweeper = self._loop.call_later(seconds, self._sweep, now + seconds)
        if now - due > seconds:
            self.router.reset_idle_timers()
        self.router.sweep()
        if self.storage.writer.transient_bytes > self._bytes_at_trim + _TRIM_BYTES:
            # More than once, since a snapshot may still be on its way to a worker.
            self._bytes_at_trim, self._trims_due = self.storage.writer.transient_bytes, 3
        if self._trims_due:
            self._trims_due -= 1
            return_free_memory()

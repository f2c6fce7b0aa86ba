"""The router on an event loop, with its clock, its workers and its store."""

import asyncio
import itertools
import math
import os
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from streamproc._links import Placement
from streamproc._protocol import link
from streamproc._router.limits import Limits
from streamproc._router.pool import Slot
from streamproc._router.router import Router
from streamproc._server.store import StateStore
from streamproc._server.supervisor import Supervisor
from streamproc.errors import SetupError

#: How many of a worker's stream IDs the status lists.
_LISTED_STREAMS = 100


@dataclass(frozen=True)
class Service:
    """A handler to serve."""

    name: str
    target: Any
    workers: int = 1
    settings: dict[str, Any] = field(default_factory=dict)


class Engine:
    def __init__(
        self,
        services: list[Service],
        placement: Placement,
        limits: Limits,
        *,
        store: StateStore | None = None,
        debug: bool = False,
    ) -> None:
        self.router = Router(limits, time.monotonic, self.flush_soon, store, debug)
        self.placement = placement
        self.supervisors: dict[Slot, Supervisor] = {}
        self._loop = asyncio.get_running_loop()
        #: Done once every worker has been ready; fails with the first that could not start.
        self.started: asyncio.Future[None] = self._loop.create_future()
        self._services = {service.name: service for service in services}
        self._numbers = {service.name: itertools.count() for service in services}
        self._store = store
        self._flushing = False
        self._armed_for = math.inf
        self._deadline_timer: asyncio.TimerHandle | None = None
        #: How many workers each handler is meant to have.
        self._wanted = {service.name: service.workers for service in services}
        #: Added by `scale`, and yet to be given their share of the streams.
        self._unbalanced: set[Slot] = set()
        for service in services:
            for _ in range(service.workers):
                self._add_worker(service.name)
        if store is not None:
            store.attach(self.router)
        self._sweep()

    # Work for the router

    def flush_soon(self) -> None:
        """Whatever one turn of the loop has read goes to each worker as one message."""
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flushing = False
        for slot, commands in self.router.take_commands():
            if (supervisor := self.supervisors.get(slot)) and supervisor.link:
                supervisor.link.send(commands)
        for supervisor in self.supervisors.values():
            supervisor.stop_if_drained()
        if self.router.next_deadline < self._armed_for:
            if self._deadline_timer is not None:
                self._deadline_timer.cancel()
            self._armed_for = self.router.next_deadline
            seconds = min(self._armed_for - time.monotonic(), 3600)
            self._deadline_timer = self._loop.call_later(seconds, self._enforce_deadlines)

    def _enforce_deadlines(self) -> None:
        self._armed_for = math.inf
        self.router.enforce_deadlines()

    def _sweep(self) -> None:
        limits = self.router.limits
        seconds = min(1.0, limits.detached_seconds / 4, limits.idle_seconds / 4)
        self._sweeper = self._loop.call_later(seconds, self._sweep)
        self.router.sweep()

    # Workers

    def _add_worker(self, handler: str) -> Slot:
        in_use = Counter(each.slot.device for each in self._staying(handler))
        device = min(self.placement.devices, key=lambda device: in_use[device])
        slot = self.router.add_slot(handler, f"{handler}-{next(self._numbers[handler])}", device)
        self.supervisors[slot] = Supervisor(self, slot)
        self.supervisors[slot].start()
        return slot

    def _staying(self, handler: str) -> list[Supervisor]:
        return [
            each for each in self.supervisors.values() if each.slot.pool.name == handler and not each.retiring
        ]

    def spec(self, slot: Slot) -> link.Spec:
        """For a worker that starts now. All handlers share the cores, as OpenMP collapses when crowded."""
        service, limits, cores = self._services[slot.pool.name], self.router.limits, self.placement.cores
        return link.Spec(
            *(service.name, service.target, service.settings, slot.device),
            threads=cores and max(1, cores // sum(self._wanted.values())),
            max_depth=limits.max_depth,
            max_elements=limits.max_elements,
            max_call_seconds=limits.max_call_seconds,
        )

    def worker_ready(self, slot: Slot) -> None:
        self._check_started()
        if slot in self._unbalanced:
            self._unbalanced.remove(slot)
            self.router.balance(slot.pool)

    def _check_started(self) -> None:
        if not self.started.done() and not self.router.stopping and all(s.ready for s in self.supervisors):
            self.started.set_result(None)

    def worker_failed_to_start(self, slot: Slot, failure: link.StartFailed) -> None:
        self.router.worker_failed_to_start(slot, failure.message)
        if not self.started.done():
            error = SetupError(f"the handler {slot.pool.name!r} cannot start: {failure.message}")
            if failure.trace:
                error.add_note(failure.trace)
            self.started.set_exception(error)

    def drain(self, worker_id: str) -> None:
        """Move the worker's streams away, then restart it."""
        slots = {slot.id: slot for slot in self.supervisors}
        if worker_id not in slots:
            raise SetupError(f"no worker {worker_id[:100]!r}; this server has: {', '.join(slots)}")
        self.router.drain(slots[worker_id])
        self.flush_soon()

    def scale(self, handler: str, workers: int) -> None:
        """Add workers, or drain some for good, and even the load out."""
        if handler not in self._services:
            raise SetupError(f"no handler {handler[:100]!r}; this server has: {', '.join(self._services)}")
        if workers < 1:
            raise SetupError(f"a handler needs at least 1 worker, not {workers}")
        if self.router.stopping:
            raise SetupError("the server is stopping")
        pool, staying = self.router.pools[handler], self._staying(handler)
        if workers < len(staying) and pool.streams > workers * pool.max_streams:
            raise SetupError(
                f"{handler!r} has {pool.streams} streams and a worker holds {pool.max_streams}, "
                f"so it needs {math.ceil(pool.streams / pool.max_streams)} workers, not {workers}"
            )
        self._wanted[handler] = workers
        for _ in range(workers - len(staying)):
            self._unbalanced.add(self._add_worker(handler))
        if workers == len(staying):
            self.router.balance(pool)
        while len(staying) > workers:
            self._retire(self._most_dispensable(staying))
            staying = self._staying(handler)

    @staticmethod
    def _most_dispensable(workers: list[Supervisor]) -> Supervisor:
        """One that is not serving, else from the most crowded device; of those the emptiest, then newest."""
        crowd = Counter((each.node, each.slot.device) for each in workers)
        return min(
            reversed(workers),
            key=lambda each: (
                each.slot.serving,
                -crowd[each.node, each.slot.device],
                len(each.slot.sessions),
            ),
        )

    def _retire(self, supervisor: Supervisor) -> None:
        supervisor.retiring = True
        self.router.drain(supervisor.slot)
        self.flush_soon()

    def remove(self, supervisor: Supervisor) -> None:
        slot, pool = supervisor.slot, supervisor.slot.pool
        del self.supervisors[slot]
        self._unbalanced.discard(slot)
        pool.slots.remove(slot)
        if self.router.stopping:
            return
        self._check_started()
        if all(each.serving for each in pool.slots):
            pool.failed_starts = 0  # the one that could not start is gone
        if not any(each.draining for each in pool.slots):
            self.router.balance(pool)

    # The whole

    @property
    def healthy(self) -> bool:
        return not self.router.stopping and all(pool.healthy for pool in self.router.pools.values())

    def status(self, space: str | None = None) -> dict[str, Any]:
        """With a `space`, only that one's stream IDs are listed."""
        return {
            "pid": os.getpid(),
            "cpu_seconds": time.process_time(),
            "healthy": self.healthy,
            "store_error": self.router.store_error or None,
            "log_bytes": self.router.log_bytes,
            "handlers": {
                name: {
                    "streams": pool.streams,
                    "waiting": len(pool.waiting),
                    "outcomes": dict(pool.outcomes),
                    "result_seconds": pool.result_seconds,
                    "replayed_frames": pool.replayed_frames,
                    "failed_starts": pool.failed_starts,
                    "start_error": pool.start_error if pool.failed_starts else None,
                }
                for name, pool in self.router.pools.items()
            },
            "workers": [_worker_status(supervisor, space) for supervisor in self.supervisors.values()],
        }

    async def stop(self, hurry: asyncio.Event | None = None) -> None:
        """Finish what was accepted, save, and end the workers. `hurry` cuts the finishing short."""
        deadline = time.monotonic() + self.router.limits.shutdown_seconds
        while not self.router.wind_down(force=time.monotonic() > deadline or bool(hurry and hurry.is_set())):
            await asyncio.sleep(0.01)
        self._sweeper.cancel()
        supervisors = list(self.supervisors.values())
        for supervisor in supervisors:
            self._retire(supervisor)
        for supervisor in supervisors:
            await supervisor.retired.wait()
        if self._store is not None:
            await asyncio.to_thread(self._store.close)


def _worker_status(supervisor: Supervisor, space: str | None) -> dict[str, Any]:
    slot = supervisor.slot
    names = (session.identity.name for session in slot.sessions.values())
    ids = (name.id for name in names if space is None or name.space == space)
    return {
        "id": slot.id,
        "pid": slot.pid,
        "handler": slot.pool.name,
        "device": slot.device,
        "node": supervisor.node,
        "state": supervisor.state,
        "streams": len(slot.sessions),
        "leaving": sum(session.leaving for session in slot.sessions.values()),
        "stream_ids": list(itertools.islice(ids, _LISTED_STREAMS)),
        "restarts": slot.restarts,
        "cpu_seconds": slot.cpu_seconds,
        "batches": sum(totals.batches for totals in slot.methods.values()),
        "items": sum(totals.items for totals in slot.methods.values()),
        "methods": {name: asdict(totals) for name, totals in slot.methods.items()},
    }

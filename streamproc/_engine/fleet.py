"""All the workers: how many each handler has, on which devices, and how that changes."""

import asyncio
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from streamproc._engine.supervisor import Supervisor
from streamproc._links import Link, LinkListener, Placement
from streamproc._protocol import link
from streamproc._router.placement import Slot, WorkerPool
from streamproc._router.router import Router
from streamproc._text import one_line
from streamproc.errors import SetupError

logger = logging.getLogger("streamproc")

MAX_WORKERS = 1024


@dataclass(frozen=True)
class Service:
    """A handler to serve."""

    name: str
    target: Any
    #: None starts one for each device, and more as the load calls for them.
    workers: int | None = 1
    settings: dict[str, Any] = field(default_factory=dict)


class Fleet:
    """`wake` asks for a call of `flush`."""

    def __init__(
        self, router: Router, services: list[Service], placement: Placement, wake: Callable[[], None]
    ) -> None:
        #: Done once every worker has been ready; fails with the first that could not start.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._router, self._placement, self._wake = router, placement, wake
        self._supervisors: dict[Slot, Supervisor] = {}
        self._services = {service.name: service for service in services}
        self._numbers = {service.name: itertools.count() for service in services}
        #: How many workers each handler is meant to have.
        self._wanted = {service.name: service.workers or len(placement.devices) for service in services}
        #: The handlers whose number of workers follows their load, and the IDs of the workers added for that.
        self._auto = {service.name for service in services if service.workers is None and placement.cores}
        self._added: set[str] = set()
        #: Told of such a worker that could not start, and why.
        self.on_growth_failed: Callable[[Slot, str], None] = lambda slot, reason: None
        #: Added by `scale`, and yet to be given their share of the streams.
        self._unbalanced: set[Slot] = set()
        #: For each worker that is being replaced, its successor, which has the same ID and is still starting.
        self._successors: dict[Slot, Supervisor] = {}
        #: What each successor with new code has to be able to take over, until it is launched.
        self._handovers: dict[Slot, link.Handover] = {}
        #: By worker ID, why its latest drain was called off.
        self.drain_errors: dict[str, str] = {}
        router.cores = placement.cores
        for name, workers in self._wanted.items():
            for _ in range(workers):
                self._add_worker(name)

    def __iter__(self) -> Iterator[Supervisor]:
        """Without the successors that are still starting. A worker comes before its successor."""
        starting = set(self._successors.values())
        return (each for each in list(self._supervisors.values()) if each not in starting)

    def state_of(self, supervisor: Supervisor) -> str:
        return "draining" if supervisor.slot in self._successors else supervisor.state

    def flush(self) -> None:
        for slot, commands in self._router.take_commands():
            if supervisor := self._supervisors.get(slot):
                supervisor.send(commands)
        for supervisor in self._supervisors.values():
            supervisor.stop_if_drained()

    # Changes

    def find(self, worker_id: str) -> Supervisor:
        workers = {each.slot.id: each for each in sorted(self, key=lambda each: not each.retiring)}
        if worker_id not in workers:
            raise SetupError(f"no worker {worker_id[:100]!r}; this server has: {', '.join(workers)}")
        return workers[worker_id]

    def drain(self, worker_id: str, stop_first: bool, trial: list[link.Command]) -> None:
        """Replace the worker with one that runs the current code. The new one starts first, unless told.

        The new one must first pass the `trial`, which recovers a copy of a real stream.
        """
        worker = self.find(worker_id)
        others = [each.slot for each in self._staying(worker.slot.pool.name) if each is not worker]
        if stop_first and worker.slot.serving and others and not any(each.serving for each in others):
            raise SetupError(
                f"{worker_id} is the last worker that serves; wait until {others[0].id} is ready"
            )
        logger.info("worker %s is draining, by request", worker_id, extra={"worker": worker_id})
        self.drain_errors.pop(worker_id, None)
        # A successor that is already starting may have read older code.
        self._call_off_successor(worker.slot)
        slot = worker.slot
        if stop_first or not (slot.ready or (slot.deployment and not slot.pool.failed_starts)):
            return worker.drain()
        streams = min(len(self._router.registry.awake[slot.pool.name]), slot.pool.capacity)
        share = math.ceil(streams / self._wanted[slot.pool.name])
        self.replace(slot, link.Handover(share, trial))

    def scale(self, handler: str, workers: int) -> None:
        """Add workers, or drain some for good, and even the load out."""
        if handler not in self._services:
            raise SetupError(f"no handler {handler[:100]!r}; this server has: {', '.join(self._services)}")
        if not 1 <= workers <= MAX_WORKERS:
            raise SetupError(f"workers must be a number from 1 to {MAX_WORKERS}, not {workers}")
        if self._router.stopping:
            raise SetupError("the server is stopping")
        pool, staying = self._router.pools[handler], self._staying(handler)
        streams = len(self._router.registry.awake[handler])
        if workers < len(staying) and streams > workers * pool.max_streams:
            raise SetupError(
                f"{handler!r} has {streams} streams and a worker holds {pool.max_streams}, "
                f"so it needs {math.ceil(streams / pool.max_streams)} workers, not {workers}"
            )
        logger.info("handler %s is scaling to %d workers, by request", handler, workers)
        self._wanted[handler] = workers
        self._auto.discard(handler)
        self._added -= {slot.id for slot in pool.slots}
        for _ in range(workers - len(staying)):
            self._unbalanced.add(self._add_worker(handler))
        if workers == len(staying):
            self._router.balance(pool)
        while len(staying) > workers:
            self._retire(_most_dispensable(staying))
            staying = self._staying(handler)
        self._wake()

    # For the autoscaler

    def is_auto(self, handler: str) -> bool:
        return handler in self._auto

    def may_grow(self, handler: str) -> bool:
        """The streams of a handler that is not recoverable could not leave a worker that has to go again."""
        return self.running and handler in self._auto and self._router.admission.recoverable(handler)

    @property
    def has_core_for_another(self) -> bool:
        return sum(self._wanted.values()) < (self._placement.cores or 0)

    def added(self, pool: WorkerPool) -> list[Slot]:
        return [each.slot for each in self._staying(pool.name) if each.slot.id in self._added]

    def grow(self, handler: str, device: str) -> None:
        self._wanted[handler] += 1
        slot = self._add_worker(handler, device)
        slot.tentative = True
        self._added.add(slot.id)
        self._unbalanced.add(slot)

    def shrink(self, slot: Slot) -> None:
        self._forget_added(slot)
        self._retire(self._supervisors[slot])

    def _forget_added(self, slot: Slot) -> None:
        self._added.remove(slot.id)
        self._wanted[slot.pool.name] -= 1

    async def stop(self) -> None:
        supervisors = list(self._supervisors.values())
        self._successors.clear()
        for supervisor in supervisors:
            supervisor.retire()
        for supervisor in supervisors:
            await supervisor.retired.wait()

    def _retire(self, supervisor: Supervisor) -> None:
        self._call_off_successor(supervisor.slot)
        supervisor.retire()

    def _call_off_successor(self, slot: Slot) -> None:
        if successor := self._successors.pop(slot, None):
            successor.retire()

    def _predecessor(self, slot: Slot) -> Slot | None:
        return next((old for old, new in self._successors.items() if new.slot is slot), None)

    def _remove(self, slot: Slot) -> None:
        del self._supervisors[slot]
        self._unbalanced.discard(slot)
        slot.pool.remove_slot(slot)

    def _add_worker(self, handler: str, device: str | None = None) -> Slot:
        in_use = Counter(each.slot.device for each in self._staying(handler))
        device = device or min(self._placement.devices, key=lambda device: in_use[device])
        slot = self._router.add_slot(handler, f"{handler}-{next(self._numbers[handler])}", device)
        slot.deployment = slot.pool.deployments.latest
        self._supervisors[slot] = Supervisor(self._router, slot, self, self._wake)
        return slot

    def _staying(self, handler: str) -> list[Supervisor]:
        return [each for each in self if each.slot.pool.name == handler and not each.retiring]

    # For the supervisors, to which this is a `SupervisorHost`

    @property
    def running(self) -> bool:
        return self.started.done() and not self.started.cancelled() and self.started.exception() is None

    def launch(self, slot: Slot, owner: LinkListener) -> Link:
        service, limits, cores = self._services[slot.pool.name], self._router.limits, self._placement.cores
        spec = link.Spec(
            name=service.name,
            target=service.target,
            settings=service.settings,
            device=slot.device,
            # All handlers share the cores, since OpenMP collapses when it has more threads than cores.
            threads=cores and max(1, cores // sum(self._wanted.values())),
            max_depth=limits.max_depth,
            max_elements=limits.max_elements,
            max_result_bytes=limits.max_result_bytes,
            max_call_seconds=limits.max_call_seconds,
            frozen_seconds=limits.frozen_seconds,
            handover=self._handovers.pop(slot, None),
            modules=known.modules if (known := slot.deployment or slot.pool.deployments.latest) else {},
            pinned=slot.deployment is not None,
            version_libraries=not self._router.store.shared,
        )
        return self._placement.launch(spec, owner)

    def replace(self, slot: Slot, to_new_code: link.Handover | None = None) -> None:
        """Start a successor to the slot's worker, which goes on serving until the successor is ready."""
        if not (slot.draining or slot in self._successors):
            new = self._router.add_slot(slot.pool.name, slot.id, slot.device)
            if to_new_code is None:
                new.deployment = slot.deployment
            else:
                self._handovers[new] = to_new_code
            self._successors[slot] = self._supervisors[new] = Supervisor(self._router, new, self, self._wake)

    def has_successor(self, slot: Slot) -> bool:
        return slot in self._successors and self._successors[slot].slot.deployment is not None

    def worker_ready(self, slot: Slot) -> None:
        if (old := self._predecessor(slot)) is not None:
            self._hand_over(old)
            self._supervisors[old].retire()
        self._check_started()
        if slot in self._unbalanced:
            self._unbalanced.remove(slot)
            self._router.balance(slot.pool)

    def _hand_over(self, old: Slot) -> None:
        """The old worker's successor takes its place, in the list of workers too."""
        successor = self._successors.pop(old)
        successor.slot.succeed(old)
        supervisors = [each for each in self._supervisors.values() if each is not successor]
        supervisors.insert(supervisors.index(self._supervisors[old]) + 1, successor)
        self._supervisors = {each.slot: each for each in supervisors}

    def worker_failed_to_start(self, slot: Slot, failure: link.StartFailed) -> bool:
        if (old := self._predecessor(slot)) is not None:
            del self._successors[old]
            self._remove(slot)
            self.drain_errors[slot.id] = failure.message
            what = "worker %s stays as it is, because its successor cannot start: %s"
            logger.error(what, slot.id, one_line(failure.message), extra={"worker": slot.id})
            return False
        if slot.id in self._added and not slot.draining:
            self._forget_added(slot)
            self._call_off_successor(slot)
            self._remove(slot)
            self.on_growth_failed(slot, f"it cannot start: {one_line(failure.message)}")
            return False
        self._router.worker_failed_to_start(slot, failure.message)
        if not self.started.done():
            error = SetupError(f"the handler {slot.pool.name!r} cannot start: {failure.message}")
            if failure.trace:
                error.add_note(failure.trace)
            self.started.set_exception(error)
        return True

    def worker_retired(self, slot: Slot) -> None:
        if slot in self._successors:  # it died while its successor was starting
            self._hand_over(slot)
        self._remove(slot)
        slot.pool.forget_failed_starts()
        self._check_started()
        if not self._router.stopping and not any(each.draining for each in slot.pool.slots):
            self._router.balance(slot.pool)

    def _check_started(self) -> None:
        if not self.started.done() and not self._router.stopping and all(each.slot.ready for each in self):
            self.started.set_result(None)


def _most_dispensable(workers: list[Supervisor]) -> Supervisor:
    """One that is not serving, else from the most crowded device; of those the emptiest, then newest."""
    crowd = Counter((each.node, each.slot.device) for each in workers)
    return min(
        reversed(workers),
        key=lambda each: (each.slot.serving, -crowd[each.node, each.slot.device], len(each.slot.streams)),
    )

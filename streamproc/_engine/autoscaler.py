"""Acts on the workers' loads: moves streams off a saturated worker, and adds or removes workers."""

import logging
import math
from dataclasses import dataclass

from streamproc._engine.fleet import Fleet
from streamproc._engine.machine import Machine
from streamproc._protocol import link
from streamproc._router.placement import Slot, WorkerPool
from streamproc._router.router import Router

logger = logging.getLogger("streamproc")

LOOK_SECONDS = 1.0
#: For how many looks in a row something must hold before it is acted on.
_LOOKS_TO_MOVE, _LOOKS_TO_ADD, _LOOKS_TO_REMOVE = 8, 3, 300
_LOOKS_TO_MOVE_REAL_TIME = 2
#: A worker is saturated from this load on. Its streams move to one that has this much less.
_SATURATED, _UNEVEN = 0.75, 0.3
#: Another worker helps only if the loop computes for this share of the time, and the device has room.
_COMPUTING, _DEVICE_HAS_ROOM = 0.4, 0.7
#: A worker is removed if the others would stay under this load.
_QUIET = 0.4
#: After a worker that could not start or ran out of memory, none is added for this long.
_PAUSE_SECONDS = 3600.0
#: Running out of memory again so soon after a worker was removed is the frame's own fault.
_SAME_SHORTAGE_SECONDS = 60.0
#: For this long it is not, since a failure can be reported after the worker that caused it has gone.
_LATE_SECONDS = 3.0


@dataclass
class _Trend:
    """Of one handler: how many looks in a row have found each thing."""

    uneven: int = 0
    saturated: int = 0
    quiet: int = 0
    refused_before: int = 0
    refused_at: float = -math.inf
    paused_at: float = -math.inf


class Autoscaler:
    def __init__(self, router: Router, fleet: Fleet, devices: list[str], machine: Machine) -> None:
        self._router, self._fleet, self._devices, self._machine = router, fleet, devices, machine
        self._trends = {name: _Trend() for name in router.pools}
        #: By device: the worker that was last removed to free its memory, and when it was last seen.
        self._freeing: dict[str, tuple[Slot, float]] = {}
        router.on_out_of_memory = self._free_memory
        fleet.on_growth_failed = self._pause

    def look(self) -> None:
        """Call every `LOOK_SECONDS`."""
        slots = [slot for pool in self._router.pools.values() for slot in pool.slots]
        free_cores = self._machine.free_cores(sum(slot.load.usage.cpu for slot in slots))
        for name, pool in self._router.pools.items():
            trend = self._trends[name]
            if pool.refused > trend.refused_before:
                trend.refused_before, trend.refused_at = pool.refused, self._router.clock()
            # Loads mean little while workers change or streams are on their way.
            settled = all(slot.serving for slot in pool.slots) and not self._router.stopping
            urgent = _is_uneven([slot.load.needed for slot in pool.slots])
            uneven = urgent or _is_uneven([slot.load.busy() for slot in pool.slots])
            trend.uneven = trend.uneven + 1 if settled and uneven else 0
            if trend.uneven >= (_LOOKS_TO_MOVE_REAL_TIME if urgent else _LOOKS_TO_MOVE):
                trend.uneven = trend.saturated = 0
                self._router.balance(pool)
            elif settled and self._fleet.may_grow(name):
                self._consider_removing(pool, trend)
                self._consider_adding(pool, trend, slots, free_cores)
            else:
                trend.saturated = trend.quiet = 0

    def _consider_adding(self, pool: WorkerPool, trend: _Trend, slots: list[Slot], free_cores: float) -> None:
        now, count = self._router.clock(), len(pool.slots)
        loop = sum(_loop_use(slot.load.usage) for slot in pool.slots) / count
        computing = sum(_computing(slot.load.usage) for slot in pool.slots) / count
        # Admission keeps the loops just under saturation, so a refusal counts for the streams it turned away.
        refusing = now < trend.refused_at + 10 * LOOK_SECONDS
        saturated = computing >= _COMPUTING and (loop >= _SATURATED or refusing)
        can_spread = refusing or pool.placed > count
        busy = {
            each: sum(_device_use(s.load.usage) for s in slots if s.device == each) for each in self._devices
        }
        device = min(self._devices, key=lambda each: (busy[each], sum(s.device == each for s in pool.slots)))
        # Half the cores that a saturated worker takes are enough for the next one to be a gain.
        cores = sum(slot.load.usage.cpu for slot in pool.slots) / count / (loop or 1)
        has_room = busy[device] < _DEVICE_HAS_ROOM and free_cores >= max(cores, 1) / 2
        trend.saturated = trend.saturated + 1 if saturated and can_spread and has_room else 0
        if trend.saturated < _LOOKS_TO_ADD or now < trend.paused_at + _PAUSE_SECONDS:
            return
        pids = [slot.pid for slot in slots if slot.pid]
        if self._fleet.has_core_for_another and self._machine.has_memory_for_another(
            pool.slots[0].pid or 0, pids
        ):
            what = "handler %s gets another worker: its loops are %.0f%% busy, and %.1f cores are free"
            logger.info(what, pool.name, 100 * loop, free_cores)
            trend.saturated = 0
            self._fleet.grow(pool.name, device)

    def _consider_removing(self, pool: WorkerPool, trend: _Trend) -> None:
        added, others = self._fleet.added(pool), len(pool.slots) - 1
        fits = len(self._router.registry.awake[pool.name]) <= others * pool.max_streams
        quiet = added and fits and sum(slot.load.shown for slot in pool.slots) <= _QUIET * others
        trend.quiet = trend.quiet + 1 if quiet else 0
        if trend.quiet >= _LOOKS_TO_REMOVE:
            trend.quiet = 0
            logger.info("worker %s is no longer needed", added[-1].id, extra={"worker": added[-1].id})
            self._fleet.shrink(added[-1])

    def _free_memory(self, slot: Slot) -> bool:
        now = self._router.clock()
        if slot.device in self._freeing:
            leaving, seen_at = self._freeing[slot.device]
            if leaving in leaving.pool.slots:
                self._freeing[slot.device] = leaving, now
                return True
            if now < seen_at + _SAME_SHORTAGE_SECONDS:
                return now < seen_at + _LATE_SECONDS
        pools = self._router.pools.values()
        if not (added := [s for pool in pools for s in self._fleet.added(pool) if s.device == slot.device]):
            return False
        leaving = slot if slot in added else added[-1]
        self._freeing[slot.device] = leaving, now
        self._pause(leaving, f"{slot.id} ran out of memory on {slot.device}")
        self._fleet.shrink(leaving)
        return True

    def _pause(self, slot: Slot, reason: str) -> None:
        self._trends[slot.pool.name].paused_at = self._router.clock()
        what = "worker %s is removed, and for an hour no other is added: %s"
        logger.warning(what, slot.id, reason, extra={"worker": slot.id})


def _is_uneven(loads: list[float]) -> bool:
    return len(loads) > 1 and max(loads) > _SATURATED and max(loads) - min(loads) > _UNEVEN


def _loop_use(usage: link.Usage) -> float:
    return usage.python + usage.foreground


def _computing(usage: link.Usage) -> float:
    """The loop's time on the processor, as opposed to waiting for a device or sleeping."""
    return min(usage.python + usage.foreground * usage.model_on_cpu, usage.cpu)


def _device_use(usage: link.Usage) -> float:
    """A model on the processor is bounded by the free cores instead."""
    return 0.0 if usage.model_on_cpu else (usage.foreground + usage.background) * usage.in_full_batches

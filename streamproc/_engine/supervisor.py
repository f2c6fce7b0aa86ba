"""Keeps one slot filled with a worker: starts it, hears it, watches it, and restarts it."""

import asyncio
import logging
import math
from collections.abc import Callable
from typing import Protocol

from streamproc._backoff import Backoff
from streamproc._links import Link, LinkListener
from streamproc._links.watchdog import LEAST_STILL_SECONDS
from streamproc._protocol import link
from streamproc._router.placement import Slot
from streamproc._router.router import Router
from streamproc._text import indented, one_line
from streamproc.errors import SetupError

logger = logging.getLogger("streamproc")

#: If two workers in a row die younger than this, the next is started after a pause.
_YOUNG_SECONDS = 3.0
#: The longest such pause if the worker had streams, since one may be to blame while the rest are waiting.
_MAX_SHORT_BACKOFF_SECONDS = 1.0
#: How long a worker gets to release its states.
_STOP_SECONDS = 5.0


class SupervisorHost(Protocol):
    """What a supervisor needs of the fleet."""

    @property
    def running(self) -> bool:
        """Whether the server's own start is over, and succeeded."""

    def launch(self, slot: Slot, owner: LinkListener) -> Link: ...
    def worker_ready(self, slot: Slot) -> None: ...
    def worker_failed_to_start(self, slot: Slot, failure: link.StartFailed) -> bool:
        """Returns whether to try again."""

    def worker_retired(self, slot: Slot) -> None: ...
    def replace(self, slot: Slot) -> None: ...
    def has_successor(self, slot: Slot) -> bool:
        """Whether a worker with the same code is starting in its place. New code may yet be refused."""


class Supervisor:
    """`wake` asks for a call of `stop_if_drained`, after the commands that are due have been sent."""

    def __init__(self, router: Router, slot: Slot, host: SupervisorHost, wake: Callable[[], None]) -> None:
        self.slot = slot
        #: Not to be restarted.
        self.retiring = False
        self.retired = asyncio.Event()
        self._router, self._host, self._wake = router, host, wake
        self._loop = asyncio.get_running_loop()
        self._link: Link | None = None
        self._timer: asyncio.Handle | None = None
        self._stopping = False
        self._failure: link.StartFailed | None = None
        self._backoff = Backoff(0.25, 10.0)
        self._died_young = False
        self._ready_at = 0.0
        self._drain_timer: asyncio.TimerHandle | None = None
        #: By key and `seq`: the steps that still run although nobody waits for them, and since when.
        self._abandoned: dict[tuple[int, int], float] = {}
        self._kill_reason = ""
        self._start()

    @property
    def state(self) -> str:
        if self.slot.draining:
            return "draining"
        if self.slot.hang:
            return "hung"
        return "frozen" if self.slot.frozen else "ready" if self.slot.ready else "starting"

    @property
    def node(self) -> str | None:
        return self._link.node if self._link else None

    def send(self, commands: list[link.Command]) -> None:
        if self._link is not None:
            self._link.send(commands)

    def retire(self) -> None:
        self.retiring = True
        self.drain()

    def drain(self) -> None:
        """Move its streams away, then stop it."""
        self._router.drain(self.slot)
        if self._drain_timer is None:
            self._drain_timer = self._loop.call_later(self._router.limits.drain_seconds, self._hurry)
        self._wake()

    def _hurry(self) -> None:
        self._router.hurry(self.slot)
        self._wake()

    def stop_if_drained(self) -> None:
        if self._stopping or not self._router.is_drained(self.slot):
            return
        self._stopping = True
        if self._link is None:
            self._set_timer(self._loop.call_soon(self.on_gone, "it was not running", []))
        elif self.slot.ready:
            self._link.stop()
            self._set_timer(self._loop.call_later(_STOP_SECONDS, self._link.kill))
        else:
            self._link.kill()

    def _start(self) -> None:
        self._stopping, self._failure, self._abandoned, self._kill_reason = False, None, {}, ""
        try:
            self._link = self._host.launch(self.slot, self)
        except (OSError, SetupError) as error:
            self._set_timer(self._loop.call_soon(self.on_gone, str(error), []))
        else:
            self._set_timer(self._loop.call_later(self._router.limits.start_seconds, self._give_up))

    def _give_up(self) -> None:
        seconds = self._router.limits.start_seconds
        self._failure = link.StartFailed(f"it was not ready after {seconds:g} s (--start-seconds)", "")
        if self._link is not None:
            self._link.kill()

    # For the link, to which this is a `LinkListener`

    def on_report(self, report: link.WorkerReport) -> None:
        was_ready = self.slot.ready
        self._router.hear(self.slot, report)
        if self.slot.draining:
            self._wake()
        if not (was_ready or self._stopping):
            if self.slot.ready:
                self._set_timer(None)
                self._ready_at = self._loop.time()
                where = f"{self.slot.device} of node {self.node}" if self.node else self.slot.device
                self._log(logging.INFO, f"is ready: pid {self.slot.pid}, on {where}")
                self._host.worker_ready(self.slot)
            elif isinstance(report.events[0], link.StartFailed):
                self._failure = report.events[0]

    def on_activity(self, activity: link.Activity) -> None:
        if not self.slot.ready or self._link is None:
            return
        self._check_for_hang(self._link, activity)
        if self.slot.draining:
            self._wake()
        now, limit = self._loop.time(), self._router.limits.abandoned_seconds
        steps = self._router.inspect(self.slot, activity)
        self._abandoned = {(s.key, s.seq): self._abandoned.get((s.key, s.seq), now) for s in steps}
        for step in steps:
            if now - self._abandoned[step.key, step.seq] < limit or self._link is None:
                continue
            cause = f"work that nobody waits for has run on for {limit:g} s (--abandoned-seconds)"
            unused = self.slot.draining and not self.slot.streams
            if unused or step.kind in link.BLOCKING or activity.stalled_seconds >= LEAST_STILL_SECONDS:
                self._kill_reason = cause
                self._link.kill()
            elif not self.slot.draining:
                # It holds only a thread, so there is no hurry. If no new worker starts, it is left to run.
                self._abandoned[step.key, step.seq] = math.inf
                self._log(logging.WARNING, f"is to be replaced: {cause}")
                self._host.replace(self.slot)

    def _check_for_hang(self, worker: Link, activity: link.Activity) -> None:
        was_hung, kill = bool(self.slot.hang), self._router.check_for_hang(self.slot, activity)
        if activity.stacks:
            self._log(logging.ERROR, f"has its threads here:\n{indented(activity.stacks)}")
        if self.slot.hang and not was_hung:
            self._log(logging.ERROR, f"seems to hang: {self.slot.hang}")
            worker.ask_for_stacks()
        elif was_hung and not self.slot.hang:
            self._log(logging.INFO, "has finished the call that seemed to hang")
        if kill:
            self._kill_reason = f"{self.slot.hang} (--hung-seconds)"
            worker.kill()

    def on_gone(self, reason: str, running: list[link.Step]) -> None:
        slot = self.slot
        was_ready, had_streams, self._link = slot.ready, bool(slot.streams), None
        self._set_timer(None)
        if was_ready and not self._stopping:
            self._log(
                logging.WARNING, f"died with {len(slot.streams)} streams: {self._kill_reason or reason}"
            )
        self._router.worker_gone(slot, running)
        if self._drain_timer is not None:
            self._drain_timer.cancel()
            self._drain_timer = None
        if slot.draining:  # streams need its code, to save the frames that it answered
            self._restart(had_streams)
        elif self.retiring or self._host.has_successor(slot):
            self._host.worker_retired(slot)
            self.retired.set()
        elif was_ready or self._stopping:
            slot.count_restart()
            self._restart(had_streams)
        else:
            self._retry(self._failure or link.StartFailed(reason, ""))

    def _restart(self, had_streams: bool) -> None:
        young = not self._stopping and self._loop.time() - self._ready_at < _YOUNG_SECONDS
        again, self._died_young = young and self._died_young, young
        if not again:
            self._backoff.reset()
            return self._start()
        pause = self._backoff.next(at_most=_MAX_SHORT_BACKOFF_SECONDS if had_streams else math.inf)
        self._log(logging.WARNING, f"keeps dying just after it starts, next try in {pause:g} s")
        self._set_timer(self._loop.call_later(pause, self._start))

    def _retry(self, failure: link.StartFailed) -> None:
        if not self._host.worker_failed_to_start(self.slot, failure):
            return self.retired.set()
        pause = self._backoff.next()
        # A failure at the server's own start ends it, and is reported once, not by every worker.
        if self._host.running:
            self._log(logging.ERROR, f"cannot start, next try in {pause:g} s: {one_line(failure.message)}")
        self._set_timer(self._loop.call_later(pause, self._start))

    def _set_timer(self, timer: asyncio.Handle | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer

    def _log(self, level: int, what: str) -> None:
        logger.log(level, "worker %s %s", self.slot.id, what, extra={"worker": self.slot.id})

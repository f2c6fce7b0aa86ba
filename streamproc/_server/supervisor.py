"""Keeps one slot filled with a worker: starts it, hears it, and replaces it."""

from __future__ import annotations

import asyncio
import logging
from typing import TYPE_CHECKING

from streamproc._links import Link
from streamproc._protocol import link
from streamproc._router import reports
from streamproc._router.pool import Slot
from streamproc._text import one_line
from streamproc.errors import SetupError

if TYPE_CHECKING:
    from streamproc._server.engine import Engine

logger = logging.getLogger("streamproc")

_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 10.0
#: How long a worker gets to release its states.
_STOP_SECONDS = 5.0


class Supervisor:
    def __init__(self, engine: Engine, slot: Slot) -> None:
        self.slot = slot
        self.link: Link | None = None
        #: Not to be restarted.
        self.retiring = False
        self.retired = asyncio.Event()
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._stopping = False
        self._failure: link.StartFailed | None = None
        self._backoff = _FIRST_BACKOFF_SECONDS

    @property
    def state(self) -> str:
        return "draining" if self.slot.draining else "ready" if self.slot.ready else "starting"

    @property
    def node(self) -> str | None:
        return self.link.node if self.link else None

    def start(self) -> None:
        self._stopping, self._failure = False, None
        try:
            self.link = self._engine.placement.launch(self._engine.spec(self.slot), self)
        except (OSError, SetupError) as error:
            self._set_timer(self._loop.call_soon(self.on_gone, str(error)))
        else:
            self._set_timer(self._loop.call_later(self._engine.router.limits.start_seconds, self._give_up))

    def _give_up(self) -> None:
        seconds = self._engine.router.limits.start_seconds
        self._failure = link.StartFailed(f"it was not ready after {seconds:g} s (--start-seconds)", "")
        if self.link is not None:
            self.link.kill()

    def stop_if_drained(self) -> None:
        if not self.slot.draining or self.slot.sessions or self._stopping:
            return
        self._stopping = True
        if self.link is None:
            self._set_timer(self._loop.call_soon(self.on_gone, "it was not running"))
        elif self.slot.ready:
            self.link.stop()
            self._set_timer(self._loop.call_later(_STOP_SECONDS, self.link.kill))
        else:
            self.link.kill()

    def on_report(self, report: link.Report) -> None:
        was_ready = self.slot.ready
        reports.apply(self._engine.router, self.slot, report)
        if self.slot.draining:
            self._engine.flush_soon()
        elif not was_ready:
            if self.slot.ready:
                self._set_timer(None)
                self._backoff = _FIRST_BACKOFF_SECONDS
                where = f"{self.slot.device} of node {self.node}" if self.node else self.slot.device
                self._log(logging.INFO, f"is ready: pid {self.slot.pid}, on {where}")
                self._engine.worker_ready(self.slot)
            elif isinstance(report.events[0], link.StartFailed):
                self._failure = report.events[0]

    def on_gone(self, reason: str) -> None:
        slot, router = self.slot, self._engine.router
        was_ready, streams, self.link = slot.ready, len(slot.sessions), None
        self._set_timer(None)
        if was_ready and not self._stopping:
            self._log(logging.WARNING, f"died with {streams} streams: {reason}")
        router.worker_gone(slot)
        if self.retiring:
            self._stopping = True
            self._engine.remove(self)
            self.retired.set()
        elif was_ready or self._stopping:
            slot.draining = False
            slot.restarts += 1
            slot.pool.restarts += 1
            self.start()
        else:
            slot.draining = False
            self._retry(self._failure or link.StartFailed(reason, ""))

    def _retry(self, failure: link.StartFailed) -> None:
        # A failure at the server's own start ends it, and is reported once, not by every worker.
        started = self._engine.started
        if started.done() and not started.cancelled() and started.exception() is None:
            self._log(
                logging.ERROR, f"cannot start, next try in {self._backoff:g} s: {one_line(failure.message)}"
            )
        self._engine.worker_failed_to_start(self.slot, failure)
        self._set_timer(self._loop.call_later(self._backoff, self.start))
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF_SECONDS)

    def _set_timer(self, timer: asyncio.Handle | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer

    def _log(self, level: int, what: str) -> None:
        logger.log(level, "worker %s %s", self.slot.id, what, extra={"worker": self.slot.id})

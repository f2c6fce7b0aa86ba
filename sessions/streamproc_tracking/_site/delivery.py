"""Takes one receiver's events from the outbox to it, in order, on a thread that no camera waits for."""

import contextlib
import os
import ssl
import threading
import time
from collections.abc import Callable

from streamproc import SetupError
from streamproc._backoff import Backoff
from streamproc_tracking._site.outbox import EventOutbox
from streamproc_tracking._site.senders import EventSender

_MAX_PAUSE_SECONDS = 5.0
#: A backlog that has not been empty for this long is reported, and then again at this interval.
_REPORT_SECONDS = 30.0


class EventDelivery:
    def __init__(
        self, name: str, sender: EventSender, outbox: EventOutbox, say: Callable[[str], None]
    ) -> None:
        self._name, self._sender, self._outbox, self._say = name, sender, outbox, say
        self._news, self._stopped = threading.Event(), threading.Event()
        self._problem = ""
        self._quiet_until = time.monotonic() + _REPORT_SECONDS
        self._dropped = outbox.dropped()[name]
        threading.Thread(target=self._run, daemon=True).start()

    def wake(self) -> None:
        self._news.set()

    def stop(self) -> None:
        """Does not wait. What is being sent stays in the outbox until it is known to have arrived."""
        self._stopped.set()
        self._news.set()

    def _run(self) -> None:
        backoff, pause = Backoff(0.1, _MAX_PAUSE_SECONDS), 0.0
        with contextlib.closing(self._sender):
            while not self._stopped.wait(pause):
                self._news.clear()
                try:
                    sent = self._deliver()
                except (OSError, SetupError) as error:
                    pause = backoff.next()
                    self._report(_reason(error))
                    continue
                backoff.reset()
                pause = 0.0
                self._report("")
                if not sent:
                    self._news.wait()
                    self._quiet_until = time.monotonic() + _REPORT_SECONDS

    def _deliver(self) -> bool:
        if events := self._outbox.oldest(self._name, self._sender.batch):
            self._sender.send(list(events.values()))
            self._outbox.delivered(self._name, max(events))
        return bool(events)

    def _report(self, problem: str) -> None:
        waiting, dropped = self._outbox.waiting()[self._name], self._outbox.dropped()[self._name]
        began_dropping = dropped and not self._dropped
        overdue = (waiting or dropped > self._dropped) and time.monotonic() > self._quiet_until
        if (problem != self._problem or began_dropping or overdue) and not self._stopped.is_set():
            state = problem or ("it is back" if self._problem else "it is behind")
            lost = f", and {dropped} of the oldest were dropped from a full backlog" if dropped else ""
            self._say(f"receiver {self._name}: {state}; {waiting} events wait{lost}")
            self._problem, self._dropped = problem, dropped
            self._quiet_until = time.monotonic() + _REPORT_SECONDS


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0)
    return getattr(error, "strerror", None) or str(error)

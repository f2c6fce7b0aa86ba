"""Takes one receiver's events from the outbox to it, in order, on a thread that no camera waits for.

No single event may hold up the rest. One that the receiver rejects is kept aside at once. One that only keeps
failing may be the victim of an outage, so it is kept aside only after a later event has got through.
"""

import contextlib
import json
import os
import ssl
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from streamproc import SetupError
from streamproc._backoff import Backoff
from streamproc_tracking._runner.store import Event
from streamproc_tracking._site.outbox import EventOutbox
from streamproc_tracking._site.senders import EventFailed, EventRejected, EventSender, append_lines

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.1, 5.0
#: A backlog that has not been empty for this long is reported, and then again at this interval.
_REPORT_SECONDS = 30.0
#: How often an event must still fail after a later one has got through.
_LAST_TRIES = 3


class EventDelivery:
    def __init__(
        self, name: str, sender: EventSender, outbox: EventOutbox, say: Callable[[str], None]
    ) -> None:
        self._name, self._sender, self._outbox, self._say = name, sender, outbox, say
        self._stopped = threading.Event()
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS)
        #: How many events have been kept aside.
        self.refused = 0
        #: How often the oldest event has failed, and how often it may, now that a later one has got through.
        self._failures, self._last_failure = 0, 0
        self._problem, self._dropped = "", outbox.dropped()[name]
        self._quiet_until = time.monotonic() + _REPORT_SECONDS
        self._refusals_quiet_until = 0.0
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        """Does not wait. What is being sent stays in the outbox until it is known to have arrived."""
        with self._outbox.news:
            self._stopped.set()
            self._outbox.news.notify_all()

    def _run(self) -> None:
        with contextlib.closing(self._sender):
            while not self._stopped.is_set():
                try:
                    self._deliver()
                except (OSError, SetupError) as error:
                    self._report(_reason(error))
                    self._stopped.wait(self._backoff.next())
                    continue
                self._backoff.reset()
                self._report("")
                with self._outbox.news:
                    while not (self._outbox.waiting()[self._name] or self._stopped.is_set()):
                        self._outbox.news.wait()
                        self._quiet_until = time.monotonic() + _REPORT_SECONDS

    def _deliver(self) -> None:
        # After a failure events go one by one, so that the next failure is the oldest event's own.
        events = self._outbox.oldest(self._name, 1 if self._failures else self._sender.batch)
        try:
            self._send(events)
        except EventFailed as error:
            self._failures += 1
            if self._failures != self._last_failure:
                if not self._last_failure and self._failures >= error.patience:
                    self._try_a_later_event(self._failures - error.patience)
                raise
            self._keep_aside(next(iter(events.values())), error)
            self._outbox.remove(self._name, events)
        self._failures = self._last_failure = 0

    def _send(self, events: dict[int, Event]) -> None:
        done = []
        try:
            for number, rejection in zip(events, self._sender.send([*events.values()]), strict=True):
                if rejection:
                    self._keep_aside(events[number], rejection)
                done.append(number)
        finally:
            self._outbox.remove(self._name, done)

    def _try_a_later_event(self, tries: int) -> None:
        """Each try takes another, since the next one may fail for the same reason as the oldest."""
        later = self._outbox.waiting()[self._name] - 1
        if later > 0:
            with contextlib.suppress(OSError):
                self._send(self._outbox.oldest(self._name, 1, skip=1 + tries % later))
                self._last_failure = self._failures + _LAST_TRIES
                self._backoff.reset()

    def _keep_aside(self, event: Event, error: EventFailed | EventRejected) -> None:
        path = refused_file(self._outbox)
        append_lines(str(path), [{"receiver": self._name, "reason": str(error), "event": event}])
        self.refused += 1
        if time.monotonic() > self._refusals_quiet_until:
            self._refusals_quiet_until = time.monotonic() + _REPORT_SECONDS
            self._say(
                f"receiver {self._name} refuses the event {event['key']}: {error}; it is kept in {path}"
            )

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


def refused_file(outbox: EventOutbox) -> Path:
    assert outbox.path
    return outbox.path.with_suffix(".refused.jsonl")


def resend_refused(outbox: EventOutbox) -> int:
    """Move the events that were kept aside back to their receivers' backlogs, and say how many they are."""
    path, by_receiver = refused_file(outbox), defaultdict(list)
    try:
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            if line.strip():
                try:
                    entry = json.loads(line)
                    by_receiver[entry["receiver"]].append(entry["event"] | {"key": entry["event"]["key"]})
                except (ValueError, KeyError, TypeError):
                    raise SetupError(f"{path}, line {number}: this is not a refused event") from None
        for receiver, events in by_receiver.items():
            outbox.resend(receiver, events)
        path.unlink()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise SetupError(f"cannot use {path}: {error.strerror}") from None
    return sum(map(len, by_receiver.values()))


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0)
    return getattr(error, "strerror", None) or str(error)

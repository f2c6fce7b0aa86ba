"""Runs a site: starts its cameras and receivers, and follows its file through each SIGHUP."""

import argparse
import contextlib
import math
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from streamproc import BadOptions, Error, SetupError, Unavailable, commands
from streamproc._backoff import Backoff
from streamproc_tracking._runner.outputs import OutputPaths
from streamproc_tracking._runner.runner import RunContext
from streamproc_tracking._runner.tally import SourceTally
from streamproc_tracking._runner.totals import read_interval
from streamproc_tracking._runner.totals_file import totals_file
from streamproc_tracking._site.camera import SiteCamera
from streamproc_tracking._site.config import SOURCE_KEYS, ReceiverConfig, SiteConfig, key_path, read_site
from streamproc_tracking._site.delivery import EventDelivery, refused_file, resend_refused
from streamproc_tracking._site.outbox import BacklogLimit, EventOutbox
from streamproc_tracking._site.senders import EventSender, sender_for

#: How long cameras, and then receivers, have to finish when told to stop.
_STOP_SECONDS = 5.0


def run_site(args: argparse.Namespace) -> int:
    site = read_site(args.config)
    args.server = args.server or site.server
    if args.out:
        commands.prepare_folder(args.out, [], [])
    interval = read_interval(site.interval) if site.totals else None
    inbox: queue.SimpleQueue[Literal["reload", "ended"]] = queue.SimpleQueue()
    with (
        _on_signal("SIGHUP", lambda: inbox.put("reload")),
        _on_signal("SIGTERM", lambda: sys.exit(128 + signal.SIGTERM)),
        commands.Screen() as screen,
        contextlib.closing(EventOutbox(Path(site.state), interval)) as outbox,
        totals_file(Path(site.totals), outbox, screen.say) if site.totals else contextlib.nullcontext(),
        commands.open_client(args, "tracking", reconnect_for=math.inf) as client,
    ):
        if args.resend:
            screen.say(f"{resend_refused(outbox)} refused events will be sent again")
        running = _RunningSite(args, RunContext(client, screen, outbox), outbox, lambda: inbox.put("ended"))
        running.start(site)
        try:
            while not running.is_done():
                # A signal that another thread receives does not end the wait, yet only this one handles it.
                with contextlib.suppress(queue.Empty):
                    if inbox.get(timeout=0.5) == "reload":
                        running.reload(site)
        except (KeyboardInterrupt, SystemExit):
            running.finish(patient=False)
            raise
        return running.finish(patient=True)


@contextlib.contextmanager
def _on_signal(name: str, act: Callable[[], object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if (number := getattr(signal, name, None)) and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: act()))
        yield


class _RunningSite:
    """Only the main thread uses this."""

    def __init__(
        self, args: argparse.Namespace, context: RunContext, outbox: EventOutbox, ended: Callable[[], None]
    ) -> None:
        self._args, self._context, self._outbox, self._ended = args, context, outbox, ended
        self._client, self._screen = context.client, context.screen
        self._cameras: dict[str, SiteCamera] = {}
        #: Removed cameras that may still be stopping. A new camera of the same name waits for the old.
        self._leaving: dict[str, SiteCamera] = {}
        self._receivers: dict[str, ReceiverConfig] = {}
        self._deliveries: dict[str, EventDelivery] = {}

    def start(self, site: SiteConfig) -> None:
        backoff, told = Backoff(0.25, 2.0), ""
        while not self._cameras:
            try:
                self._apply(site)
            except Unavailable as error:
                if told != (told := str(error)):
                    self._screen.say(f"{error}; waiting for it")
                time.sleep(backoff.next())

    def reload(self, first: SiteConfig) -> None:
        try:
            site = read_site(path := self._args.config)
            if any(
                getattr(site, key) != getattr(first, key) for key in ("server", "state", "totals", "interval")
            ):
                raise SetupError(f"{path}: a change of server, state, totals or interval needs a restart")
            self._screen.say(f"{path} was read again: {self._apply(site) or 'nothing has changed'}")
        except Error as error:
            self._screen.say(f"streamproc: {error}; nothing was changed")

    def _apply(self, site: SiteConfig) -> str:
        """Apply the file, and say what changed. A mistake in it raises before anything has changed."""
        running = {name: camera.config for name, camera in self._cameras.items()}
        cameras = {name: each for name, each in site.cameras.items() if running.get(name) != each}
        receivers = {name: each for name, each in site.receivers.items() if self._receivers.get(name) != each}
        senders = {name: self._sender(site, name) for name in receivers}
        # Defaults first, so that a mistake there is not blamed on a camera.
        defaults = {key: value for key, value in site.defaults.items() if key not in SOURCE_KEYS}
        checked = {"defaults": defaults} | {key_path("cameras", n): c.options for n, c in cameras.items()}
        for where, options in checked.items():
            try:
                self._client.session("tracking", options=options).close()
            except BadOptions as error:
                raise SetupError(f"{self._args.config}: {where}: {error}") from None

        changes = [*_changes("camera", running, site.cameras)]
        changes += _changes("receiver", self._receivers, site.receivers)
        self._apply_receivers(site, senders)
        self._apply_cameras(site, list(cameras))
        return ", ".join(changes)

    def _sender(self, site: SiteConfig, name: str) -> EventSender:
        try:
            return sender_for(site.receivers[name])
        except OSError as error:
            where = key_path("receivers", name, "ca_cert")
            raise SetupError(f"{self._args.config}: {where}: {error.strerror}") from None

    def _apply_receivers(self, site: SiteConfig, senders: dict[str, EventSender]) -> None:
        self._outbox.limits = {
            name: BacklogLimit(each.backlog or math.inf, each.backlog_mb * 1e6)
            for name, each in site.receivers.items()
        }
        for name, delivery in self._deliveries.items():
            if name in senders or name not in site.receivers:
                delivery.stop()
        new = {
            name: EventDelivery(name, each, self._outbox, self._screen.say) for name, each in senders.items()
        }
        self._deliveries = {name: new.get(name) or self._deliveries[name] for name in site.receivers}
        self._receivers = site.receivers
        for name, count in self._outbox.waiting().items():
            if name not in site.receivers:
                self._screen.say(f"{count} events are kept for the receiver {name}, which is not in the file")

    def _apply_cameras(self, site: SiteConfig, changed: list[str]) -> None:
        self._leaving = {name: each for name, each in self._leaving.items() if not each.done.is_set()}
        for name in self._cameras.keys() - site.cameras.keys():
            self._leaving[name] = self._cameras.pop(name)
            self._leaving[name].leaves_session = False
            self._leaving[name].stop()
        stems = commands.output_names(f"{name.replace('/', '_')}.camera" for name in site.cameras)
        for name, stem in zip(site.cameras, stems, strict=True):
            if name in changed:
                if before := self._cameras.get(name):
                    before.stop()
                paths = OutputPaths(stem, self._args.out, self._args.format, self._args.render, quiet=True)
                after = before or self._leaving.get(name)
                self._cameras[name] = SiteCamera(name, self._context, site.cameras[name], paths)
                self._cameras[name].start(after, self._ended)
        # A camera may have been taken out of the file while the site was stopped, with somebody in a zone.
        for name in self._outbox.progress().keys() - site.cameras.keys() - self._leaving.keys():
            tally = SourceTally(name, self._outbox, True, self._screen.say)
            if ending := tally.end_visits():
                tally.take(ending)
                tally.begin_session(None)

    def is_done(self) -> bool:
        return all(each.done.is_set() for each in self._cameras.values())

    def finish(self, *, patient: bool) -> int:
        """The exit status: 1 if a recording failed, or a receiver lacks events."""
        cameras = [*self._cameras.values(), *self._leaving.values()]
        for camera in self._cameras.values():
            camera.stop()
        deadline = time.monotonic() + _STOP_SECONDS
        for camera in cameras:
            camera.done.wait(max(0.0, deadline - time.monotonic()))
        self._await_receivers(patient=patient)
        for delivery in self._deliveries.values():
            delivery.stop()
        waiting, dropped = self._outbox.waiting(), self._outbox.dropped()
        lacking = False
        for name, delivery in self._deliveries.items():
            if waiting[name] or dropped[name] or delivery.refused:
                lacking = True
                kept = f"{waiting[name]} events are kept for the next run, and {dropped[name]} were dropped"
                refused = f"; {delivery.refused} that it refused are in {refused_file(self._outbox)}"
                self._screen.say(f"receiver {name}: {kept}{refused if delivery.refused else ''}")
        return int(lacking or any(camera.failed for camera in cameras))

    def _await_receivers(self, *, patient: bool) -> None:
        """For a few seconds or, if `patient`, for as long as any of them is taking events."""
        last, deadline = math.inf, time.monotonic() + _STOP_SECONDS
        while waiting := sum(self._outbox.waiting()[name] for name in self._deliveries):
            if patient and waiting < last:
                last, deadline = waiting, time.monotonic() + 3 * _STOP_SECONDS
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)


def _changes(kind: str, before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for name in before | now:
        if before.get(name) != now.get(name):
            how = "added" if name not in before else "changed" if name in now else "removed"
            yield f"{kind} {name} {how}"

"""The server's end of the link to an actor. Any call into Ray can block, so two threads make them all."""

import asyncio
import contextlib
import importlib.metadata
import os
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from streamproc._chain import stages_of
from streamproc._links import LinkListener, pipe
from streamproc._links.ray import sources
from streamproc._links.ray.actor import HEARTBEAT_SECONDS, RelayActor
from streamproc._links.ray.nodes import Nodes, Reservation
from streamproc._protocol import link
from streamproc.errors import SetupError

#: Past this many calls in flight, batches wait and then share a call.
_MAX_CALLS = 4
#: The limit for starting the actor. Loading the handler comes after that, and has `--start-seconds`.
_ACTOR_START_SECONDS = 60.0
_THREAD_END_SECONDS = 2.0
_THREAD_NAME = "streamproc-ray-link"


def _start_thread(fn: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=fn, args=arguments, name=_THREAD_NAME, daemon=True).start()


def wait_for_threads() -> None:
    """Let the ended links kill their actors and leave Ray, before it is shut down under them."""
    deadline = time.monotonic() + _THREAD_END_SECONDS
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME and thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))


class RayLink:
    def __init__(self, nodes: Nodes, silence_seconds: float, spec: link.Spec, listener: LinkListener) -> None:
        self.node: str | None = None
        self._nodes = nodes
        self._silence_seconds = silence_seconds
        self._loop = asyncio.get_running_loop()
        #: None once the worker has been given up, so that its later reports are ignored.
        self._listener: LinkListener | None = listener
        self._reservation: Reservation | None = None
        #: None ends the actor.
        self._unsent: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._reports = pipe.ReportReader()
        #: The steps at the last poll, for the case that the actor is lost together with the worker.
        self._running: list[link.Step] = []
        self._actor: Any = None
        self._heard = self._started = False
        self._silent_seconds = 0.0
        self._heartbeat_timer = self._loop.call_later(HEARTBEAT_SECONDS, self._check_heartbeat)
        _start_thread(self._run, spec)

    # On the event loop

    def send(self, commands: list[link.Command]) -> None:
        self._unsent.put(pipe.framed(commands))

    def stop(self) -> None:
        self._unsent.put(pipe.STOP)

    def ask_for_stacks(self) -> None:
        if self._actor is not None:
            _start_thread(self._actor.ask_for_stacks.remote)

    def kill(self) -> None:
        self._loop.call_soon(self._end, "it was killed", False)

    def _on_reserved(self, reservation: Reservation) -> None:
        self._reservation, self.node = reservation, reservation.node.name
        if self._listener is None:
            self._nodes.release(reservation, suspect=False)

    def _on_data(self, data: bytes) -> None:
        for report in self._reports.feed(data):
            if self._listener is not None:
                self._listener.on_report(report)

    def _on_activity(self, activity: link.Activity) -> None:
        self._running = activity.steps
        if self._listener is not None:
            self._listener.on_activity(activity)

    def _on_exit(self, reason: str, running: list[link.Step]) -> None:
        self._running = running
        self._end(reason, False)

    def _check_heartbeat(self) -> None:
        # Silence is counted in ticks and not by the clock, so that a stall here is not blamed on the node.
        heard, self._heard = self._heard, False
        self._silent_seconds = 0.0 if heard else self._silent_seconds + HEARTBEAT_SECONDS
        self._heartbeat_timer = self._loop.call_later(HEARTBEAT_SECONDS, self._check_heartbeat)
        if self._started and self._silent_seconds >= self._silence_seconds:
            self._end(f"node {self.node} was silent for {self._silence_seconds:g} s", True)
        elif not self._started and self._silent_seconds >= _ACTOR_START_SECONDS:
            self._end(f"Ray started no actor within {_ACTOR_START_SECONDS:g} s (see `ray status`)", True)

    def _end(self, reason: str, suspect_node: bool) -> None:
        listener, self._listener = self._listener, None
        if listener is None:
            return
        self._heartbeat_timer.cancel()
        self._unsent.put(None)
        if self._reservation is not None:
            self._nodes.release(self._reservation, suspect_node)
        listener.on_gone(reason, self._running)

    # On the threads

    def _on_loop(self, fn: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(fn, *arguments)

    def _wait_for_loop(self) -> None:
        """Return once the event loop has run all that this thread has given it."""
        caught_up = threading.Event()
        self._on_loop(caught_up.set)
        while not caught_up.wait(HEARTBEAT_SECONDS) and self._listener is not None:
            pass

    def _run(self, spec: link.Spec) -> None:
        try:
            if any(
                str(stage).rpartition(":")[0].endswith(".py") for stage in stages_of(spec.target).values()
            ):
                raise SetupError(
                    "with --ray, define a chain that has a stage in a file in that file: "
                    "Mine = streamproc.chain(...)"
                )
            file = spec.target.rpartition(":")[0]
            code = sources.collect(Path(file)) if file.endswith(".py") else None
            reservation = self._nodes.reserve(spec.name)
            self._on_loop(self._on_reserved, reservation)
            actor = RelayActor.options(
                num_cpus=self._nodes.share["CPU"],
                num_gpus=self._nodes.share.get("GPU", 0),
                scheduling_strategy=NodeAffinitySchedulingStrategy(reservation.node.id, soft=False),
            ).remote()
            self._actor = actor
            release = importlib.metadata.version("streamproc")
            started = actor.start.remote(release, link.encode(spec), code, os.getcwd())
        except Exception as error:
            return self._on_loop(self._end, _cause(error), False)
        _start_thread(self._read, actor, started, reservation.node.name)
        try:
            self._write(actor)
        except Exception as error:
            self._on_loop(self._end, f"sending to it failed: {_cause(error)}", False)
        with contextlib.suppress(Exception):  # the cluster is gone, and the actor with it
            ray.kill(actor)

    def _write(self, actor: Any) -> None:
        calls: deque[Any] = deque()
        while (data := self._unsent.get()) is not None:
            if len(calls) == _MAX_CALLS:
                # The reading thread reports a failure, once it has passed on the worker's last reports.
                while not ray.wait([calls[0]], timeout=HEARTBEAT_SECONDS)[0] and self._listener is not None:
                    pass
                calls.popleft()
            parts = [data]
            while not self._unsent.empty():
                if (data := self._unsent.get()) is None:
                    return
                parts.append(data)
            calls.append(actor.write.remote(b"".join(parts)))

    def _read(self, actor: Any, started: Any, node: str) -> None:
        try:
            if refusal := ray.get(started):
                raise SetupError(refusal)
            self._heard = self._started = True
            while self._listener is not None:
                for reference in actor.read.options(concurrency_group="read").remote():
                    item = ray.get(reference)
                    self._heard = True
                    if isinstance(item, tuple):
                        return self._on_loop(self._on_exit, *item)
                    self._on_loop(self._on_data if isinstance(item, bytes) else self._on_activity, item)
                self._wait_for_loop()
        except Exception as error:
            what = "its actor was lost" if self._started else "no actor can start"
            self._on_loop(self._end, f"{what} on node {node}: {_cause(error)}", True)


def _cause(error: Exception) -> str:
    """Ray's messages run to pages. The cause is an exception that they quote, or else the last line."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    quoted = [line for line in lines if re.match(r"[\w.]+Error: ", line)]
    return (quoted or lines)[-1].strip()[:300]

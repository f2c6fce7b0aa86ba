"""Keeps one camera of a site tracked, on a thread of its own."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from streamproc import Client, Error, Session, Unavailable
from streamproc.commands import Screen
from streamproc_tracking._runner import sources
from streamproc_tracking._runner.outputs import OutputPaths, writer
from streamproc_tracking._runner.report import RunReport
from streamproc_tracking._site.config import CameraConfig
from streamproc_tracking._site.outbox import Event

_MAX_PAUSE_SECONDS = 30.0
#: Options that a running session can be given anew.
_SHAPES = ("lines", "zones")


@dataclasses.dataclass(frozen=True)
class SiteContext:
    """What all of a site's cameras use."""

    client: Client
    screen: Screen
    #: Takes a camera's name, its new events and its counts.
    publish: Callable[[str, list[Event], dict[str, Any]], None]
    last_counts: Callable[[str], dict[str, Any]]
    ended: Callable[[], None]


class SiteCamera:
    """A recording is tracked once. A camera is tried again after any failure, until it is stopped."""

    def __init__(
        self,
        name: str,
        camera: CameraConfig,
        paths: OutputPaths,
        shared: SiteContext,
        after: "SiteCamera | None" = None,
    ) -> None:
        """`after` had this stream before, and has been told to stop."""
        self.name, self.camera = name, camera
        self.done, self.failed = threading.Event(), False
        self._paths, self._shared = paths, shared
        self._stopping, self._for_good = threading.Event(), False
        self._source: sources.TrackSource | None = None
        #: Sent beside each frame until the session has answered one.
        self._greeting: dict[str, Any] = {}
        #: Lines and zones that differ from those that the session was opened with.
        self._redrawn: dict[str, Any] = {}
        self._counts: dict[str, Any] = {}
        threading.Thread(target=self._run, args=(after and after.done,), daemon=True).start()

    def stop(self, *, for_good: bool = False) -> None:
        """Frames on their way are still answered. Unless `for_good`, the session is left to be adopted."""
        self._for_good = for_good
        self._stopping.set()
        if source := self._source:
            source.close()

    def _say(self, text: str) -> None:
        self._shared.screen.say(f"{self.name}: {text}")

    def _run(self, turn: threading.Event | None) -> None:
        try:
            if turn:
                turn.wait()
            self._keep_trying()
        except BaseException:
            self.failed = True
            raise
        finally:
            self.done.set()
            self._shared.ended()

    def _keep_trying(self) -> None:
        pause, told = 0.0, ""
        while not self._stopping.wait(pause):
            began = time.monotonic()
            try:
                return self._track()
            except (Error, OSError) as error:
                problem, unavailable = (
                    str(error).removeprefix(f"{self.name}: "),
                    isinstance(error, Unavailable),
                )
            if self._stopping.is_set():
                return
            live = self._source.is_camera if self._source else sources.may_be_live(str(self.camera.source))
            if not (live or unavailable):
                self.failed = True
                return self._say(problem)
            if time.monotonic() - began > _MAX_PAUSE_SECONDS:
                pause, told = 0.0, ""
            if problem != told:
                self._say(f"{problem}; trying again")
            pause, told = min(2 * pause or 0.25, _MAX_PAUSE_SECONDS), problem

    def _track(self) -> None:
        camera, screen = self.camera, self._shared.screen
        fps, track = camera.options.get("fps"), camera.track
        source = sources.video(str(camera.source), packets=True, fps=fps, track=track, retry_for=math.inf)
        self._source = source = source.limited(None, camera.mode)
        report = RunReport(self.name, screen.say)
        try:
            if self._stopping.is_set():
                return
            with self._open(source) as session:
                paths = self._paths.claim(source.is_camera)
                with writer(paths, source, camera.options, screen) as write:
                    for number, outcome in enumerate(session.outcomes(self._frames(source)), 1):
                        if outcome.result is not None:
                            self._publish(outcome.result)
                        report.note(number, outcome)
                        write(number, outcome)
                        if report.hopeless:
                            break
                if source.is_camera and not self._for_good:
                    session.detach()
        finally:
            source.close()
        report.conclude(paths.all())

    def _open(self, source: sources.TrackSource) -> Session:
        options, self._greeting, self._redrawn = self.camera.options, {}, {}

        def session(*, adopt: bool) -> Session:
            # Where there is no session to adopt, the counts still carry on.
            counts = self._shared.last_counts(self.name) if source.is_camera else {}
            starting = options | ({"counts": counts} if counts else {})
            return self._shared.client.session(
                "tracking", self.name, mode=source.mode, options=starting, adopt=adopt
            )

        # A recording is read from its start again, so it must not add to what was counted of it before.
        opened = session(adopt=source.is_camera)
        if not opened.adopted:
            return opened
        if _fixed(opened.options) == _fixed(options):
            self._say("carrying on with its IDs and counts")
            shapes = {kind: options.get(kind, {}) for kind in _SHAPES}
            self._greeting = shapes | {"recall": True}
            if any(opened.options.get(kind, {}) != shapes[kind] for kind in _SHAPES):
                self._redrawn = shapes
            return opened
        with opened:
            self._publish(opened.submit({"recall": True}, keep=True).result())
        self._say("its options have changed, so its IDs start again; its counts carry on")
        return session(adopt=False)

    def _frames(self, source: sources.TrackSource) -> Iterator[dict[str, Any]]:
        epoch = None
        for frame in source.frames:
            if "wall_time" in frame:
                # In Unix seconds, so that an adopted session knows how long it was without pictures.
                epoch = epoch or frame["wall_time"] - frame["time"]
                frame["time"] += epoch
            # A viewer that joins later learns of them only from the frames.
            yield frame | (self._redrawn if frame.get("keyframe", "image" in frame) else {}) | self._greeting

    def _publish(self, result: dict[str, Any]) -> None:
        self._greeting = {}
        counts = result.get("counts", {})
        # An earlier process may have died before it read what is recalled. The ledger leaves repeats out.
        events = [*result.pop("recalled", []), *result.get("events", [])]
        if events or counts != self._counts:
            self._counts = counts
            described = [{"camera": self.name, **each, "counts": counts.get(each["name"])} for each in events]
            self._shared.publish(self.name, described, counts)


def _fixed(options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in (*_SHAPES, "counts")}

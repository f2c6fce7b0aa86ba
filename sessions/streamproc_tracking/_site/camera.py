"""One camera of a site: a runner on a thread of its own, which adopts its stream and publishes its events."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

from streamproc import Client, Error, Session, SetupError, Unavailable
from streamproc.commands import Screen
from streamproc_tracking._runner import sources
from streamproc_tracking._runner.outputs import OutputPaths
from streamproc_tracking._runner.runner import SourceRunner
from streamproc_tracking._site.config import CameraConfig
from streamproc_tracking._site.outbox import Event

#: Options that a running session can be given anew.
_PLACES = ("lines", "zones")


@dataclasses.dataclass(frozen=True)
class SiteContext:
    """What all of a site's cameras use."""

    client: Client
    screen: Screen
    #: Takes a camera's name, its new events and its counts.
    publish: Callable[[str, list[Event], dict[str, Any]], None]
    last_counts: Callable[[str], dict[str, Any]]
    ended: Callable[[], None]


class SiteCamera(SourceRunner):
    def __init__(
        self,
        name: str,
        config: CameraConfig,
        paths: OutputPaths,
        site: SiteContext,
        after: "SiteCamera | None",
    ) -> None:
        """Starts once `after`, which had this stream before and has been told to stop, is done."""
        fps = config.options.get("fps")
        video = functools.partial(sources.video, str(config.source), fps, config.track, config.mode, math.inf)
        super().__init__(name, site.client, site.screen, config.options, paths, video)
        self.config, self._site = config, site
        self.done, self.failed = threading.Event(), False
        #: Whether the session is closed when the camera stops. Otherwise it is left to be adopted.
        self.removed = False
        # In Unix seconds, an adopted session can tell how long it was without pictures.
        self._origin = 0.0
        #: Lines and zones that differ from those that the session was opened with.
        self._redrawn: dict[str, Any] = {}
        threading.Thread(target=self._run_after, args=(after and after.done,), daemon=True).start()

    def _run_after(self, turn: threading.Event | None) -> None:
        try:
            if turn:
                turn.wait()
            self._carried = {"counts": self._site.last_counts(self.name)}
            self.failed = True
            self.run()
            self.failed = False
        except (Error, OSError) as error:
            self._say(str(error).removeprefix(f"{self.name}: "))
        finally:
            self.done.set()
            self._site.ended()

    def _may_retry(self, error: Exception) -> bool:
        """Nobody attends a site, so a camera is tried again after any failure."""
        live = self._source.is_camera if self._source else sources.may_be_live(str(self.config.source))
        return live or isinstance(error, Unavailable)

    def _open_session(self, source: sources.TrackSource) -> Session:
        # A recording is read from its start again, so it must not add to what was counted of it before.
        session, self._redrawn = self._session(self.name, source, adopt=source.is_camera), {}
        if not session.adopted:
            return session
        places = {kind: self._options.get(kind, {}) for kind in _PLACES}
        self._take(session.submit(places | {"recall": True}, keep=True).result())
        if _fixed(session.options) != _fixed(self._options):
            session.close()
            self._say("its options have changed, so its objects get new IDs; its counts carry on")
            return self._session(self.name, source, adopt=True)
        self._say("carrying on with its IDs and counts")
        if any(session.options.get(kind, {}) != places[kind] for kind in _PLACES):
            self._redrawn = places
        return session

    def _finish(self, session: Session, source: sources.TrackSource) -> None:
        if source.is_camera and not self.removed:
            session.detach()

    def _frames(self, source: sources.TrackSource, unreadable: list[SetupError]) -> Iterator[dict[str, Any]]:
        for frame in super()._frames(source, unreadable):
            # A viewer sees the session's first options, and learns of later lines and zones from frames.
            yield frame | self._redrawn if frame.get("keyframe", True) else frame

    def _take(self, result: dict[str, Any]) -> None:
        before, counts = self._carried["counts"], result.get("counts", {})
        super()._take(result)
        # An earlier process may have died before it read the recalled events. The outbox skips repeats.
        events = [*result.get("recalled", []), *result.get("events", [])]
        if events or counts != before:
            described = [{"camera": self.name, **each, "counts": counts.get(each["name"])} for each in events]
            self._site.publish(self.name, described, counts)


def _fixed(options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in (*_PLACES, "counts", "first_id")}

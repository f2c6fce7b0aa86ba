"""Runs one source through the tracking handler, and keeps a camera going through failures."""

import contextlib
import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

import streamproc
from streamproc import Cancelled, Client, Error, Outcome, Session, SessionLost, SetupError, StreamBusy
from streamproc._backoff import Backoff
from streamproc.commands import Job, Screen
from streamproc_tracking._runner.outputs import OutputPaths, ResultWriter
from streamproc_tracking._runner.report import RunReport
from streamproc_tracking._runner.sources import TrackSource

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.25, 30.0
_PERMANENT = (SetupError, OSError, streamproc.BadOptions, streamproc.Unauthorized, streamproc.UnknownHandler)


class SourceRunner(Job):
    """A recording is tracked once. A camera gets a new session after a failure, with its counts and IDs."""

    def __init__(
        self,
        name: str,
        client: Client,
        screen: Screen,
        options: dict[str, Any],
        paths: OutputPaths,
        open_source: Callable[[], TrackSource],
        *,
        retry_for: float = 0,
        max_frames: int | None = None,
    ) -> None:
        super().__init__(name)
        self._client, self._screen, self._options, self._paths = client, screen, options, paths
        self._open_source, self._retry_for, self._max_frames = open_source, retry_for, max_frames
        self._source: TrackSource | None = None
        self._writer = ResultWriter(paths, options, screen)
        self._report = RunReport(name, screen.say)
        self._number, self._answered_at = 0, time.monotonic()
        #: The Unix time at which a camera's `time` is 0. By default that is its first picture.
        self._origin: float | None = None
        #: The options with which a new session carries on from the last result.
        self._carried: dict[str, Any] = {}

    def run(self) -> None:
        backoff, told = Backoff(_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS), ""
        with contextlib.closing(self._writer):
            while not self.stopping.is_set():
                began = time.monotonic()
                try:
                    self._track()
                    break
                except (Error, OSError) as error:
                    if not self._may_retry(error):
                        raise
                    if self._answered_at > began and isinstance(error, SessionLost):
                        backoff.reset()
                        told = ""
                    if told != (told := str(error).removeprefix(f"{self.name}: ")):
                        self._say(f"{told}; trying again")
                self.stopping.wait(backoff.next())
        self._report.conclude(self._writer.files)

    def stop(self) -> None:
        """A camera's frames that are on their way are still answered. A recording's are given up."""
        super().stop()
        if source := self._source:
            source.close()

    def note(self, outcome: Outcome) -> None:
        """Takes each frame's outcome, in order."""
        if outcome.result is not None:
            self._answered_at = time.monotonic()
            self._take(outcome.result)
        self._writer.add(self._number, outcome.frame, outcome.result)
        self._report.note(self._number, outcome)

    def _take(self, result: dict[str, Any]) -> None:
        first_id = max([self._carried.get("first_id", 1), *(each["id"] + 1 for each in result["tracks"])])
        self._carried = {"first_id": first_id, "counts": result.get("counts", {})}

    def _may_retry(self, error: Exception) -> bool:
        is_camera = self._source is not None and self._source.is_camera
        in_time = isinstance(error, SessionLost) or time.monotonic() - self._answered_at < self._retry_for
        return is_camera and in_time and not isinstance(error, _PERMANENT)

    def _say(self, text: str) -> None:
        self._screen.say(f"{self.name}: {text}")

    def _track(self) -> None:
        # Each try opens the source anew, so that the session's first frame is a keyframe.
        self._source = source = self._open_source()
        unreadable: list[SetupError] = []
        try:
            if self.stopping.is_set():
                return
            with self._open_session(source) as session:
                self._writer.open(source, self._say)
                self._follow(session, source, self._frames(source, unreadable))
                self._finish(session, source)
        finally:
            source.close()
            self._screen.status(self, "")
        if unreadable:
            raise unreadable[0]

    def _open_session(self, source: TrackSource) -> Session:
        try:
            return self._session(self._paths.stem, source)
        except StreamBusy:
            # Somebody else has a source of the same name on this server.
            return self._session(f"{self._paths.stem}-{secrets.token_hex(3)}", source)

    def _session(self, stream_id: str, source: TrackSource, adopt: bool = False) -> Session:
        # With "reopen", the SDK moves a camera to another gateway if its own has gone for good.
        return self._client.session(
            "tracking",
            stream_id,
            mode=source.mode,
            options=self._options | (self._carried if source.is_camera else {}),
            on_lost="reopen" if source.is_camera else "raise",
            adopt=adopt,
        )

    def _follow(self, session: Session, source: TrackSource, frames: Iterator[dict[str, Any]]) -> None:
        began, length = session.adopted, min(filter(None, [source.length, self._max_frames]), default=None)
        for outcome in session.outcomes(frames):
            if began and outcome.seq == 0:
                # The SDK has reopened the session with its first options, whose counts are out of date.
                session.close()
                first_id = self._carried.get("first_id", 1)
                raise SessionLost(f"the session was lost; its counts carry on, and its IDs from {first_id}")
            began |= outcome.seq is not None
            self._number += 1
            self.note(outcome)
            if not self._paths.quiet:
                self._screen.progress(self, self._number, length, "frames", self._paths.stem)
            if self.stopping.is_set() and not source.is_camera:
                raise Cancelled("stopped")

    def _finish(self, session: Session, source: TrackSource) -> None:
        session.close()

    def _frames(self, source: TrackSource, unreadable: list[SetupError]) -> Iterator[dict[str, Any]]:
        """An error of the source is put in `unreadable`, so that the session still ends in order."""
        offset = None
        try:
            for frame in itertools.islice(
                source.frames, self._max_frames and self._max_frames - self._number
            ):
                if source.is_camera:
                    # A source's times start from 0 each time it is opened, but the camera's must go on.
                    if offset is None:
                        self._origin = frame["wall_time"] if self._origin is None else self._origin
                        offset = frame["wall_time"] - self._origin - frame["time"]
                    frame["time"] += offset
                yield frame
        except SetupError as error:
            unreadable.append(error)

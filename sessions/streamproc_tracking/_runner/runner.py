"""Runs one source through the tracking handler, and keeps a camera going through failures."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import streamproc
from streamproc import (
    BadFrame,
    Cancelled,
    Client,
    Error,
    Outcome,
    Overloaded,
    Session,
    SessionLost,
    SetupError,
)
from streamproc._backoff import Backoff
from streamproc.commands import Job, Screen
from streamproc_tracking._runner.outputs import OutputPaths, ResultWriter
from streamproc_tracking._runner.report import RunReport
from streamproc_tracking._runner.sources import TrackSource
from streamproc_tracking._runner.store import CountStore
from streamproc_tracking._runner.streams import open_stream
from streamproc_tracking._runner.tally import SourceTally

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.25, 15.0
_PERMANENT = (SetupError, OSError, streamproc.BadOptions, streamproc.Unauthorized, streamproc.UnknownHandler)
#: An adopted session can be given these options anew. It was opened with others that only carry counts on.
_PLACES, _CARRIED = ("lines", "zones"), ("counts", "label_counts", "first_id")
#: The handler is told the rate of a recording slower than this, or it might take the times for milliseconds.
_SLOW_FPS = 0.5


@dataclasses.dataclass(frozen=True)
class RunContext:
    """What all of a command's sources share."""

    client: Client
    screen: Screen
    store: CountStore = dataclasses.field(default_factory=CountStore)
    #: For how long after its last result a camera is tried again, and after how many frames a source ends.
    retry_for: float = 0
    max_frames: int | None = None


class SourceRunner(Job):
    """A recording is tracked once. A camera gets a new session after a failure, with its counts and IDs."""

    def __init__(
        self,
        name: str,
        context: RunContext,
        options: dict[str, Any],
        paths: OutputPaths,
        open_source: Callable[[], TrackSource],
    ) -> None:
        super().__init__(name)
        self._context, self._options, self._paths, self._open_source = context, options, paths, open_source
        #: Its name on the server and in the store.
        self._stream_name = paths.stem
        #: Whether a camera's session stays on the server when the runner stops, for the next to adopt.
        self.leaves_session = False
        #: The Unix time at which the frames' `time` is 0. By default that is the first picture's.
        self._origin: float | None = None
        self._writer = ResultWriter(paths, options, context.screen)
        self._report = RunReport(name, context.screen.say)
        self._source: TrackSource | None = None
        self._tally: SourceTally | None = None
        self._number, self._answered_at = 0, time.monotonic()

    def run(self) -> None:
        with contextlib.closing(self._writer):
            try:
                self._keep_trying()
            finally:
                if tally := self._tally:
                    # Where the tally is kept, the next run ends these visits if it cannot adopt the session.
                    if not tally.is_kept:
                        self._take_final(tally.end_visits())
                    tally.commit()
        self._report.conclude(self._writer.files)
        if self._tally and self._tally.problem:
            raise SetupError(f"{self.name}: its last events and counts were lost: {self._tally.problem}")

    def stop(self) -> None:
        """A camera's frames that are on their way are still answered. A recording's are given up."""
        super().stop()
        if source := self._source:
            source.close()

    def note(self, outcome: Outcome) -> None:
        """Takes each frame's outcome, in order."""
        assert self._tally and self._source
        if outcome.result is not None:
            self._answered_at = time.monotonic()
            self._tally.take(outcome.result, outcome.frame, self._source.fps)
        self._writer.add(self._number, outcome.frame, outcome.result)
        self._report.note(self._number, outcome)

    def _take_final(self, final: Any) -> None:
        """Takes a result that belongs to no picture, such as the one at a session's close."""
        # A chain's later stages may add final results of their own.
        for result in final if isinstance(final, list) else [final]:
            if self._tally and isinstance(result, dict) and "tracks" in result:
                self._tally.take(result)
                self._report.counts = result.get("counts", {})
                if result.get("events"):
                    self._writer.add_final(self._number, result)

    def _say(self, text: str) -> None:
        self._context.screen.say(f"{self.name}: {text}")

    def _keep_trying(self) -> None:
        backoff, told = Backoff(_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS), ""
        while not self.stopping.is_set():
            began = time.monotonic()
            try:
                return self._track()
            except (Error, OSError) as error:
                if not self._may_retry(error):
                    raise
                if self._answered_at > began and not isinstance(error, _PERMANENT):
                    backoff.reset()
                    told = ""
                text = str(error).removeprefix(f"{self.name}: ")
                # A refusal's figures differ each time, which is no news.
                if told != (told := error.code if isinstance(error, Overloaded) else text):
                    self._say(text if self.stopping.is_set() else f"{text}; trying again")
                asked = error.retry_after if isinstance(error, Overloaded) else None
            self.stopping.wait(max(backoff.next(), asked or 0))

    def _may_retry(self, error: Exception) -> bool:
        is_camera = self._source is not None and self._source.is_camera
        in_time = time.monotonic() - self._answered_at < self._context.retry_for
        return is_camera and (in_time or isinstance(error, SessionLost)) and not isinstance(error, _PERMANENT)

    def _track(self) -> None:
        # Each try opens the source anew, so that the session's first frame is a keyframe.
        self._source = source = self._open_source()
        unreadable: list[SetupError] = []
        try:
            if self.stopping.is_set():
                return
            if self._context.store.interval:
                source.check_start_time(self.name)
            tally = self._tally or SourceTally(
                self._stream_name, self._context.store, source.is_camera, self._say
            )
            self._tally = tally
            self._writer.open(source, self._say)
            with self._open_session(source, tally) as session:
                self._follow(session, source, self._frames(source, unreadable))
                if self.leaves_session and source.is_camera and (self.stopping.is_set() or unreadable):
                    session.detach()
                else:
                    self._take_final(session.close())
        finally:
            source.close()
            self._context.screen.status(self, "")
        if unreadable:
            raise unreadable[0]

    def _open_session(self, source: TrackSource, tally: SourceTally) -> Session:
        client, has_file = self._context.client, self._context.store.path is not None
        slow = {"fps": source.fps} if source.fps < _SLOW_FPS and not source.is_camera else {}

        def open_as(stream_id: str, *, adopt: bool = tally.is_kept) -> Session:
            return client.session(
                "tracking",
                stream_id,
                mode=source.mode,
                options=slow | self._options | tally.carried_options(),
                # With "reopen", the SDK moves a camera to another gateway if its own has gone for good.
                on_lost="reopen" if source.is_camera and not tally.is_kept else "raise",
                adopt=adopt,
            )

        while (
            session := open_stream(client, self._stream_name, tally.progress.uid, open_as, kept=has_file)
        ).adopted:
            with contextlib.ExitStack() as unless_it_suits:
                unless_it_suits.enter_context(session)
                if self._catch_up(session):
                    unless_it_suits.pop_all()
                    return session
            self._take_final(session.final)
            self._say(
                "its stream starts afresh with the present options, so objects get new IDs; counts carry on"
            )
        self._take_final(tally.end_visits())
        tally.begin_session(session.uid)
        return session

    def _catch_up(self, session: Session) -> bool:
        """Read what an adopted session has to tell, and give it our places. False if it cannot be used."""
        try:
            self._take_final(session.submit({"recall": True}, keep=True).result())
        except streamproc.HandlerError as error:
            # A chain's later stage may need a picture in every frame.
            self._say(f"its stream cannot be taken over: {error}")
            return False
        ours, its = (
            {name: each[name] for name in each.keys() - {*_PLACES, *_CARRIED}}
            for each in (self._options, session.options)
        )
        if ours != its:
            return False
        places = {kind: self._options.get(kind, {}) for kind in _PLACES}
        try:
            self._take_final(session.submit(places, keep=True).result())
        except BadFrame as error:
            self._say(f"{error}; it keeps the lines and zones that it had")
            return True
        self._say("carrying on with its IDs and counts")
        return True

    def _follow(self, session: Session, source: TrackSource, frames: Iterator[dict[str, Any]]) -> None:
        assert self._tally
        began, length = False, min(filter(None, [source.length, self._context.max_frames]), default=None)
        for outcome in session.outcomes(frames):
            if began and outcome.seq == 0:
                # The SDK has reopened the session with its first options, whose counts are out of date.
                session.close()
                first_id = self._tally.progress.next_id
                raise SessionLost(f"the session was lost; its counts carry on, and its IDs from {first_id}")
            began |= outcome.seq is not None
            self._number += 1
            self.note(outcome)
            if not self._paths.quiet:
                self._context.screen.progress(self, self._number, length, "frames", self._paths.stem)
            if self.stopping.is_set() and not source.is_camera:
                raise Cancelled("stopped")

    def _frames(self, source: TrackSource, unreadable: list[SetupError]) -> Iterator[dict[str, Any]]:
        """An error of the source is put in `unreadable`, so that the session still ends in order."""
        offset, limit = None, self._context.max_frames
        try:
            for frame in itertools.islice(source.frames, limit and limit - self._number):
                if source.start_time is not None:
                    frame["wall_time"] = source.start_time + frame["time"]
                if "wall_time" in frame:
                    # A source's times start from 0 each time it is opened, but a camera's must go on.
                    if offset is None:
                        self._origin = frame["wall_time"] if self._origin is None else self._origin
                        offset = frame["wall_time"] - self._origin - frame["time"]
                    frame["time"] += offset
                yield frame
        except SetupError as error:
            unreadable.append(error)

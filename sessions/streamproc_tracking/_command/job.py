"""One source of `streamproc track`: sends its frames, and writes down what comes back."""

import dataclasses
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from streamproc import Cancelled, Client, Outcome, Session, SetupError, StreamBusy
from streamproc.commands import Job, Screen
from streamproc_tracking._runner.outputs import OutputPaths, writer
from streamproc_tracking._runner.report import RunReport
from streamproc_tracking._runner.sources import TrackSource


class TrackJob(Job):
    def __init__(
        self, client: Client, screen: Screen, options: dict[str, Any], source: TrackSource, paths: OutputPaths
    ) -> None:
        super().__init__(source.name)
        self._client, self._screen, self._options = client, screen, options
        self._source, self._paths = source, paths
        self._report = RunReport(source.name, screen.say)
        self._unreadable: SetupError | None = None

    def run(self) -> None:
        try:
            # Leaving by an exception gives up the frames still on their way.
            with (
                self._open() as session,
                writer(paths := self._claim(), self._source, self._options, self._screen) as write,
            ):
                for number, outcome in enumerate(self._with_unique_ids(session.outcomes(self._frames())), 1):
                    self.note(number, outcome)
                    write(number, outcome)
                    if self.stopping.is_set():
                        raise Cancelled("stopped")
                    if self._report.hopeless:
                        break
        finally:
            self._source.close()
            self._screen.status(self, "")
        if self._unreadable:
            raise self._unreadable
        self._report.conclude(paths.all())

    def stop(self) -> None:
        super().stop()
        self._source.close()

    def note(self, number: int, outcome: Outcome) -> None:
        self._screen.progress(self, number, self._source.length, "frames", self._paths.stem)
        self._report.note(number, outcome)

    def _open(self) -> Session:
        def session(name: str) -> Session:
            # A camera outlasts its session: the server ends one that is idle through a long outage.
            return self._client.session(
                "tracking",
                name,
                mode=self._source.mode,
                options=self._options,
                on_lost="reopen" if self._source.is_camera else "raise",
            )

        try:
            return session(self._paths.stem)
        except StreamBusy:
            # Somebody else has a file of the same name on this server.
            return session(f"{self._paths.stem}-{secrets.token_hex(3)}")

    def _claim(self) -> OutputPaths:
        paths = self._paths.claim(self._source.is_camera)
        if paths != self._paths:
            self._screen.say(f"{self.name}: keeping an earlier run's files, and writing {paths.all()[0]}")
        return paths

    def _frames(self) -> Iterator[dict[str, Any]]:
        # The error is kept for later, so that the frames already sent still get their results.
        try:
            yield from self._source.frames
        except SetupError as error:
            self._unreadable = error

    def _with_unique_ids(self, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
        """A new session counts frames from 0 and IDs from 1 again, but in one file an ID is one object."""
        last_seq, offset, highest = -1, 0, 0
        for outcome in outcomes:
            if outcome.seq is not None:
                if outcome.seq <= last_seq:
                    offset = highest
                    self._screen.say(f"{self.name}: the session was lost; new IDs start at {offset + 1}")
                last_seq = outcome.seq
            if (result := outcome.result) is not None:
                tracks = [track | {"id": track["id"] + offset} for track in result["tracks"]]
                ended = [id + offset for id in result["ended"]]
                highest = max([highest, *ended, *(track["id"] for track in tracks)])
                result = result | {"tracks": tracks, "ended": ended}
                if "events" in result:
                    result["events"] = [event | {"id": event["id"] + offset} for event in result["events"]]
                outcome = dataclasses.replace(outcome, result=result)
            yield outcome

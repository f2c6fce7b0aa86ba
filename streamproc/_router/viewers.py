"""A stream's viewers. They see each outcome when its client may, and nothing is ever kept for them."""

from typing import Protocol

from streamproc._protocol import wire
from streamproc._router.attachment import Last
from streamproc._router.outcomes import Cursor, Outcomes


class Viewer(Protocol):
    """None of these may call back into the router."""

    @property
    def wants_frames(self) -> bool: ...

    def show(self, outcome: wire.Outcome, frame: memoryview | None) -> None: ...
    def show_partial(self, partial: wire.PartialResult) -> None: ...
    def miss(self, count: int) -> None: ...
    def dismiss(self, last: Last) -> None: ...


class Viewers:
    def __init__(self, outcomes: Outcomes) -> None:
        self._outcomes = outcomes
        self._cursor = Cursor(outcomes, outcomes.count)
        self.viewers: dict[Viewer, None] = {}
        #: By `seq`. The log may let a frame go while its result still waits for a commit.
        self._frames: dict[int, memoryview] = {}

    def add(self, viewer: Viewer) -> None:
        if not self.viewers:
            self.restart()
        self.viewers[viewer] = None

    def restart(self) -> None:
        """Show the next outcome next, whatever its number."""
        self._cursor, self._frames = Cursor(self._outcomes, self._outcomes.visible_count), {}

    def remove(self, viewer: Viewer) -> None:
        self.viewers.pop(viewer, None)

    def note_frame(self, seq: int, data: memoryview) -> None:
        if any(viewer.wants_frames for viewer in self.viewers):
            self._frames[seq] = data

    def show_partial(self, partial: wire.PartialResult) -> None:
        for viewer in self.viewers:
            viewer.show_partial(partial)

    def show(self, last: Last | None) -> None:
        """Show the new outcomes. Call it before they go to the client, whose `ack` lets them be forgotten."""
        cursor = self._cursor
        # After a restart the client may have outcomes that this server never made.
        if missed := cursor.skip_forgotten():
            for viewer in self.viewers:
                viewer.miss(missed)
        while (outcome := cursor.take()) is not None:
            frame = self._frames.pop(cursor.position - 1, None)
            for viewer in self.viewers:
                viewer.show(outcome, frame)
        if last is not None and cursor.behind <= 0:
            self.dismiss(last)

    def dismiss(self, last: Last) -> None:
        viewers, self.viewers, self._frames = self.viewers, {}, {}
        for viewer in viewers:
            viewer.dismiss(last)

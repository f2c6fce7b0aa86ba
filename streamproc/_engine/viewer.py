"""A viewer's connection to a stream. Outcomes that it is too slow to read are skipped, and counted."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Raw

from streamproc._protocol import wire
from streamproc._router.attachment import Last
from streamproc._router.record import Identity


class ViewerPeer(Protocol):
    @property
    def writable(self) -> bool:
        """False while it has not read what it was sent. Call `ViewerConnection.deliver` once it has."""

    def send(self, message: wire.ViewerMessage) -> None: ...
    def close(self) -> None: ...


class ViewerConnection:
    """Made by `Port.watch`. To the router it is a `Viewer`."""

    def __init__(self, peer: ViewerPeer, frames: bool, partials: bool, options: bool) -> None:
        self.wants_frames = frames
        self._peer, self._wants_partials, self._wants_options = peer, partials, options
        self._skipped = 0

    def start(self, watch: Callable[["ViewerConnection"], Callable[[], None]]) -> None:
        """`watch` returns how to stop."""
        self._stop = watch(self)

    # For the peer

    def deliver(self) -> None:
        if self._peer.writable:
            self._tell_skipped()

    def detach(self) -> None:
        self._stop()

    # For the router

    def greet(self, identity: Identity) -> None:
        if self._wants_options:
            self._peer.send(wire.StreamOptions(identity.uid, Raw(identity.options)))

    def show(self, outcome: wire.Outcome, frame: memoryview | None) -> None:
        if not self._peer.writable:
            return self.miss(1)
        self._tell_skipped()
        if frame is not None and self.wants_frames and outcome.seq is not None:
            self._peer.send(wire.SourceFrame(outcome.seq, Raw(frame)))
        self._peer.send(outcome)

    def show_partial(self, partial: wire.PartialResult) -> None:
        if self._wants_partials and self._peer.writable:
            self._peer.send(partial)

    def miss(self, count: int) -> None:
        self._skipped += count

    def dismiss(self, last: Last) -> None:
        self._tell_skipped()
        self._peer.send(last)
        self._peer.close()

    def _tell_skipped(self) -> None:
        if self._skipped:
            self._peer.send(wire.Skipped(self._skipped))
            self._skipped = 0

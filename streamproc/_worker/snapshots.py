"""A state's snapshot, in the handler's own format or the default one, and which of its pieces are new."""

from collections.abc import Callable
from typing import Any

from streamproc._pickles import dump, loads
from streamproc._protocol import link, manifest
from streamproc.handler import Handler

#: Sending blocks while the server is behind, which bounds a worker's memory.
_MESSAGE_BYTES = 2**20


def _has_own_format(handler: Handler) -> bool:
    return type(handler).snapshot is not Handler.snapshot or type(handler).restore is not Handler.restore


def save(handler: Handler, state: Any, put: Callable[[bytes], None]) -> None:
    """Take a snapshot of the state, and call `put` with each of its pieces."""
    dump(handler, handler.snapshot(state) if _has_own_format(handler) else state, put)


def restore(handler: Handler, pieces: list[bytes]) -> Any:
    value = loads(handler, pieces)
    return handler.restore(value) if _has_own_format(handler) else value


class NewParts:
    """Takes one snapshot's pieces, and sends those that the router lacks."""

    def __init__(self, key: int, known: set[bytes] | None, send: Callable[[list[link.Event]], None]) -> None:
        """With `known` None, or if the snapshot is small, it goes whole."""
        self.size = 0
        #: The digests of this snapshot's parts.
        self.digests: set[bytes] = set()
        self._key, self._known, self._send = key, known, send
        self._entries: list[tuple[bytes, int]] = []
        #: Pieces that wait until the snapshot turns out to be large, and events that wait for company.
        self._undecided: list[bytes] = []
        self._events: list[link.Event] = []
        self._event_bytes = 0

    def put(self, piece: bytes) -> None:
        self.size += len(piece)
        if self._known is None:
            return self._add(piece, b"")
        self._undecided.append(piece)
        if self.size > manifest.MIN_BYTES:
            for part in self._undecided:
                self._entries.append((digest := manifest.digest(part), len(part)))
                if digest not in self._known and digest not in self.digests:
                    self._add(part, digest)
                self.digests.add(digest)
            self._undecided.clear()

    def _add(self, piece: bytes, digest: bytes) -> None:
        self._events.append(link.SnapshotPiece(self._key, piece, digest))
        self._event_bytes += len(piece)
        if self._event_bytes > _MESSAGE_BYTES:
            events, self._events, self._event_bytes = self._events, [], 0
            self._send(events)

    def finish(self) -> list[link.Event]:
        """The events that have yet to be sent."""
        return self._events or [link.SnapshotPiece(self._key, piece) for piece in self._undecided]

    @property
    def manifest(self) -> bytes:
        return manifest.encode(self._entries) if self._entries else b""

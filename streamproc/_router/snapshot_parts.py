"""The parts of a session's latest snapshot that are in this process. The others are in the store."""

from streamproc._protocol import manifest

#: A session keeps its newest parts up to this size, so that a small state is restored without the store.
KEPT_BYTES = 4 * 2**20


class SnapshotParts:
    __slots__ = ("_unsaved", "data", "size")

    def __init__(self) -> None:
        #: By digest, oldest first.
        self.data: dict[bytes, bytes] = {}
        self.size = 0
        #: Those that the store may lack, each with the position of the snapshot that brought it.
        self._unsaved: dict[bytes, int] = {}

    def replace(self, snapshot: list[bytes], new: manifest.Parts, position: int) -> None:
        """Keep what the new snapshot needs. Its worker has sent all that the one before did not have."""
        if new or self.data:
            needed = manifest.sizes(snapshot)
            self.data = {digest: data for digest, data in self.data.items() if digest in needed}
            self._unsaved = {digest: at for digest, at in self._unsaved.items() if digest in needed}
            self._unsaved |= dict.fromkeys(new, position)
            self.add(new)

    def add(self, parts: manifest.Parts) -> None:
        self.data.update(parts)
        self.size = sum(map(len, self.data.values()))

    def unsaved(self) -> dict[bytes, bytes]:
        return {digest: self.data[digest] for digest in self._unsaved}

    def note_saved(self, position: int) -> None:
        """The snapshot at this position is committed. A part that came again later may not stay stored."""
        self._unsaved = {digest: at for digest, at in self._unsaved.items() if at > position}

    def note_deleted(self, position: int) -> None:
        self._unsaved = dict.fromkeys(self.data, position)

    def trim(self) -> None:
        saved = [each for each in self.data if each not in self._unsaved] if self.size > KEPT_BYTES else []
        for digest in saved:
            if self.size <= KEPT_BYTES:
                break
            self.size -= len(self.data.pop(digest))

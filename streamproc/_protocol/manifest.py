"""A large snapshot's list of parts, which stands for the snapshot in the log and the store.

A part is named by its digest. So it is sent and stored once, a change to it gives it a new name, and a
signature on the list covers every part.
"""

import hashlib
import struct
from collections.abc import Mapping, Sequence

#: A smaller snapshot is sent and stored whole.
MIN_BYTES = 2**16
#: A whole snapshot never ends with this.
_ENDING = b"parts1"
#: The start of a part's SHA-256, and its size.
_ENTRY = struct.Struct("<24sI")
#: For more than this at a time, hashlib lets go of the GIL, and then waits up to 5 ms to get it back.
_HASHED_AT_ONCE = 2047

#: The parts' data, by their digests.
Parts = Mapping[bytes, bytes]


def digest(part: bytes) -> bytes:
    state, view = hashlib.sha256(), memoryview(part)
    for start in range(0, len(part), _HASHED_AT_ONCE):
        state.update(view[start : start + _HASHED_AT_ONCE])
    return state.digest()[:24]


def encode(entries: Sequence[tuple[bytes, int]]) -> bytes:
    return b"".join([*[_ENTRY.pack(*entry) for entry in entries], _ENDING])


def _entries(snapshot: Sequence[bytes]) -> list[tuple[bytes, int]]:
    if not (snapshot and snapshot[-1].endswith(_ENDING)):
        return []
    return list(_ENTRY.iter_unpack(b"".join(snapshot)[: -len(_ENDING)]))


def sizes(snapshot: Sequence[bytes]) -> dict[bytes, int]:
    """Of its parts, by digest. Empty for a snapshot that is whole."""
    return dict(_entries(snapshot))


def missing(snapshot: Sequence[bytes], parts: Parts) -> list[bytes]:
    return [each for each in sizes(snapshot) if each not in parts]


def pieces(snapshot: list[bytes], parts: Parts) -> list[bytes]:
    """What a handler is restored from."""
    return [parts[each] for each, _ in _entries(snapshot)] or snapshot


def verified(parts: Parts) -> dict[bytes, bytes]:
    return {name: data for name, data in parts.items() if digest(data) == name}

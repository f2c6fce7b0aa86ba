"""What a store can do that several gateways share. Each item of a call is atomic; a call as a whole is not.

A session's row has an owner and an epoch. Taking the row raises the epoch, and every write and delete names
the epoch that it was made in, so those of an earlier owner change nothing.
"""

import enum
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from streamproc._engine.stores.backend import Backend
from streamproc._router.record import CodeVersion, Identity, Record, StreamName

#: A gateway that the store has not heard from for this long counts as dead.
LEASE_SECONDS = 3.0
FIRST_EPOCH = 1

#: A reserved row only holds the stream's name. An ended one no longer does.
Stage = Literal["reserved", "saved", "ended"]


def digest(secret: str | bytes) -> bytes:
    return hashlib.sha256(secret.encode() if isinstance(secret, str) else secret).digest()


def stage_of(record: Record) -> Stage:
    return "ended" if record.last else "saved" if record.snapshot else "reserved"


class Query(NamedTuple):
    """Finds the session that has the token or, without one, the session that holds the name."""

    name: StreamName
    token: str | None = None


class SessionRow(NamedTuple):
    uid: str
    epoch: int
    stage: Stage
    #: Both as digests.
    token: bytes
    nonce: bytes
    owner: str | None
    #: Seconds since the store last heard from the owner.
    silence: float
    #: Whether one of this gateway's secrets signed it.
    trusted: bool
    #: The code that answers its frames.
    code: CodeVersion | None = None


class NotTaken(enum.Enum):
    #: The row is no longer as it was found.
    CHANGED = enum.auto()
    #: Its contents are not those that were signed.
    FORGED = enum.auto()


class Gateway(NamedTuple):
    id: str
    silence: float
    #: What it says of itself. None if it signs with a secret that this gateway lacks.
    summary: dict[str, Any] | None


class SessionTable(Backend, Protocol):
    """The shared store, as one gateway sees it."""

    def find(self, queries: Sequence[Query]) -> list[SessionRow | None]: ...

    def identities(self, uids: Sequence[str]) -> list[Identity | None]: ...

    def reserve(self, identities: Sequence[Identity]) -> list[bool]:
        """Make each a row in `FIRST_EPOCH`, unless a session holds its name."""

    def take(self, rows: Sequence[SessionRow]) -> list[Record | NotTaken]: ...

    def drop(self, rows: Sequence[SessionRow]) -> list[bool]:
        """Delete each, if it is still as it was found."""

    def owned(self) -> dict[str, int]:
        """The epochs of this gateway's rows, by uid."""

    def epochs(self, uids: Sequence[str]) -> dict[str, int]: ...

    def release(self, epochs: Mapping[str, int]) -> None:
        """Leave these rows with no owner."""

    def expire(self, keep_seconds: Mapping[str, float], watched_seconds: float) -> list[StreamName]:
        """Delete these handlers' rows that have had no owner for their own keep time, or else this one.

        `watched_seconds` is how long this gateway has been able to take their clients.
        """

    def beat(self, summary: dict[str, Any]) -> list[Gateway]:
        """Renew this gateway's lease, and list all gateways."""

    def exchange(self, mail: Mapping[str, bytes]) -> list[tuple[str, bytes]]:
        """Send mail by recipient, and collect this gateway's, each with its sender. Mail can be lost."""

    def leave(self) -> None:
        """Release every row, and leave the list of gateways."""

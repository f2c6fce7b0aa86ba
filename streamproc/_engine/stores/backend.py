"""What every store can do, and how it fails. All its calls block, so they are made through a `CallQueue`."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

from streamproc._router.record import Record, StoreUsage, StreamName, Unsaved

#: A larger record is written by itself and in pieces, so that no single copy holds the interpreter for long.
LARGE_BYTES = 2**20

Reason = Literal["unreachable", "login", "slow", "full", "read_only", "other"]
#: Nothing expires until its handler has been served for this long, so that clients can come back.
RETURN_SECONDS = 60.0
B = TypeVar("B", covariant=True)
T = TypeVar("T")


class StoreError(Exception):
    """Its text may be shown to anybody. `detail` can name hosts and users, and is for the log."""

    def __init__(self, reason: Reason, text: str, detail: str = "") -> None:
        super().__init__(text)
        self.reason, self.detail = reason, detail


class Wake(NamedTuple):
    """Mark the session as awake."""

    unsaved: Unsaved
    #: Whether its snapshot is wanted too.
    read: bool = False


class NoOwner(NamedTuple):
    """Mark the session as in no gateway's memory."""


class Change(NamedTuple):
    uid: str
    epoch: int
    #: None deletes the session.
    to: Record | Wake | NoOwner | None

    @property
    def size(self) -> int:
        if not isinstance(record := self.to, Record):
            return 0
        parts = [record.identity.options, record.last, *record.outcomes, *record.snapshot]
        return sum(map(len, parts)) + sum(map(len, record.parts.values()))


class SleeperQuery(NamedTuple):
    """For a page of the sleeping sessions, in the order of handler, ID and space."""

    #: None and "" match any.
    space: str | None
    handler: str
    #: A part of the ID, in `str.casefold`'s form.
    search: str
    after: tuple[str, str, str]
    limit: int


class SleepingSession(NamedTuple):
    name: StreamName
    uid: str
    live: bool


class Backend(Protocol):
    def write(self, changes: Sequence[Change]) -> set[str]:
        """Returns the uids that were not saved or woken because their epoch is over.

        A record's parts are written before it or with it, and those that it does not list are collected.
        After a `StoreError` any of the changes may have been made. With no changes, it only tests the store.
        """

    def read(self, uid: str) -> Record | None:
        """None if it is gone, or cannot be trusted."""

    def read_parts(self, uid: str, digests: Sequence[bytes]) -> dict[bytes, bytes]:
        """Those that it has, and that match their digests."""

    def usage(self) -> StoreUsage: ...

    def sleepers(self, query: SleeperQuery) -> tuple[list[SleepingSession], int]:
        """The page, and how many match on all pages."""


class CallQueue(Protocol[B]):
    def run(self, job: Callable[[B], T], then: Callable[[T | StoreError], None]) -> None:
        """Jobs run one at a time, and are answered later, in the same order."""

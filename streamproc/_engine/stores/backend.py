"""What every store can do, and how it fails. All its calls block, so they are made on a `CallQueue`."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

from streamproc._router.record import Record

#: A larger record is written by itself and in pieces, so that no single copy holds the interpreter for long.
LARGE_BYTES = 2**20

Reason = Literal["unreachable", "login", "slow", "full", "read_only", "other"]
B = TypeVar("B", covariant=True)
T = TypeVar("T")


class StoreError(Exception):
    """Its text may be shown to anybody. `detail` can name hosts and users, and is for the log."""

    def __init__(self, reason: Reason, text: str, detail: str = "") -> None:
        super().__init__(text)
        self.reason, self.detail = reason, detail


class Change(NamedTuple):
    uid: str
    epoch: int
    #: None deletes.
    record: Record | None

    @property
    def size(self) -> int:
        if (record := self.record) is None:
            return 0
        parts = [record.identity.options, record.last, *record.outcomes, *record.snapshot]
        return sum(map(len, parts))


class Backend(Protocol):
    def write(self, changes: Sequence[Change]) -> set[str]:
        """Returns the uids that were not saved because their epoch is over.

        After a `StoreError` any of the changes may have been made. With no changes, it only tests the store.
        """


class CallQueue(Protocol[B]):
    def run(self, job: Callable[[B], T], then: Callable[[T | StoreError], None]) -> None:
        """Jobs run one at a time, and are answered later, in the same order."""

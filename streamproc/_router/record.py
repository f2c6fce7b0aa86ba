"""A session's identity, the record of it that is stored, and what the router asks of the store."""

from collections import Counter
from collections.abc import Callable, Container
from typing import NamedTuple, Protocol

import msgspec


class Caller(NamedTuple):
    """Whoever an API key stands for. The defaults are for a server with no keys."""

    #: Its stream IDs meet only those of the same space.
    space: str = ""
    admin: bool = True
    max_streams: int | None = None
    #: It may watch and list its space's streams, and open none.
    read_only: bool = False


class StreamName(NamedTuple):
    #: Each API key has a space of its own, unless it names one to share.
    space: str
    handler: str
    id: str


#: The first answered frame that an adopted state may lack, and the `seq` at which the adopter starts.
Gap = tuple[int, int]


class Identity(msgspec.Struct, frozen=True):
    """What is fixed when a session is opened or adopted. Stored: fields may only be added, with defaults."""

    name: StreamName
    uid: str
    token: str
    nonce: bytes
    live: bool
    options: bytes
    options_are_text: bool
    #: Fixed, because a client may have this many frames in flight when new handler code lowers it.
    window: int = 64
    adopted: bool = False
    gap: Gap | None = None
    #: Its client could not send a frame again, so each outcome is committed before anybody sees it.
    write_through: bool = False

    def describe(self) -> dict[str, str]:
        mode = "live" if self.live else "lossless"
        return {"handler": self.name.handler, "id": self.name.id, "uid": self.uid, "mode": mode}


class CodeVersion(NamedTuple):
    """The code that a worker runs."""

    #: Of its modules and its settings. Another server gets the same for the same code.
    digest: str
    #: The server's run, and how often it has seen a change in libraries that are imported only later.
    run: str
    revision: int

    def is_same_code(self, other: "CodeVersion") -> bool:
        """Revisions of two runs cannot be compared, so between runs the digest decides."""
        return self.digest == other.digest and (self.run != other.run or self.revision == other.revision)

    def __str__(self) -> str:
        return f"{self.digest}.{self.revision}" if self.revision else self.digest


class Unsaved(msgspec.Struct, frozen=True):
    """What is known of frames that a session's snapshot lacks. Stored, as `Identity` is."""

    #: A handler may have seen any `seq` below the first, and a client the answer to any below the second.
    used_below: int = 0
    answered_below: int = 0
    #: The code that answers them. No other may replay them.
    code: CodeVersion | None = None


class Record(NamedTuple):
    """A session as it stood before frame `position`."""

    identity: Identity
    position: int
    skipped: int
    #: The encoded outcomes just before `position` that the client may lack.
    outcomes: list[bytes]
    snapshot: list[bytes]
    #: Rises each time a server takes the session from the store.
    epoch: int = 0
    #: Of one that has ended: its last message, encoded. Only a shared store is given these.
    last: bytes = b""
    #: No frame runs while the store says this, so the snapshot is the latest state even after a crash.
    asleep: bool = False
    unsaved: Unsaved = Unsaved()
    #: How long it is kept once no gateway has it. None leaves that to whichever gateway looks.
    keep_seconds: float | None = None
    #: By digest: those of the snapshot's parts that the store may lack. A record is read without any.
    parts: dict[bytes, bytes] = {}  # noqa: RUF012

    @property
    def stored(self) -> bool:
        """False for the empty record from which a new session starts."""
        return bool(self.snapshot or self.last)


class StoreUsage(NamedTuple):
    #: By space and handler.
    bytes: Counter[tuple[str, str]]
    asleep_by_handler: Counter[str]

    def bytes_by_space(self, handlers: Container[str]) -> Counter[str]:
        used = Counter[str]()
        for (space, handler), size in self.bytes.items():
            if handler in handlers:
                used[space] += size
        return used


class Store(Protocol):
    """Works in the background, and answers through the router's methods for the store."""

    #: Whether it outlasts the server. One that does not is given only the sessions that fall asleep.
    durable: bool
    #: Whether other gateways use it, and so can take a session away.
    shared: bool
    #: Past this time the process has stood still, and must first find out which sessions it still has.
    sure_until: float
    usage: StoreUsage

    def save(self, record: Record) -> None: ...

    def wake(self, uid: str, epoch: int, unsaved: Unsaved, read: bool) -> None:
        """Mark a sleeping session as awake, and with `read` fetch its snapshot."""

    def load(self, uid: str, epoch: int, digests: list[bytes]) -> None:
        """Fetch these parts of its snapshot."""

    def read_parts(self, uid: str, digests: list[bytes], then: Callable[[dict[bytes, bytes]], None]) -> None:
        """As many as it has, before any later change collects them. After a failure there is no answer."""

    def release(self, uid: str, epoch: int) -> None:
        """The session has left this gateway's memory, and its time in the store counts from now."""

    def delete(self, uid: str, epoch: int) -> None: ...

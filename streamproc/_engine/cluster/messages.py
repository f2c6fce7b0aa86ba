"""Messages between gateways. They go through the store, so gateways need not reach each other.

Any message may be lost or come twice. Whoever needs an answer asks again.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from streamproc._engine.exports import ExportQuery, Found
from streamproc._engine.frame_request import FrameReply, FrameRequest
from streamproc._engine.stores.backend import CallQueue, StoreError
from streamproc._engine.stores.table import SessionTable
from streamproc._protocol import wire
from streamproc._router.record import Caller

#: With this much waiting to be sent, viewers on other gateways skip outcomes.
_CROWDED_BYTES = 4 * 2**20


class _GatewayMessage(msgspec.Struct):
    """Two releases meet during an upgrade, so tags never change, and new fields need defaults."""


class ClaimRequest(_GatewayMessage, tag="Want"):
    """A client asks for this stream: to carry it on if `keep`, and else to replace it."""

    ticket: int
    uid: str
    keep: bool
    #: It has the token, so a client that is still attached is its own earlier connection.
    resumes: bool = False


class ClaimRefused(_GatewayMessage, tag="Busy"):
    """The answer to `ClaimRequest` while a client is attached."""

    ticket: int


class SessionTaken(_GatewayMessage, tag="Taken"):
    """One of the recipient's rows is no longer its own."""


class Subscribe(_GatewayMessage, tag="Watch"):
    """Send this session's outcomes for a few seconds more."""

    uid: str
    frames: bool


class Subscribed(_GatewayMessage, tag="Watching"):
    uid: str


class Relayed(_GatewayMessage, tag="Shown"):
    uid: str
    #: Changes when the stream is adopted, which can set its `seq` back.
    sender: int
    message: bytes
    frame: bytes | None = None


class ListRequest(_GatewayMessage, tag="List"):
    ticket: int
    caller: Caller
    handler: str
    search: str
    limit: int
    after: str
    errors: bool = False


class ListReply(_GatewayMessage, tag="Listed"):
    ticket: int
    page: dict[str, Any]


class ExportRequest(_GatewayMessage, tag="Export"):
    ticket: int
    query: ExportQuery


class ExportReply(_GatewayMessage, tag="Exported"):
    ticket: int
    #: None if it is too large.
    found: list[Found] | None


class ForwardedRequest(_GatewayMessage, tag="Request"):
    """For the gateway that has the stream. Each sender's tickets rise."""

    ticket: int
    request: FrameRequest


class ForwardedReply(_GatewayMessage, tag="Reply"):
    ticket: int
    reply: FrameReply | None = None
    partial: wire.PartialResult | None = None


class PendingQuery(_GatewayMessage, tag="Pending?"):
    """Asks which of these requests the recipient is still working on."""

    tickets: list[int]


class PendingReply(_GatewayMessage, tag="Pending"):
    #: By ticket.
    pending: dict[int, bool]


GatewayMessage = (
    ClaimRequest
    | ClaimRefused
    | SessionTaken
    | Subscribe
    | Subscribed
    | Relayed
    | ListRequest
    | ListReply
    | ExportRequest
    | ExportReply
    | ForwardedRequest
    | ForwardedReply
    | PendingQuery
    | PendingReply
)
L = TypeVar("L", bound=GatewayMessage)

_decode_bundle = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_letter = msgspec.msgpack.Decoder(GatewayMessage).decode


class MessageBus:
    def __init__(self, calls: CallQueue[SessionTable]) -> None:
        self._calls = calls
        self._readers: dict[type, Callable[[str, Any], None]] = {}
        self._outgoing: defaultdict[str, list[msgspec.Raw]] = defaultdict(list)
        self._outgoing_bytes = 0
        self._due = self._exchanging = False

    @property
    def congested(self) -> bool:
        return self._outgoing_bytes > _CROWDED_BYTES

    def on(self, kind: type[L], reader: Callable[[str, L], None]) -> None:
        """The reader is given the sender and the message."""
        self._readers[kind] = reader

    def send(self, recipient: str, message: GatewayMessage) -> None:
        self._outgoing[recipient].append(encoded := msgspec.Raw(msgspec.msgpack.encode(message)))
        self._outgoing_bytes += len(encoded)
        self.collect()

    def collect(self) -> None:
        self._due = True
        if not self._exchanging:
            mail = {to: msgspec.msgpack.encode(messages) for to, messages in self._outgoing.items()}
            self._outgoing.clear()
            self._outgoing_bytes, self._due, self._exchanging = 0, False, True
            self._calls.run(lambda table: table.exchange(mail), self._exchanged)

    def _exchanged(self, mail: list[tuple[str, bytes]] | StoreError) -> None:
        self._exchanging = False
        if self._due:
            self.collect()
        for sender, bundle in [] if isinstance(mail, StoreError) else mail:
            for encoded in _decode_bundle(bundle):
                message = None
                with contextlib.suppress(msgspec.ValidationError):  # a newer release's
                    message = _decode_letter(encoded)
                if message is not None:
                    self._readers[type(message)](sender, message)

"""The messages between a client and the server. Users' values stay encoded, as `Raw`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw

from streamproc import errors
from streamproc._protocol.codec import DECODE_ERRORS

NIL = Raw(b"\xc0")

Count = Annotated[int, Meta(ge=0, le=2**53)]
Secret = Annotated[str, Meta(max_length=256)]


class _Message(msgspec.Struct, tag_field="type", omit_defaults=True, gc=False):
    pass


class _Outcome(msgspec.Struct, tag_field="type", omit_defaults=True, gc=False, frozen=True):
    """Frozen, so that any number of readers can share one."""


class Open(_Message, tag="open"):
    options: Raw = NIL
    mode: Literal["lossless", "live"] | None = None
    #: Any small value. Only its bytes are compared.
    nonce: Raw = NIL
    token: Secret | None = None
    ack: Count | None = None
    adopt: bool = False
    #: The epoch of the latest `opened`.
    epoch: Count = 0


class OpenWriteThrough(Open, tag="open_write_through"):
    """The `open` of a client that keeps no frames. Only the gateway's own protocols make one.

    It carries on a write-through session as it is, and with `adopt` it takes over any other.
    """

    #: Whether to open a stream that does not exist.
    create: bool = False
    #: Kept as a new session's nonce, by which a repeat of the request that opened it is known.
    digest: bytes = b""
    #: Whether to name another gateway that has the stream, and not to take the stream from it.
    redirect: bool = False


class Frame(_Message, tag="frame"):
    seq: Count
    data: Raw = NIL
    timeout: Annotated[float, Meta(ge=0)] | None = None
    keep: bool = False
    skipped: Annotated[int, Meta(ge=0, le=2**32)] = 0
    ack: Count = 0
    # These three are for frames sent again after a restart.
    void: bool = False
    dropped: bool = False
    backlog: Count = 0
    traceparent: str = ""


class Cancel(_Message, tag="cancel"):
    seq: Count


class Stop(_Message, tag="stop"):
    seq: Count


class Ping(_Message, tag="ping"):
    ack: Count = 0


class Close(_Message, tag="close"):
    pass


class Abort(_Message, tag="abort"):
    pass


class Detach(_Message, tag="detach"):
    ack: Count = 0


class Detached(_Message, tag="detached"):
    pass


class Opened(_Message, tag="opened"):
    token: str
    uid: str
    next_seq: int
    window: int
    window_bytes: int
    #: None while the session waits for a worker.
    worker: str | None
    max_message_bytes: int | None = None
    durable: int | None = None
    adopted: bool = False
    #: Of an adopted session: the options that it was opened with.
    options: Raw = NIL
    #: Of an adopted session: its state may lack answered frames from this `seq` on.
    missing_from: int | None = None
    #: Rises each time a gateway claims the session. Only with a store that gateways share.
    epoch: int | None = None


class PartialResult(_Message, tag="partial"):
    seq: int
    index: int
    attempt: int
    data: Raw


class Result(_Outcome, tag="result", frozen=True):
    seq: int
    data: Raw
    durable: int | None = None
    backlog: int = 0


class Failure(_Outcome, tag="error", frozen=True):
    code: str
    message: str
    retryable: bool
    seq: int | None = None
    retry_after: float | None = None
    durable: int | None = None


class FrameDropped(_Outcome, tag="dropped", frozen=True):
    seq: int
    durable: int | None = None


class Pong(_Message, tag="pong"):
    pass


class Closed(_Message, tag="closed"):
    data: Raw


# These three go only to viewers.


class SourceFrame(_Message, tag="frame"):
    """The frame whose result or error follows."""

    seq: int
    data: Raw


class Skipped(_Message, tag="skipped"):
    count: int


class StreamOptions(_Message, tag="options"):
    uid: str
    data: Raw


ClientMessage = Open | Frame | Cancel | Stop | Ping | Close | Abort | Detach
Outcome = Result | Failure | FrameDropped
ServerMessage = Opened | PartialResult | Result | Failure | FrameDropped | Pong | Closed | Detached
ViewerMessage = (
    StreamOptions | SourceFrame | PartialResult | Result | Failure | FrameDropped | Skipped | Pong | Closed
)
WithData = StreamOptions | SourceFrame | PartialResult | Result | Closed

T = TypeVar("T")
Reader = Callable[[bytes | bytearray], T]


def reader(kind: Any, refusal: str) -> Reader[Any]:
    """A function that decodes a `kind`, or raises `BadMessage` with `refusal` and the cause."""
    decode = msgspec.msgpack.Decoder(kind).decode

    def read(data: bytes | bytearray) -> Any:
        try:
            return decode(data)
        except DECODE_ERRORS as cause:
            raise errors.BadMessage(f"{refusal}: {str(cause)[:200]}") from None

    return read


encode = msgspec.msgpack.Encoder().encode
from_client: Reader[ClientMessage] = reader(ClientMessage, "not a valid message")
from_server: Reader[ServerMessage] = reader(ServerMessage, "the server sent no valid message")
to_viewer: Reader[ViewerMessage] = reader(ViewerMessage, "the server sent no valid message")


#: A message in two parts, which on the wire are one.
Split = tuple[bytes, memoryview]


def split(frame: Frame) -> Split:
    """The frame's encoding up to its data, and the data, which is not copied."""
    rest = encode(msgspec.structs.replace(frame, data=NIL))
    # The first byte holds the number of fields.
    return bytes([rest[0] + 1]) + rest[1:] + encode("data"), memoryview(frame.data)


def error(code: str, message: str, seq: int | None = None, retry_after: float | None = None) -> Failure:
    retryable = errors.Error._by_code.get(code, errors.Error).retryable
    return Failure(code, message, retryable, seq, retry_after)


def failure(raised: errors.Error, seq: int | None = None) -> Failure:
    return Failure(raised.code, str(raised), raised.retryable, seq, raised.retry_after)


def exception(message: Failure) -> errors.Error:
    raised = errors.Error._by_code.get(message.code, errors.Error)(message.message)
    raised.code, raised.retryable = message.code, message.retryable
    raised.seq, raised.retry_after = message.seq, message.retry_after
    return raised

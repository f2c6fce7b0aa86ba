"""A request and its reply, in no protocol's form. Gateways forward both, so new fields need defaults."""

from collections.abc import Callable
from typing import Literal, Protocol

import msgspec

from streamproc import errors
from streamproc._protocol import wire
from streamproc._router.record import Caller, StreamName


class FrameRequest(msgspec.Struct):
    caller: Caller
    name: StreamName
    #: The encoded frame. None sends no frame, as for a request that only closes.
    data: bytes | None
    #: Whether it opens the stream: it must not exist, it may, or it has to.
    start: Literal["always", "if_absent", "never"] = "never"
    options: bytes = bytes(wire.NIL)
    options_are_text: bool = True
    #: Close the stream, unless the frame fails.
    end: bool = False
    #: None takes the next number.
    seq: int | None = None
    timeout: float | None = None
    partials: bool = False
    #: Whether its protocol has a way to ask for an outcome again.
    repeatable: bool = False
    traceparent: str = ""


class FrameReply(msgspec.Struct):
    #: `Closed` only for a request without a frame. A `Failure` without a `seq` is no frame's outcome.
    outcome: wire.Outcome | wire.Closed
    uid: str = ""
    #: Of the first frame after an adoption: the state may lack answered frames from this `seq` on.
    missing_from: int | None = None
    #: Whether it was refused before its frame went to the session, so that it can safely be sent again.
    refused: bool = False


def refusal(error: errors.Error) -> FrameReply:
    return FrameReply(wire.failure(error), refused=True)


class Requester(Protocol):
    """Whoever waits for a reply. Neither method may call back into the engine."""

    def partial(self, partial: wire.PartialResult) -> None: ...
    def reply(self, reply: FrameReply) -> None: ...


Submit = Callable[[FrameRequest, Requester], None]

"""The file that `streamproc export` writes. A server only ever writes one, since it holds pickles.

Users keep these in their tests, so fields may only be added, with defaults.
"""

from typing import Any

import msgspec

FORMAT, VERSION = "streamproc export", 1


class Fault(msgspec.Struct, frozen=True):
    code: str
    message: str


class ExportedFrame(msgspec.Struct, omit_defaults=True):
    seq: int
    #: Encoded, as is `result`. Empty for a frame that is left out.
    data: bytes
    skipped: int = 0
    backlog: int = 0
    #: Why the frame is left out: "dropped", or the code of its error.
    left_out: str = ""
    #: With none of these, its result was not kept.
    result: bytes | None = None
    fault: Fault | None = None
    unanswered: bool = False
    #: Whether its client asked for it to finish early.
    stopped: bool = False
    #: Whether the state had just been restored, as after a sleep or a crash.
    restored: bool = False


class ExportedSegment(msgspec.Struct, omit_defaults=True):
    """A snapshot of one session, and the frames that came after it."""

    uid: str
    options: bytes
    options_are_text: bool
    live: bool
    #: The version of the handler that answered the frames.
    version: str
    #: The state before frame `position`, whole or as a `manifest`. Empty if `open` failed.
    snapshot: list[bytes]
    position: int
    skipped: int
    frames: list[ExportedFrame]
    #: The fault that ended the session, and whether its client had closed it by then.
    end: Fault | None = None
    closing: bool = False

    def follows(self, earlier: "ExportedSegment") -> bool:
        ends_at = earlier.position + len(earlier.frames)
        return (self.uid, self.live, self.position) == (
            earlier.uid,
            earlier.live,
            ends_at,
        ) and not earlier.end


class ExportHeader(msgspec.Struct):
    format: str
    version: int


class Export(ExportHeader):
    handler: str
    stream_id: str
    #: In Unix seconds.
    time: float
    #: Those that the server was given for the handler. The ones that look secret are only named.
    settings: dict[str, Any]
    withheld_settings: list[str]
    #: Oldest first. There may be gaps between them, and more than one session.
    segments: list[ExportedSegment]
    #: By digest, the parts of their snapshots.
    parts: dict[bytes, bytes]
    #: What the server could not put in, in words.
    omissions: list[str] = []

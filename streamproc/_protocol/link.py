"""The messages between the router and a worker. Both ends are always the same release.

A `key` names one assignment of a session to a worker. A session that moves or rolls back gets a new key,
so whatever is still in flight under the old one is ignored by both ends.
"""

import functools
import zlib
from typing import Annotated, Any, Literal

import msgspec

#: The `seq` that stands for opening or restoring a stream.
OPENING = -1
#: The `key` that stands for the streams of a shared batch.
SEVERAL = 0
#: A step that may have caused this many crashes runs with nothing beside it.
QUARANTINE_CRASHES = 2
#: The kinds of `Step`. A turn is a stream's code on the worker's loop. The last three are on threads.
IDLE, TURN, BATCH, DECODE, THREAD, SNAPSHOT = range(6)
#: The kinds that other streams wait for.
BLOCKING = (TURN, BATCH)
#: Where a frame's time goes. A worker measures all but the first, which is whatever remains.
STAGES = ("queue", "decode", "process", "batch_wait", "model", "snapshot")


@functools.cache
def method_number(name: str) -> int:
    """A batched method's name, as a number that fits in the activity table."""
    return zlib.crc32(name.encode()) + 1


class Module(msgspec.Struct, frozen=True, array_like=True):
    """One module that a worker has imported."""

    path: str
    digest: str
    #: Of the user's own code, which is pinned. An installed library's is only compared.
    source: bytes | None = None


class Handover(msgspec.Struct, frozen=True):
    """What a worker that replaces another must be able to take over, or else it does not start."""

    #: Its even share of the handler's streams.
    streams: int
    #: The commands that recover one real stream, and then release it. Empty if there is none.
    trial: list["Command"]


class Spec(msgspec.Struct, frozen=True):
    """All that a worker needs to start."""

    name: str
    #: A registered name, `package.module:Class` or `path/file.py:Class`; in-process, also a class.
    target: Any
    settings: dict[str, Any] = {}
    device: str = "cpu"
    #: Its share of the cores; None for all of them.
    threads: int | None = None
    max_depth: int = 64
    max_elements: int = 2**20
    max_result_bytes: int = 2**27
    max_call_seconds: float | None = None
    frozen_seconds: float = 10.0
    handover: Handover | None = None
    #: By name, the modules of the code that was deployed. The worker reports each as it now finds it.
    modules: dict[str, Module] = {}
    #: Whether it imports their `source`, in place of what is on disk.
    pinned: bool = False
    #: Whether libraries count towards its version. The machines that share a store may have different builds.
    version_libraries: bool = True


Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BYTES",
]  # fmt: skip
#: By a tensor's name: its KServe datatype and its shape, in which -1 is any length.
Signature = dict[str, tuple[Datatype, list[Annotated[int, msgspec.Meta(ge=-1)]]]]


class Traits(msgspec.Struct, frozen=True):
    """What the router needs to know of a handler that it never imports."""

    window: int
    max_streams: int | None
    lossless: bool
    recoverable: bool
    sleep_seconds: float = 60.0
    keep_seconds: float | None = None
    kserve_inputs: Signature | None = None
    kserve_outputs: Signature | None = None
    expected_load: float = 0.0


class Step(msgspec.Struct, frozen=True):
    """What one thread of a worker is running."""

    kind: int
    key: int
    #: For a batch of `SEVERAL` streams, how many they are.
    seq: int
    #: For at least how long it has run, and for how long it has sent no partial.
    seconds: float = 0.0
    silent_seconds: float = 0.0
    #: Of a batch: the `method_number` of its method.
    method: int = 0


class Activity(msgspec.Struct, frozen=True):
    """A worker as seen from outside."""

    steps: list[Step] = []
    #: For how long it has been stopped, or has stood still in nothing that could be a model call.
    frozen_seconds: float = 0.0
    #: For how long its loop has stood still outside the handler's code, as when a thread keeps the GIL.
    stalled_seconds: float = 0.0
    #: Whether it has used the processor since the last look.
    computing: bool = True
    #: Where each thread is, if that was asked for.
    stacks: str = ""


class Sample(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Marks a frame that is to be timed. The worker gives it back with the times."""

    #: When the frame arrived, by the router's clock.
    received: float
    #: How many frames it stands for in the statistics. 0 if it is timed only for its trace.
    weight: int
    traced: bool = False
    #: The caller's W3C trace context.
    traceparent: str = ""


class Interval(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A traced frame's time in one stage, by the worker's clock."""

    stage: str
    start: float
    end: float
    #: Of a batched call.
    method: str = ""
    batch_size: int = 0


class _LinkMessage(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class OpenStream(_LinkMessage):
    key: int
    stream_id: str
    uid: str
    options: bytes
    #: The options came from a URL, so their values are text.
    options_are_text: bool
    live: bool
    #: The pieces to restore from; none for a new stream.
    snapshot: list[bytes]
    position: int
    skipped: int
    #: Take a snapshot on reaching this position: the end of the replay.
    save_at: int
    #: How many crashes this step may have caused. Frames and `CloseStream` have the same.
    crashes: int
    #: Whose API key, for fair shares.
    space: str = ""
    #: Take a snapshot with every outcome.
    write_through: bool = False
    #: Send the results of replayed frames too, so that they can be compared.
    answer_replays: bool = False
    #: The digests of the parts that the router has. None asks for every snapshot whole.
    known_parts: list[bytes] | None = None


class RunFrame(_LinkMessage):
    key: int
    seq: int
    data: memoryview
    skipped: int
    keep: bool
    #: An error code, or "dropped": do not run the frame, only answer it with this in its turn.
    abort: str
    #: In a replay, what the frame saw the first time; else None.
    backlog: int | None
    crashes: int
    sample: Sample | None = None
    #: Set by a link that lends `data` from shared memory: the loan's number, an offset and a length.
    loan: tuple[int, int, int] | None = None


class CloseStream(_LinkMessage):
    key: int
    seq: int
    crashes: int


class CancelFrame(_LinkMessage):
    key: int
    seq: int
    code: str
    #: The router has stopped waiting, and has given the client this outcome.
    answered: bool = False


class StopFrame(_LinkMessage):
    """Ask the handler to finish the frame now."""

    key: int
    seq: int


class SaveAndRelease(_LinkMessage):
    """Finish the current frame, and any replay up to `position`. Then save, and let the stream go."""

    key: int
    position: int


class Release(_LinkMessage):
    """Let the stream go at once."""

    key: int


class ChangeMode(_LinkMessage):
    """For the adopter of a stream that cannot be moved."""

    key: int
    live: bool


class Proceed(_LinkMessage):
    """The snapshot that the stream waits for holds its results back no longer."""

    key: int


class LimitFiles(_LinkMessage):
    """Files get this many seconds of work a second, all together."""

    #: None lifts the limit.
    rate: float | None


class CodeDigests(msgspec.Struct, frozen=True):
    #: Of the modules that importing the handler brought in. Those that come later are compared one by one.
    imported: str = ""
    #: Of those, the rest of the user's own modules, and the settings: all that another server can compare.
    whole: str = ""


class WorkerReady(_LinkMessage):
    pid: int
    traits: Traits
    digests: CodeDigests = CodeDigests()
    modules: dict[str, Module] = {}


class ModulesImported(_LinkMessage):
    """Those that the handler has imported since the worker was ready."""

    modules: dict[str, Module]


class StartFailed(_LinkMessage):
    message: str
    trace: str


class StreamOpened(_LinkMessage):
    key: int
    real_time: bool = False


class FramePartial(_LinkMessage):
    key: int
    seq: int
    index: int
    data: bytes


class FrameDone(_LinkMessage):
    key: int
    seq: int
    data: bytes
    backlog: int
    checkpoint: bool


class FrameFailed(_LinkMessage):
    key: int
    seq: int
    code: str
    message: str = ""
    trace: str = ""
    #: The state may have been touched, so the worker has let the stream go.
    spoiled: bool = False
    backlog: int = 0
    out_of_memory: bool = False


class FrameTimed(_LinkMessage):
    key: int
    seq: int
    sample: Sample
    #: The error's code, or "" for a result.
    code: str
    #: By stage.
    seconds: dict[str, float]
    intervals: list[Interval]
    #: By the worker's clock.
    ended: float


class SnapshotPiece(_LinkMessage):
    """Some of a snapshot, or a new part of one. It counts only once `SnapshotTaken` follows."""

    key: int
    data: bytes
    #: Of a part.
    digest: bytes = b""


class SnapshotTaken(_LinkMessage):
    """The pieces so far are the state before frame `position`.

    It shares a report with the outcome of the frame before that one, so the router has both or neither.
    """

    key: int
    position: int
    skipped: int
    #: The stream runs no further frame until it gets `Proceed`.
    waits: bool = False
    #: Of a snapshot in parts: their list.
    manifest: bytes = b""


class StreamClosed(_LinkMessage):
    key: int
    data: bytes


class StreamLost(_LinkMessage):
    """The stream cannot go on: `open`, `close`, a snapshot or a restore failed."""

    key: int
    code: str
    message: str
    trace: str
    out_of_memory: bool = False


class SaveFailed(_LinkMessage):
    """The answer to `SaveAndRelease` if no snapshot could be taken. The stream is still on the worker."""

    key: int
    cause: StreamLost


class Released(_LinkMessage):
    """The last event of every assignment: the state has been released."""

    key: int


class StateInUse(_LinkMessage):
    """A thread is still using the state, for a frame that the router has answered."""

    key: int


class BatchRan(_LinkMessage):
    method: str
    size: int
    seconds: float
    #: How long the oldest item waited.
    waited: float


class StreamUsage(msgspec.Struct, array_like=True, gc=False):
    #: `SEVERAL` stands for all those that have ended.
    key: int
    real_time: bool
    #: For how long it was measured, and the seconds of work done for it, of which some were optional.
    seconds: float
    work: float
    optional: float


class Usage(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where a worker's time went, in seconds for each second."""

    #: The loop's time outside model calls and waits.
    python: float = 0.0
    #: Model calls on the loop, and on threads.
    foreground: float = 0.0
    background: float = 0.0
    #: Whether those calls kept the processor busy. Otherwise they waited for a device.
    model_on_cpu: bool = False
    #: The share of their time that the same items would have taken in full batches.
    in_full_batches: float = 1.0
    #: Processor time of decoding, snapshots and `run_in_thread`, and of the whole process.
    threads: float = 0.0
    cpu: float = 0.0


class UsageMeasured(_LinkMessage):
    usage: Usage
    streams: list[StreamUsage]


Command = (
    OpenStream
    | RunFrame
    | CloseStream
    | CancelFrame
    | StopFrame
    | SaveAndRelease
    | Release
    | Proceed
    | ChangeMode
    | LimitFiles
)
StreamEvent = (
    StreamOpened
    | FramePartial
    | FrameDone
    | FrameFailed
    | FrameTimed
    | SnapshotPiece
    | SnapshotTaken
    | StreamClosed
    | StreamLost
    | SaveFailed
    | Released
    | StateInUse
)
Event = StreamEvent | WorkerReady | ModulesImported | StartFailed | BatchRan | UsageMeasured


class WorkerReport(msgspec.Struct, array_like=True, gc=False):
    """One message from a worker. It arrives whole or not at all."""

    events: list[Event]
    cpu_seconds: float
    #: The loans that the worker no longer reads.
    returned: list[int] = []


encode = msgspec.msgpack.Encoder().encode
decode_spec = msgspec.msgpack.Decoder(Spec).decode
decode_commands = msgspec.msgpack.Decoder(list[Command]).decode
decode_report = msgspec.msgpack.Decoder(WorkerReport).decode

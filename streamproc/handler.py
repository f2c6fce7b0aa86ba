"""What a handler's author sees: `Handler`, `Stream` and `batched`."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, overload

from streamproc import _pickles
from streamproc._calls import Batched, Item, Output, ThreadCall

__all__ = ["Handler", "Stream", "batched"]


class Handler:
    """A model and what to do with each frame of one stream. Only `process` is required."""

    #: Frames that a client may have without an outcome.
    window: int = 64
    #: Streams per worker; None leaves it to the server's limit.
    max_streams: int | None = None
    #: The share of a worker that is reserved for a new real-time stream, until its own has been measured.
    expected_load: float = 0.0
    #: A snapshot is taken once the log has grown by this many frames, bytes or seconds of model time.
    #: Lower means shorter replays and more time spent saving.
    snapshot_frames: int = 256
    snapshot_bytes: int = 2 * 2**20
    snapshot_seconds: float = 1.0
    #: After this long without a frame, a stream's state goes to the store and is released.
    sleep_seconds: float = 60.0
    #: How long a stream is kept once its client has gone; None leaves it to --detached-seconds.
    keep_seconds: float | None = None
    #: True refuses live mode.
    lossless: bool = False
    #: False takes no snapshots: a crash or an exception then loses the session.
    recoverable: bool = True
    #: For Triton's clients: each tensor's datatype and shape, as in `{"INPUT": ("FP32", [-1, 256])}`.
    kserve_inputs: Mapping[str, tuple[str, Sequence[int]]] | None = None
    kserve_outputs: Mapping[str, tuple[str, Sequence[int]]] | None = None

    def __init__(self, device: str = "cpu") -> None:
        """Load the model, once per worker. Further keyword arguments are the handler's settings."""

    def open(self, *args: Any, **options: Any) -> Any:
        """Return a new stream's state. An override's keyword arguments are the client's options."""

    def decode(self, data: Any) -> Any:
        """Turn a frame's data into what `process` takes. Stateless; runs ahead, on a thread pool."""
        return data

    async def process(self, stream: Stream, frame: Any) -> Any:
        """Apply one frame to `stream.state` and return its result."""
        raise NotImplementedError

    async def close(self, stream: Stream) -> Any:
        """Return the stream's final result."""

    def is_real_time(self, stream: Stream) -> bool:
        """Whether the stream has to keep up with a clock. Asked after `open`, and after each frame."""
        return stream.live

    def release(self, state: Any) -> None:
        """Free what a state holds. Runs once for each state that was opened or restored."""

    def snapshot(self, state: Any) -> Any:
        """Return a picklable value from which `restore` can rebuild the state."""
        return _pickles.dumps(self, state)

    def restore(self, snapshot: Any) -> Any:
        """Return the state that `snapshot` saved."""
        return _pickles.loads(self, snapshot)


class Stream:
    """One stream, as `process` and `close` see it."""

    __slots__ = (
        "_checkpoint",
        "_emit",
        "_optional",
        "_stopping",
        "backlog",
        "id",
        "input",
        "live",
        "seq",
        "skipped",
        "state",
        "uid",
    )

    def __init__(self, id: str, uid: str, emit: Callable[[Any], None], live: bool = False) -> None:
        #: The name that the client chose.
        self.id = id
        #: Unique to this session, and not secret.
        self.uid = uid
        #: Whether the session is in live mode, where a backlog means that it has fallen behind.
        self.live = live
        self.seq = 0
        self.state: Any = None
        #: In a chain: this frame as the first stage's `decode` made it.
        self.input: Any = None
        #: Frames dropped since the last one.
        self.skipped = 0
        #: Frames waiting behind this one.
        self.backlog = 0
        self._emit, self._stopping = emit, False
        self._checkpoint = self._optional = False

    @property
    def stopping(self) -> bool:
        """Whether the client has asked for this frame to finish now. What `process` returns is still kept."""
        return self._stopping

    @property
    def seed(self) -> int:
        """A 32-bit seed for this frame's randomness, the same in a replay."""
        digest = hashlib.blake2s(f"{self.uid}/{self.seq}".encode(), digest_size=4).digest()
        return int.from_bytes(digest)

    def emit(self, data: Any) -> None:
        """Send a partial output of this frame."""
        self._emit(data)

    def checkpoint(self) -> None:
        """Save a snapshot together with this frame's result."""
        self._checkpoint = True

    @contextlib.contextmanager
    def optional(self) -> Iterator[None]:
        """Mark batched calls that the handler leaves out when it is busy, so that they refuse no stream."""
        before, self._optional = self._optional, True
        try:
            yield
        finally:
            self._optional = before

    def run_in_thread(self, fn: Callable[..., Output], *args: Any) -> Awaitable[Output]:
        """Run slow work that is not a model call, without holding up the other streams."""
        return ThreadCall(fn, args)


_Method = Callable[[Any, list[Item]], Sequence[Output]]


@overload
def batched(fn: _Method[Item, Output], /) -> Batched[Item, Output]: ...
@overload
def batched(
    *,
    max_size: int = 64,
    max_wait: float = 0.0,
    key: Callable[[Any], Hashable] | None = None,
    background: bool = False,
) -> Callable[[_Method[Item, Output]], Batched[Item, Output]]: ...
def batched(
    fn: Any = None,
    /,
    *,
    max_size: int = 64,
    max_wait: float = 0.0,
    key: Callable[[Any], Hashable] | None = None,
    background: bool = False,
) -> Any:
    """Merge every stream's `await` of this method into one call: a list in, as many outputs back.

    `max_size` counts items. `max_wait` is the longest, in seconds, that the first item waits for the
    batch to fill. Items for which `key` gives different values never share a batch.
    With `background`, the method runs on a thread of its own while other streams' code goes on.
    """

    def decorate(fn: Any) -> Batched[Any, Any]:
        return Batched(fn, max_size, max_wait, key, background)

    return decorate if fn is None else decorate(fn)

"""The server's bounds. Each field is a flag of `streamproc serve`."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from streamproc.errors import SetupError

MIB = 2**20


def _limit(default: float | None, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Limits:
    max_streams: int = _limit(4096, "streams per worker, for a handler that sets no limit of its own")
    max_load: float = _limit(0.75, "the share of a worker that real-time streams may need; inf refuses none")
    max_connections: int = _limit(16384, "sockets open at once")
    max_message_bytes: int = _limit(32 * MIB, "the size of one message from a client")
    max_body_bytes: int = _limit(2048 * MIB, "the size of an HTTP request's body")
    max_depth: int = _limit(64, "the nesting of a frame's data or a stream's options")
    max_elements: int = _limit(2**20, "list items, map keys and map values in a frame's data")
    window_bytes: int = _limit(64 * MIB, "a stream's frame bytes without an outcome")
    max_result_bytes: int = _limit(128 * MIB, "the size of one result or partial")
    max_unread_bytes: int = _limit(256 * MIB, "results held for a client that does not read them")
    max_log_bytes: int = _limit(8192 * MIB, "all logs, snapshots and kept results, shared among the keys")
    max_history_bytes: int = _limit(
        256 * MIB, "frames that are kept for `streamproc export` after their log has let them go; 0 for none"
    )
    max_fatal_frames: int = _limit(
        3, "frames of one stream that may kill or hang a worker before it is ended"
    )
    max_ended: int = _limit(10_000, "ended sessions whose last answers are kept for a resume")
    max_state_bytes: int = _limit(16384 * MIB, "the sessions in the store, shared among the keys")
    detached_seconds: float = _limit(
        86400.0, "how long a session without a client is kept, unless its handler sets keep_seconds"
    )
    idle_seconds: float = _limit(600.0, "how long a connection may send no frame; its session is kept")
    open_seconds: float = _limit(10.0, "how long a new connection may take to send a request, or `open`")
    body_seconds: float = _limit(3600.0, "how long an HTTP request's body may take to arrive")
    keepalive_seconds: float = _limit(20.0, "silence after which a client is pinged, and then cut")
    start_seconds: float = _limit(1800.0, "how long a worker may take to load its handler")
    shutdown_seconds: float = _limit(30.0, "how long SIGTERM waits for accepted frames")
    drain_seconds: float = _limit(30.0, "how long a drain waits for a stream's current frame")
    frozen_seconds: float = _limit(10.0, "how long a worker may be frozen before it is replaced")
    abandoned_seconds: float = _limit(
        30.0, "how long work that nobody waits for may run on before its worker is replaced"
    )
    hung_seconds: float = _limit(
        20.0, "the least time that streams wait behind an unusually long call before it counts as hung"
    )
    max_call_seconds: float | None = _limit(
        None, "how long a model call, a decode, a snapshot or the code between two awaits may run"
    )
    max_thread_seconds: float | None = _limit(None, "how long a call of run_in_thread may run")

    def __post_init__(self) -> None:
        if 1 < self.max_load < math.inf:
            raise SetupError(f"--max-load is a share of 1 at most, or inf, not {self.max_load:g}")
        for limit in fields(self):
            value = getattr(self, limit.name)
            if value is not None and not value > 0 and (limit.name, value) != ("max_history_bytes", 0):
                raise SetupError(f"--{limit.name.replace('_', '-')} must be above 0, not {value}")

"""What streams' logs have let go of, kept a little longer: for an export, and for a roll to try new code on.

A stream's own log will not do, since each snapshot empties it, and one follows every failure.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from streamproc._protocol import manifest
from streamproc._router.record import Identity, StreamName
from streamproc._router.segment import Segment
from streamproc._router.stream_stats import StreamStats

KEEP_SECONDS = 900.0
#: A stream's older segments go once the newer ones have this many frames, or all together this size.
_RECENT_FRAMES, _RECENT_BYTES = 64, 4 * 2**20
#: Of the memory, recent frames get this share, and so do the results in the logs. The rest is for failures.
_SHARE = 1 / 8
#: A large snapshot is read from the store for a stream's failures of one kind at most this often.
_READ_SECONDS = 60.0
#: How many of an API key's failed streams stay in the list.
_LISTED = 1000
#: A small run takes several times the memory that it is counted for, so their number has a limit too.
_MOST_RUNS = 1024

#: A stream, and the code of a fault, or "" for its latest frames.
_Key = tuple[StreamName, str]


@dataclass(eq=False, slots=True)
class _Run:
    """Segments that follow each other."""

    segments: deque[Segment] = field(default_factory=deque)
    frames: int = 0
    size: int = 0
    expires: float = 0.0

    def extend(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.frames, self.size = self.frames + len(segment.entries), self.size + segment.size
        while (oldest := self.segments[0]) is not segment and (
            self.frames - len(oldest.entries) >= _RECENT_FRAMES or self.size > _RECENT_BYTES
        ):
            self.segments.popleft()
            self.frames, self.size = self.frames - len(oldest.entries), self.size - oldest.size


class _RunsBySpace:
    """Past the limit, the API key that has the most loses its oldest."""

    def __init__(self, limit: float) -> None:
        self.size, self._count, self.limit = 0, 0, limit
        self._by_space: dict[str, dict[_Key, _Run]] = {}
        self._bytes: Counter[str] = Counter()

    def items(self) -> Iterator[tuple[_Key, _Run]]:
        return (item for runs in self._by_space.values() for item in runs.items())

    def get(self, key: _Key) -> _Run | None:
        return self._by_space.get(key[0].space, {}).get(key)

    def put(self, key: _Key, run: _Run) -> None:
        self.pop(key)
        if run.size > self.limit:
            return
        self._by_space.setdefault(space := key[0].space, {})[key] = run
        self._bytes[space] += run.size
        self.size += run.size
        self._count += 1
        while self.size > self.limit or self._count > _MOST_RUNS:
            self.pop(next(iter(self._by_space[max(self._bytes, key=self._bytes.__getitem__)])))

    def pop(self, key: _Key) -> _Run | None:
        if (run := self._by_space.get(key[0].space, {}).pop(key, None)) is not None:
            self._bytes[key[0].space] -= run.size
            self.size, self._count = self.size - run.size, self._count - 1
        return run

    def expire(self, now: float) -> None:
        for key in [key for key, run in self.items() if now > run.expires]:
            self.pop(key)


@dataclass(slots=True)
class FailedStream:
    """What the list of streams says of one that has lately failed, once its session has left memory."""

    identity: Identity
    stats: StreamStats
    ended: bool
    expires: float

    def describe(self, now: float) -> dict[str, Any]:
        away = {"state": "failed" if self.ended else "asleep", "worker": None, "attached": False}
        return (
            self.identity.describe() | away | self.stats.read(now) | {"rate": 0.0, "lag": 0.0, "viewers": 0}
        )


class History:
    def __init__(self, limit: int, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._recent, self._failures = (
            _RunsBySpace(limit * _SHARE),
            _RunsBySpace(limit * (1 - 2 * _SHARE)),
        )
        #: By space, oldest first.
        self._failed: defaultdict[str, dict[StreamName, FailedStream]] = defaultdict(dict)
        self.weigh_results([])

    @property
    def size(self) -> int:
        return self._recent.size + self._failures.size + self._result_bytes

    @property
    def failed(self) -> dict[StreamName, FailedStream]:
        return {name: each for streams in self._failed.values() for name, each in streams.items()}

    def weigh_results(self, sizes: list[int]) -> None:
        """Take the bytes of results in each stream's log, and set how many one may keep from now on."""
        self._result_bytes = sum(sizes)
        self.result_allowance = min(_RECENT_BYTES, self._recent.limit / max(1, len(sizes)))

    def add(self, segment: Segment, stats: StreamStats, keep_seconds: float) -> list[bytes]:
        """Returns the parts of its snapshot that should be read from the store, for `add_parts`."""
        name = segment.identity.name
        if not (segment.entries or segment.end):
            return []
        run = self._recent.pop((name, ""))
        run = run if run is not None and segment.follows(run.segments[-1]) else _Run()
        run.extend(segment)
        run.expires = self._clock() + min(KEEP_SECONDS, keep_seconds)
        self._recent.put((name, ""), run)
        # The latest of each kind is kept, so that a flood of bad frames does not displace a crash.
        codes = segment.faults if stats.has_failed else set()
        missing = manifest.missing(segment.snapshot, segment.parts) if codes else []
        codes -= {code for code in codes if missing and self._has_lately(segment, code, run.expires)}
        for code in codes:
            self._failures.put((name, code), _Run(run.segments.copy(), run.frames, run.size, run.expires))
        fits = codes and run.size + sum(manifest.sizes(segment.snapshot).values()) <= self._failures.limit
        return missing if fits else []

    def _has_lately(self, segment: Segment, code: str, expires: float) -> bool:
        kept = self._failures.get((segment.identity.name, code))
        if kept is None or segment.end or kept.segments[-1].identity.uid != segment.identity.uid:
            return False
        return kept.expires > expires - _READ_SECONDS

    def add_parts(self, segment: Segment, parts: dict[bytes, bytes]) -> None:
        whole = replace(segment, parts=segment.parts | parts)
        for key in [(segment.identity.name, code) for code in segment.faults]:
            if (run := self._failures.get(key)) is not None and run.segments[-1] is segment:
                self._failures.pop(key)
                run.segments[-1], run.size = whole, run.size + sum(map(len, parts.values()))
                self._failures.put(key, run)

    def leave(self, identity: Identity, stats: StreamStats, keep_seconds: float, ended: bool) -> None:
        """A session has left memory. Of one that has ended, nothing is kept but its failures."""
        name, failed = identity.name, self._failed[identity.name.space]
        if ended:
            self._recent.pop((name, ""))
        if stats.has_failed:
            failed.pop(name, None)
            expires = self._clock() + min(KEEP_SECONDS, keep_seconds)
            failed[name] = FailedStream(replace(identity, options=b""), stats, ended, expires)
            if len(failed) > _LISTED:
                del failed[next(iter(failed))]
        elif name in failed and failed[name].identity.uid == identity.uid:
            failed[name].ended = ended

    def segments(self, wanted: Callable[[StreamName], bool]) -> list[Segment]:
        """Those that led to failures come first. Each is there once."""
        runs = [run for (name, _), run in (*self._failures.items(), *self._recent.items()) if wanted(name)]
        return list(dict.fromkeys(segment for run in runs for segment in run.segments))

    def latest_with_results(self, handler: str) -> Segment | None:
        runs = [run for (name, _), run in self._recent.items() if name.handler == handler]
        newest_first = sorted(runs, key=lambda run: run.expires, reverse=True)
        return next(
            (each for run in newest_first for each in reversed(run.segments) if each.has_results), None
        )

    def expire(self) -> None:
        self._recent.expire(now := self._clock())
        self._failures.expire(now)
        for name in [name for name, each in self.failed.items() if now > each.expires]:
            del self._failed[name.space][name]

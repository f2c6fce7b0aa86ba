"""The reasons to refuse an `open`. Each check raises its refusal, and changes no session."""

import logging
import math
import secrets
from collections.abc import Callable

from streamproc import errors
from streamproc._protocol import link, wire
from streamproc._router.limits import Limits
from streamproc._router.log_quota import LogQuota, is_over_quota
from streamproc._router.placement import WorkerPool
from streamproc._router.record import Caller, Identity, Store, StreamName
from streamproc._router.registry import Registry
from streamproc._router.sleep import IdleSearch

logger = logging.getLogger("streamproc")

MAX_ID_LENGTH = 256
_MAX_NONCE_BYTES = 256
_MAX_OPTIONS_BYTES = 2**20
#: Load changes more slowly than places come free, and each try of a refused stream costs a little.
_RETRY_FOR_LOAD_SECONDS = 5.0
_WARN_EVERY_SECONDS = 60.0
_KEEP_PLACE_SECONDS = 2.0
NO_SESSION = "the server has no session for this token: it ended, expired or was replaced"


def retry_after(seconds: float, error: errors.Error) -> errors.Error:
    error.retry_after = seconds
    return error


def busy(name: StreamName) -> errors.Error:
    return errors.StreamBusy(f"another client is attached to the stream {name.id!r}")


def in_use(name: StreamName) -> errors.Error:
    error = errors.StreamBusy(f"the stream {name.id!r} is in use; close it before you start it again")
    error.retryable = False
    return error


def unknown_stream(name: StreamName) -> errors.Error:
    return errors.UnknownStream(f"{name.handler!r} has no stream {name.id[:256]!r} for this key")


def check_handler(pools: dict[str, WorkerPool], name: str, stopping: bool) -> WorkerPool:
    if (pool := pools.get(name)) is None:
        raise errors.UnknownHandler(f"no handler {name[:100]!r}; this server has: {', '.join(pools)}")
    if stopping:
        raise errors.ShuttingDown("the server is stopping")
    return pool


def check_pool(pools: dict[str, WorkerPool], name: str, stopping: bool) -> tuple[WorkerPool, link.Traits]:
    pool = check_handler(pools, name, stopping)
    if pool.broken:
        raise errors.Unavailable(f"no worker for {name!r} can start: {pool.start_error}")
    if pool.traits is None:
        raise retry_after(0.1, errors.Unavailable(f"the handler {name!r} is still starting"))
    return pool, pool.traits


def check_request(name: StreamName, request: wire.Open, traits: link.Traits) -> None:
    if not 0 < len(name.id) <= MAX_ID_LENGTH:
        raise errors.BadMessage(f"a stream ID has 1 to {MAX_ID_LENGTH} characters, not {len(name.id)}")
    if len(request.nonce) > _MAX_NONCE_BYTES:
        raise errors.BadMessage(f"the nonce has {len(request.nonce)} bytes; the limit is {_MAX_NONCE_BYTES}")
    if len(request.options) > _MAX_OPTIONS_BYTES:
        raise errors.TooLarge(
            f"the options have {len(request.options)} bytes; the limit is {_MAX_OPTIONS_BYTES}"
        )
    if request.mode == "live" and traits.lossless:
        raise errors.BadOptions(f"the handler {name.handler!r} needs every frame, so it refuses live mode")


class Admission:
    """The checks of an `open`. They can be made before the store is asked for the stream."""

    def __init__(
        self,
        limits: Limits,
        pools: dict[str, WorkerPool],
        registry: Registry,
        store: Store,
        idle: IdleSearch,
        clock: Callable[[], float],
        is_stopping: Callable[[], bool],
        new_uid: Callable[[], str],
    ) -> None:
        self.logs = LogQuota(limits)
        self._limits, self._pools, self._registry = limits, pools, registry
        self._store, self._idle, self._clock = store, idle, clock
        #: Until when each stream that has just ended may open again whatever the load, oldest first.
        self._places: dict[StreamName, float] = {}
        self._warned_at: dict[str, float] = {}
        self._is_stopping, self._new_uid = is_stopping, new_uid

    def check_caller(self, caller: Caller, name: StreamName) -> None:
        if caller.read_only:
            raise errors.Unauthorized("this key is read-only: it may watch streams, and open none")
        check_pool(self._pools, name.handler, self._is_stopping())

    def new_identity(
        self, caller: Caller, name: StreamName, request: wire.Open, options_are_text: bool
    ) -> Identity:
        """Raises a refusal if the request is wrong, or there is no room."""
        _, traits = check_pool(self._pools, name.handler, self._is_stopping())
        check_request(name, request, traits)
        self.check_room(caller, name)
        present = self._registry.named(name)
        if request.mode == "live" and not (
            present in self._registry.awake[name.handler] and present.load.real_time
        ):
            self.check_load(name)
        return Identity(
            name=name,
            uid=self._new_uid(),
            token=secrets.token_urlsafe(24),
            nonce=(request.digest if isinstance(request, wire.OpenWriteThrough) else b"")
            or bytes(request.nonce),
            live=request.mode == "live",
            options=bytes(request.options),
            options_are_text=options_are_text,
            window=traits.window,
            write_through=isinstance(request, wire.OpenWriteThrough),
        )

    def recoverable(self, handler: str) -> bool:
        return (traits := self._pools[handler].traits) is None or traits.recoverable

    def check_free(self, name: StreamName) -> None:
        if (current := self._registry.named(name)) is not None and current.attached:
            raise busy(name)

    def check_join(self, name: StreamName, request: wire.OpenWriteThrough) -> None:
        """For a stream that the request cannot carry on as it is."""
        exists = (current := self._registry.named(name)) is not None and current.adoptable
        if exists and not request.adopt:
            raise in_use(name)
        if not (exists or request.create):
            raise unknown_stream(name)

    def check_room(self, caller: Caller, name: StreamName, resumes: bool = False) -> None:
        """A session that `resumes` is not refused a place on a worker. If need be, it waits for one."""
        registry, pool = self._registry, self._pools[name.handler]
        awake, present = registry.awake[pool.name], registry.named(name)
        if not (resumes or present in awake or self._idle.has_room(pool, awake)):
            full = f"{pool.name!r} is at its limit of {pool.max_streams} streams per worker"
        elif present is not None:
            return  # it takes that one's place
        elif caller.max_streams is not None and registry.streams_by_space[name.space] >= caller.max_streams:
            full = f"this key is at its limit of {caller.max_streams} streams"
        elif registry.streams_by_space.total() >= self._most_connected:
            full = f"{self._most_connected} streams are connected, awake or asleep (--max-connections)"
        elif self.logs.are_full_for(name.space):
            full = f"the logs hold {self.logs.total} bytes; the limit is {self._limits.max_log_bytes}"
        else:
            return
        raise retry_after(1.0, errors.Overloaded(full))

    def keep_place(self, name: StreamName) -> None:
        """A real-time stream has ended. Its client may be about to reopen it, as with other options."""
        places, now = self._places, self._clock()
        places.pop(name, None)
        places[name] = now + _KEEP_PLACE_SECONDS
        while places[oldest := next(iter(places))] < now:
            del places[oldest]

    def check_load(self, name: StreamName) -> None:
        """Refuse one more real-time stream, if it would leave the others too little time."""
        pool = self._pools[name.handler]
        expected, limit, loads = pool.expected_load, self._limits.max_load, [slot.load for slot in pool.slots]
        if limit == math.inf or self._clock() < self._places.get(name, -math.inf):
            return
        # Those without a worker, as after a crash, will need theirs again.
        waiting = [load for each in pool.waiting if (load := self._registry[each].load).real_time]
        streams = sum(load.totals.real_time for load in loads) + len(waiting)
        total = sum(load.needed for load in loads) + sum(load.reserved(expected) for load in waiting)
        least = min((slot.load.needed for slot in pool.slots if slot.serving), default=0.0)
        needed = max(least, total / pool.workers)
        if streams < pool.workers or needed + expected <= limit:
            return
        state = "are behind" if any(load.is_behind for load in loads) else f"a new one about {expected:.0%}"
        reason = (
            f"{pool.name!r} has no time for another real-time stream: its {streams} need {needed:.0%} of "
            f"a worker and {state}, where the limit is {limit:.0%} (--max-load); try again when one has "
            "ended, or give the server a lighter model, more cores or a GPU"
        )
        pool.refused += 1
        if (now := self._clock()) >= self._warned_at.get(pool.name, -math.inf) + _WARN_EVERY_SECONDS:
            self._warned_at[pool.name] = now
            logger.warning("refusing streams, %d so far: %s", pool.refused, reason)
        raise retry_after(_RETRY_FOR_LOAD_SECONDS, errors.Overloaded(reason))

    @property
    def _most_connected(self) -> int:
        """A shared connection has any number of streams, so its sleeping ones need a bound of their own."""
        return self._limits.max_connections + sum(pool.capacity for pool in self._pools.values())

    def check_store(self, name: StreamName) -> None:
        """For a session that is new to the store. Those that it has may go on, and grow."""
        # The sessions of a handler that is no longer served never expire, so they must not fill the store.
        used, limit = self._store.usage.bytes_by_space(self._pools), self._limits.max_state_bytes
        if self.recoverable(name.handler) and is_over_quota(used, name.space, limit):
            full = f"the store holds {used.total()} bytes; the limit is {limit} (--max-state-bytes)"
            raise retry_after(1.0, errors.Overloaded(full))

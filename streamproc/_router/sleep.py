"""Decides when a session sleeps, when its connection is closed, and when it expires."""

import enum
import heapq
from collections.abc import Callable, Collection

from streamproc._router.limits import Limits
from streamproc._router.placement import WorkerPool
from streamproc._router.session import ServerSession
from streamproc._router.states import ASLEEP, ENDED, FORGOTTEN

#: A session whose client has gone stays awake this long, since most cuts are mended sooner.
_CUT_SECONDS = 1.0
#: A stream has stopped, and may lose its place to a new one, after this many usual pauses or this long.
#: Without that wait, more cameras than a worker can hold would be let in, and take turns between frames.
_STOPPED_PAUSES, _STOPPED_SECONDS = 4, 1.0
#: After a search of a full handler's sessions has found none idle, the next waits this long for each of them.
_SEARCH_SECONDS = 1e-5
#: How long streams wait for an idle one's place before busy ones have to take turns with them.
_TURN_SECONDS = 1.0


class IdleAction(enum.Enum):
    SLEEP = enum.auto()
    #: End the connection, and keep the session.
    DISCONNECT = enum.auto()
    #: Its client has long gone, and its frames are still running.
    CANCEL_FRAMES = enum.auto()
    EXPIRE = enum.auto()


def idle_action(session: ServerSession, pool: WorkerPool, limits: Limits) -> IdleAction | None:
    quiet, attached = session.quiet_seconds, session.attached
    if session.state in (ENDED, FORGOTTEN):
        return IdleAction.EXPIRE if quiet > (limits.idle_seconds if attached else pool.keep_seconds) else None
    if pool.traits is None:
        return None  # no client could have come back yet
    # A session that cannot sleep holds its place on a worker for as long as it is kept.
    keep = pool.keep_seconds if session.recoverable else min(pool.keep_seconds, pool.sleep_seconds)
    if session.busy and not pool.broken:
        grace = min(limits.abandoned_seconds, limits.idle_seconds)
        if attached or quiet <= min(keep, limits.idle_seconds) + grace:
            return None
        return IdleAction.EXPIRE if quiet > keep + grace else IdleAction.CANCEL_FRAMES
    if not attached:
        if quiet > keep or not session.resumable:
            return IdleAction.EXPIRE
        # A client that sends requests has no connection between them, and has not gone.
        wait = pool.sleep_seconds if session.identity.write_through else min(_CUT_SECONDS, pool.sleep_seconds)
        return IdleAction.SLEEP if quiet > wait else None
    if quiet > limits.idle_seconds and not (session.recoverable and session.resumable):
        return IdleAction.EXPIRE
    if quiet > limits.idle_seconds and session.state is ASLEEP:
        return IdleAction.DISCONNECT
    return IdleAction.SLEEP if quiet > min(limits.idle_seconds, pool.sleep_seconds) else None


class IdleSearch:
    """Finds the sessions that can give up their places on a handler's workers."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._next_search_at: dict[tuple[str, bool], float] = {}
        self._turn_began_at: dict[str, float] = {}

    def has_room(self, pool: WorkerPool, awake: Collection[ServerSession]) -> bool:
        """For one more stream, if need be in the place of one that has stopped sending."""
        excess = len(awake) + 1 - pool.capacity
        return excess <= 0 or len(self._find(pool, awake, excess, only_stopped=True)) == excess

    def to_put_to_sleep(self, pool: WorkerPool, awake: Collection[ServerSession]) -> list[ServerSession]:
        """Those that have to sleep for the others to fit. A session that wakes is never refused a place."""
        excess = len(awake) - pool.capacity
        return self._find(pool, awake, excess, only_stopped=False) if excess > 0 else []

    def to_give_way(self, pool: WorkerPool, awake: Collection[ServerSession]) -> list[ServerSession]:
        """The busy sessions whose turn is over, because others that have woken find no place."""
        now, excess = self._clock(), len(awake) - pool.capacity
        if excess <= 0:
            self._turn_began_at.pop(pool.name, None)
        if excess <= 0 or now < self._turn_began_at.setdefault(pool.name, now) + _TURN_SECONDS:
            return []
        self._turn_began_at[pool.name] = now
        able = [each for each in awake if each.has_had_a_turn]
        return heapq.nsmallest(excess, able, key=lambda each: each.placed_at)

    def _find(
        self, pool: WorkerPool, awake: Collection[ServerSession], count: int, only_stopped: bool
    ) -> list[ServerSession]:
        if (now := self._clock()) < self._next_search_at.get((pool.name, only_stopped), now):
            return []
        idle = [each for each in awake if each.idle and (not only_stopped or _has_stopped(each))]
        if len(idle) < count:
            self._next_search_at[pool.name, only_stopped] = now + len(awake) * _SEARCH_SECONDS
        return heapq.nlargest(
            count, idle, key=lambda each: (each.sleepy, _has_stopped(each), each.quiet_seconds)
        )


def _has_stopped(session: ServerSession) -> bool:
    pause = _STOPPED_SECONDS if session.usual_pause is None else _STOPPED_PAUSES * session.usual_pause
    return session.sleepy or session.quiet_seconds >= min(pause, _STOPPED_SECONDS)

"""Ended sessions whose last answers a client may still come back for."""

from collections import Counter

from streamproc._router.limits import Limits
from streamproc._router.record import StreamName
from streamproc._router.session import ServerSession


class EndedSessions:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._by_token: dict[str, ServerSession] = {}
        #: Oldest first, each with the bytes that it holds.
        self._by_space: dict[str, dict[ServerSession, int]] = {}
        self._bytes: Counter[str] = Counter()
        self._latest_by_name: dict[StreamName, ServerSession] = {}

    def __len__(self) -> int:
        return len(self._by_token)

    def all(self) -> list[ServerSession]:
        return list(self._by_token.values())

    def get(self, token: str) -> ServerSession | None:
        return self._by_token.get(token)

    def latest(self, name: StreamName) -> ServerSession | None:
        return self._latest_by_name.get(name)

    def add(self, session: ServerSession) -> None:
        space, size = session.identity.name.space, session.held_bytes
        self._by_token[session.identity.token] = session
        self._by_space.setdefault(space, {})[session] = size
        self._bytes[space] += size
        self._latest_by_name[session.identity.name] = session

    def discard(self, session: ServerSession) -> None:
        if self._by_token.pop(session.identity.token, None) is not None:
            space = session.identity.name.space
            self._bytes[space] -= self._by_space[space].pop(session)
        if self._latest_by_name.get(session.identity.name) is session:
            del self._latest_by_name[session.identity.name]

    def surplus(self, space: str) -> ServerSession | None:
        """The session to forget, if any: the oldest of `space`, or of the fullest space, past a limit."""
        own = self._by_space.get(space, {})
        if self._bytes[space] > self._limits.max_unread_bytes and len(own) > 1:
            return next(iter(own))
        if len(self) > self._limits.max_ended:
            fullest = max([own, *self._by_space.values()], key=len)
            return next(iter(fullest))
        return None

"""Which sessions exist, by each name that they go by. It reads sessions, and changes none."""

import hmac
from collections import Counter, defaultdict
from collections.abc import Iterable

from streamproc._protocol import wire
from streamproc._router.ended import EndedSessions
from streamproc._router.limits import Limits
from streamproc._router.record import StreamName
from streamproc._router.session import ServerSession
from streamproc._router.states import ASLEEP, ENDED, FORGOTTEN, SAVING


class Registry:
    def __init__(self, limits: Limits) -> None:
        #: The open sessions that have a place on a worker, or need one.
        self.awake: defaultdict[str, dict[ServerSession, None]] = defaultdict(dict)
        #: All the open sessions in this process.
        self.streams_by_space: Counter[str] = Counter()
        self._open: dict[StreamName, ServerSession] = {}
        self._ended = EndedSessions(limits)
        self._by_uid: dict[str, ServerSession] = {}

    def __getitem__(self, name: StreamName) -> ServerSession:
        return self._open[name]

    def named(self, name: StreamName) -> ServerSession | None:
        return self._open.get(name)

    def ended(self, name: StreamName) -> ServerSession | None:
        """The latest session of this name that has ended, and is still kept."""
        return self._ended.latest(name)

    def names(self) -> Iterable[StreamName]:
        return self._open.keys()

    def open_sessions(self) -> list[ServerSession]:
        return list(self._open.values())

    def sessions(self) -> list[ServerSession]:
        """All sessions, ended ones included."""
        return list(self._by_uid.values())

    def session(self, uid: str) -> ServerSession | None:
        return self._by_uid.get(uid)

    def find(self, name: StreamName, request: wire.Open) -> ServerSession | None:
        """The session that the request's token, or else its nonce, stands for."""
        current = self._open.get(name)
        if request.token is None:
            if current is None or request.nonce == wire.NIL:
                return None
            return current if hmac.compare_digest(current.identity.nonce, bytes(request.nonce)) else None
        session = self._ended.get(request.token) or current
        if session is None or session.identity.name != name:
            return None
        return (
            session if hmac.compare_digest(session.identity.token.encode(), request.token.encode()) else None
        )

    def joinable(self, name: StreamName, request: wire.Open) -> ServerSession | None:
        """The write-through session that the request can carry on as it is."""
        session = self._open.get(name) if isinstance(request, wire.OpenWriteThrough) else None
        if session is None or not (session.identity.write_through and session.adoptable):
            return None
        return session if session.identity.live == (request.mode == "live") else None

    # For the router

    def add(self, session: ServerSession) -> None:
        name = session.identity.name
        self._by_uid[session.identity.uid] = session
        if session.state is ENDED:
            return self._ended.add(session)
        self._open[name] = session
        self.streams_by_space[name.space] += 1

    def update(self, session: ServerSession) -> None:
        """Call after a change of its state."""
        name, state = session.identity.name, session.state
        if self._open.get(name) is not session:
            return
        if state in (SAVING, ASLEEP, ENDED, FORGOTTEN):
            self.awake[name.handler].pop(session, None)
        else:
            self.awake[name.handler][session] = None
        if state in (ENDED, FORGOTTEN):
            del self._open[name]
            self.streams_by_space[name.space] -= 1
        if state is ENDED:
            self._ended.add(session)

    def surplus(self, space: str) -> ServerSession | None:
        """An ended session that there is no more room for."""
        return self._ended.surplus(space)

    def remove(self, session: ServerSession) -> None:
        # A connection can outlast its session, which may have been read from the store again since.
        if self._by_uid.get(session.identity.uid) is session:
            del self._by_uid[session.identity.uid]
            self._ended.discard(session)

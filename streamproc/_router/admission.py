"""Answers an `open`: a new session, a resumed one, or a refusal."""

from __future__ import annotations

import hmac
import secrets
from typing import TYPE_CHECKING

from streamproc import errors
from streamproc._protocol import wire
from streamproc._router.connection import Connection
from streamproc._router.pool import Pool
from streamproc._router.record import Identity, Record
from streamproc._router.session import Session

if TYPE_CHECKING:
    from streamproc._router.router import Router

MAX_ID_LENGTH = 256
_MAX_NONCE_BYTES = 256
_MAX_OPTIONS_BYTES = 2**20


def _later(error: errors.Error, seconds: float) -> errors.Error:
    error.retry_after = seconds
    return error


class Admission:
    def __init__(self, router: Router) -> None:
        self._router = router

    def attach(self, connection: Connection, message: wire.Open) -> Session:
        """Raises the refusal, having disturbed no session."""
        pool = self._pool(connection.name.handler)
        session = self._find(connection, message)
        if session is None:
            self._check_request(connection, message, pool)
            session = self._create(connection, message, pool)
        else:
            self._resume(session, message.ack)
        connection.session, session.connection = session, connection
        return session

    def _pool(self, name: str) -> Pool:
        router = self._router
        if (pool := router.pools.get(name)) is None:
            raise errors.UnknownHandler(
                f"no handler {name[:100]!r}; this server has: {', '.join(router.pools)}"
            )
        if router.stopping:
            raise errors.ShuttingDown("the server is stopping")
        if pool.broken:
            raise errors.Unavailable(f"no worker for {name!r} can start: {pool.start_error}")
        if pool.traits is None:
            raise _later(errors.Unavailable(f"the handler {name!r} is still starting"), 0.1)
        return pool

    def _find(self, connection: Connection, message: wire.Open) -> Session | None:
        current = self._router.sessions.get(connection.name)
        if message.token is None:
            if current is None or message.nonce == wire.NIL:
                return None
            return current if hmac.compare_digest(current.identity.nonce, bytes(message.nonce)) else None
        session = self._router.ended.get(message.token) or current
        if (
            session is None
            or session.identity.name != connection.name
            or not hmac.compare_digest(session.identity.token.encode(), message.token.encode())
        ):
            raise errors.SessionLost(
                "the server has no session for this token: it ended, expired or was replaced"
            )
        return session

    def _resume(self, session: Session, ack: int | None) -> None:
        outcomes = session.outcomes
        ack = outcomes.first if ack is None else ack
        if ack < outcomes.first:
            raise errors.SessionLost(
                f"ack is {ack}, but the outcomes before {outcomes.first} are no longer kept"
            )
        if ack > outcomes.count and not session.dormant:
            raise errors.BadMessage(f"ack is {ack}, but there have been only {outcomes.count} outcomes")
        if self._router.store_error and self._router.waits_for_store(session):
            raise errors.Unavailable(self._router.store_error)
        if session.connection is not None:
            session.connection.fail(wire.error("superseded", "another connection resumed the session"))
        outcomes.resume(ack)
        session.active_at = self._router.clock()
        if session.dormant:
            session.dormant = False
            self._router.place(session)

    def _check_request(self, connection: Connection, message: wire.Open, pool: Pool) -> None:
        assert pool.traits is not None
        if not 0 < len(connection.name.id) <= MAX_ID_LENGTH:
            raise errors.BadMessage(
                f"a stream ID has 1 to {MAX_ID_LENGTH} characters, not {len(connection.name.id)}"
            )
        if len(message.nonce) > _MAX_NONCE_BYTES:
            raise errors.BadMessage(
                f"the nonce has {len(message.nonce)} bytes; the limit is {_MAX_NONCE_BYTES}"
            )
        if len(message.options) > _MAX_OPTIONS_BYTES:
            raise errors.TooLarge(
                f"the options have {len(message.options)} bytes; the limit is {_MAX_OPTIONS_BYTES}"
            )
        if message.mode == "live" and pool.traits.lossless:
            raise errors.BadOptions(f"the handler {pool.name!r} needs every frame, so it refuses live mode")

    def _check_room(self, connection: Connection, pool: Pool) -> None:
        router, limit = self._router, connection.max_streams
        if pool.streams >= pool.max_streams * len(pool.slots):
            full = f"{pool.name!r} is at its limit of {pool.max_streams} streams per worker"
        elif limit is not None and router.streams_by_space[connection.name.space] >= limit:
            full = f"this key is at its limit of {limit} streams"
        elif router.log_bytes > router.limits.max_log_bytes:
            full = f"the logs hold {router.log_bytes} bytes; the limit is {router.limits.max_log_bytes}"
        else:
            return
        raise _later(errors.Overloaded(full), 1.0)

    def _create(self, connection: Connection, message: wire.Open, pool: Pool) -> Session:
        router = self._router
        assert pool.traits is not None
        if router.store_error and pool.traits.recoverable:
            raise errors.Unavailable(router.store_error)
        if (current := router.sessions.get(connection.name)) is None:
            self._check_room(connection, pool)
        elif current.connection is not None:
            raise errors.StreamBusy(f"another client is attached to the stream {connection.name.id!r}")
        else:
            router.discard(current, wire.error("session_lost", "a new session took the stream's ID"))
        identity = Identity(
            name=connection.name,
            uid=router.new_uid(),
            token=secrets.token_urlsafe(24),
            nonce=bytes(message.nonce),
            live=message.mode == "live",
            options=bytes(message.options),
            options_are_text=connection.options_are_text,
            window=pool.traits.window,
        )
        session = Session(Record(identity, 0, 0, [], []), pool, 0, router.clock())
        router.add(session)
        router.place(session)
        return session

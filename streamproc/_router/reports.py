"""Applies a worker's report to the sessions on it."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from msgspec import Raw

from streamproc._protocol import link, wire
from streamproc._router.pool import Slot
from streamproc._router.session import Session
from streamproc._text import indented

if TYPE_CHECKING:
    from streamproc._router.router import Router

logger = logging.getLogger("streamproc")


def apply(router: Router, slot: Slot, report: link.Report) -> None:
    now = router.clock()
    slot.cpu_seconds = report.cpu_seconds
    for event in report.events:
        # By far the most frequent event, so it goes first and by the shortest way.
        if type(event) is link.Done:
            if (session := slot.sessions.get(event.key)) is not None:
                session.done(event, now)
                _answered(router, session)
        elif isinstance(event, link.Ran):
            slot.count(event)
            router.on_batch(slot, event)
        elif isinstance(event, link.Trying):
            slot.trying = event.suspect
        elif isinstance(event, link.Ready):
            router.worker_ready(slot, event)
        elif isinstance(event, link.Left) and event.key in slot.vacating:
            router.vacated(slot, event.key)
        elif not isinstance(event, link.StartFailed) and (session := slot.sessions.get(event.key)):
            _apply_to(router, session, event, now)


def _apply_to(router: Router, session: Session, event: link.StreamEvent, now: float) -> None:
    connection = session.connection
    match event:
        case link.Partial():
            partial = session.partial(event)
            if connection is not None and connection.greeted and connection.peer.writable:
                connection.peer.send(partial)
        case link.Failed():
            _failed(router, session, event, now)
        case link.Piece():
            session.pieces.append(event.data)
        case link.Saved():
            session.saved(event)
            if session.stored and router.store is not None:
                router.store.save(session.record())
        case link.Opened():
            session.worker_opened()
            session.active_at = now
            if connection is not None:
                connection.deliver()
        case link.Left():
            session.unplace()
            router.place(session)
        case link.Closed():
            router.end(session, wire.Closed(Raw(event.data)))
        case link.Lost():
            session.keep_record = event.code == "session_lost"
            router.end(session, wire.error(event.code, _explain(router, session, event)))


def _failed(router: Router, session: Session, event: link.Failed, now: float) -> None:
    cause = event.message or event.code
    event.message = _explain(router, session, event)
    if not session.failed(event, now):
        router.end(session, wire.error("session_lost", f"frame {event.seq} failed in a replay: {cause}"))
    elif event.spoiled and not session.recoverable:
        reason = f"frame {event.seq} failed, and the handler is not recoverable: {cause}"
        router.end(session, wire.error("session_lost", reason))
    else:
        if event.spoiled:
            router.place(session, preferred=session.unplace())
        _answered(router, session)


def _answered(router: Router, session: Session) -> None:
    outcomes = session.outcomes
    if not session.recoverable:
        session.log.cut([], session.settled, 0)
    if session.connection is not None:
        session.connection.deliver()
    limit = router.limits.max_unread_bytes
    if outcomes.count - outcomes.sent > 1 and outcomes.unsent_bytes() > limit:
        router.discard(session, wire.error("too_large", f"unread results passed the limit of {limit} bytes"))


def _explain(router: Router, session: Session, event: link.Failed | link.Lost) -> str:
    """Log the traceback, and return the message for the client."""
    if not event.trace:
        return event.message
    stream, worker = session.identity.name.id, session.slot.id if session.slot else None
    details = {"stream": stream, "worker": worker}
    logger.error("stream %r on worker %s failed:\n%s", stream, worker, indented(event.trace), extra=details)
    return f"{event.message}\n{event.trace}" if router.debug else event.message

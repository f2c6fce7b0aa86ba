"""Handlers' tracebacks in the log. No API key's streams can fill it, or keep another's out."""

import logging
from collections import Counter

from streamproc._router.record import Identity
from streamproc._text import indented

logger = logging.getLogger("streamproc")

_PER_MINUTE = 60


class Tracebacks:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._minute_ends = 0.0

    def log(self, identity: Identity, seq: int, worker: str | None, trace: str, now: float) -> None:
        name = identity.name
        if now >= self._minute_ends:
            self._counts, self._minute_ends = Counter(), now + 60
        self._counts[name.space] += 1
        names = {"stream": name.id, "uid": identity.uid, "seq": seq, "worker": worker}
        if self._counts[name.space] <= _PER_MINUTE:
            what = "stream %r on worker %s failed (uid %s, seq %d):\n%s"
            logger.error(what, name.id, worker, identity.uid, seq, indented(trace), extra=names)
        elif self._counts[name.space] == _PER_MINUTE + 1:
            what = "stream %r failed too; its API key's tracebacks are left out for the rest of the minute"
            logger.error(what, name.id, extra=names)

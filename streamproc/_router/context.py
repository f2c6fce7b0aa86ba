"""What all the sessions of a router share."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from streamproc._protocol import link
from streamproc._router.history import History
from streamproc._router.limits import Limits
from streamproc._router.record import Identity, Store, StreamName
from streamproc._router.timing import Sampler
from streamproc._router.tracebacks import Tracebacks

logger = logging.getLogger("streamproc")


@dataclass(frozen=True)
class SessionContext:
    limits: Limits
    clock: Callable[[], float]
    store: Store
    #: Whether clients are sent tracebacks.
    debug: bool
    history: History
    sampler: Sampler
    tracebacks: Tracebacks = field(default_factory=Tracebacks)

    def warn(self, name: StreamName, what: str) -> None:
        logger.warning("stream %r %s", name.id, what, extra={"stream": name.id})

    def explain(
        self, identity: Identity, seq: int, worker: str | None, fault: link.FrameFailed | link.StreamLost
    ) -> str:
        """Log the traceback, and return the message for the client."""
        if not fault.trace:
            return fault.message
        self.tracebacks.log(identity, seq, worker, fault.trace, self.clock())
        return f"{fault.message}\n{fault.trace}" if self.debug else fault.message

"""Whether the store works, and what clients and the log are told while it does not. No I/O."""

import logging
import math
from collections.abc import Callable

from streamproc._engine.stores.backend import RETURN_SECONDS, StoreError
from streamproc._protocol import wire
from streamproc._router.router import Router

logger = logging.getLogger("streamproc")

#: With a shared store: how long a client waits for a commit before it is sent to try another gateway.
PATIENCE_SECONDS = 2.0


class StoreHealth:
    def __init__(self, router: Router, clock: Callable[[], float], shared: bool) -> None:
        self._router, self._clock, self._shared = router, clock, shared
        #: By the kind of call that failed, since reads can work while writes fail.
        self._errors: dict[str, StoreError] = {}
        self._waiters_go_at = self._all_go_at = math.inf

    @property
    def error(self) -> StoreError | None:
        return next(iter(self._errors.values()), None)

    @property
    def refusal(self) -> wire.Failure:
        return wire.error("unavailable", str(self.error), retry_after=0.25 if self._shared else None)

    def report(self, source: str, error: StoreError, for_seconds: float = 0.0) -> None:
        if not self._errors:
            since = self._clock() - for_seconds
            self._waiters_go_at = since + (PATIENCE_SECONDS if self._shared else 0)
            self._all_go_at = since + self._longest_outage
        if all(each.reason != error.reason for each in self._errors.values()):
            detail = f" ({error.detail})" if error.detail else ""
            logger.error("%s%s; what it holds is intact, and it is tried again", error, detail)
        self._errors[source] = error
        self._router.store_failed(str(self.error))

    def clear(self, source: str) -> None:
        if self._errors.pop(source, None) is None:
            return
        if self._errors:
            return self._router.store_failed(str(self.error))
        logger.info("the store works again")
        self._waiters_go_at = self._all_go_at = math.inf
        self._router.store_recovered()

    @property
    def _longest_outage(self) -> float:
        """After this long all clients are sent away, or another gateway could expire their sessions."""
        keep = min(RETURN_SECONDS, *(pool.keep_seconds for pool in self._router.pools.values()))
        return max(keep / 4, PATIENCE_SECONDS) if self._shared else math.inf

    def tick(self) -> bool:
        """Returns whether every client that can move was just sent away."""
        if self._shared and self._errors:
            self._router.reset_idle_timers()  # clients that want to come back may be refused
        if (now := self._clock()) < self._waiters_go_at:
            return False
        self._waiters_go_at = now + (PATIENCE_SECONDS if self._shared else 0.5)
        if everyone := now >= self._all_go_at:
            self._all_go_at = now + self._longest_outage
        self._router.send_away(self.refusal, everyone)
        return everyone

"""For each handler, one real stream's last frames and the snapshot before them, for a roll to try.

A log that has frames serves as well. But a snapshot empties the log, so a stream that is asleep, or that
checkpoints every frame, has none.
"""

from collections.abc import Callable
from typing import NamedTuple

from streamproc._protocol import link
from streamproc._router.assignment import trial_commands
from streamproc._router.log import Log
from streamproc._router.record import Identity

#: A sample keeps its stream's old snapshot in memory, so a larger log is not taken.
_MAX_BYTES = 16 * 2**20
#: Another stream's sample replaces one that is this old. Sooner, short streams would leave none as they end.
_REPLACE_SECONDS = 60.0


class _Sample(NamedTuple):
    uid: str
    taken_at: float
    commands: list[link.Command]


class TrialSamples:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._by_handler: dict[str, _Sample] = {}

    def get(self, handler: str) -> list[link.Command]:
        return sample.commands if (sample := self._by_handler.get(handler)) else []

    def offer(self, identity: Identity, log: Log, position: int) -> None:
        """Call just before the log is cut at `position`."""
        old, now = self._by_handler.get(identity.name.handler), self._clock()
        if old is not None and old.uid != identity.uid and now < old.taken_at + _REPLACE_SECONDS:
            return
        if log.snapshot and log.size <= _MAX_BYTES and log.has_results_below(position):
            commands = trial_commands(identity, log, position)
            self._by_handler[identity.name.handler] = _Sample(identity.uid, now, commands)

    def forget(self, identity: Identity) -> None:
        """Nothing is kept of a stream that has ended."""
        if (sample := self._by_handler.get(identity.name.handler)) and sample.uid == identity.uid:
            del self._by_handler[identity.name.handler]

    def expire(self, handler: str, keep_seconds: float) -> None:
        if (sample := self._by_handler.get(handler)) and self._clock() > sample.taken_at + keep_seconds:
            del self._by_handler[handler]

"""Keeps a recent snapshot of each handler, with the frames that followed it, for a roll to try new code on.

A stream's own log would do, but each snapshot empties it. So a stream that is asleep, or that checkpoints
every frame, has no frames to offer.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from streamproc._protocol import link
from streamproc._router.assignment import trial_commands
from streamproc._router.log import Log
from streamproc._router.record import Identity

#: A sample keeps its stream's old snapshot in memory, so a larger log is not taken.
_MAX_BYTES = 16 * 2**20
#: Another stream replaces a sample only after this long. A sample goes when its stream ends, so short streams
#: must not keep displacing it.
_REPLACE_SECONDS = 60.0


class _Sample(NamedTuple):
    uid: str
    taken_at: float
    commands: list[link.Command]


class TrialSamples:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        #: By handler, and by whether the stream was falling asleep, since those seldom end soon.
        self._samples: defaultdict[str, dict[bool, _Sample]] = defaultdict(dict)

    def get(self, handler: str) -> list[link.Command]:
        latest = max(self._samples[handler].values(), key=lambda sample: sample.taken_at, default=None)
        return latest.commands if latest else []

    def offer(self, identity: Identity, log: Log, position: int, sleepy: bool) -> None:
        """Call just before the log is cut at `position`."""
        samples, now = self._samples[identity.name.handler], self._clock()
        if (old := samples.get(sleepy)) and old.uid != identity.uid and now < old.taken_at + _REPLACE_SECONDS:
            return
        if log.snapshot and log.size <= _MAX_BYTES and log.has_results_below(position):
            self.forget(identity)
            samples[sleepy] = _Sample(identity.uid, now, trial_commands(identity, log, position))

    def forget(self, identity: Identity) -> None:
        """Nothing is kept of a stream that has ended."""
        self._drop(identity.name.handler, lambda sample: sample.uid == identity.uid)

    def expire(self, handler: str, keep_seconds: float) -> None:
        self._drop(handler, lambda sample: self._clock() > sample.taken_at + keep_seconds)

    def _drop(self, handler: str, is_unwanted: Callable[[_Sample], bool]) -> None:
        for kind, sample in list(self._samples[handler].items()):
            if is_unwanted(sample):
                del self._samples[handler][kind]

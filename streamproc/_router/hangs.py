"""Tells a call that hangs from one that is only long, when the operator has set no time limit.

A call counts as hung once other streams have waited behind it for far longer than its method has ever taken,
and it has sent no partial in that time. A call that holds nobody up may run for ever.
"""

from collections.abc import Collection
from typing import NamedTuple

from streamproc._protocol import link
from streamproc._router.placement import Slot, WorkerPool

#: How many times its method's longest call, if that is more than --hung-seconds.
_FAR_PAST = 10
#: A method that has never finished a call is taken to need this many times --hung-seconds.
_UNKNOWN_METHOD = 1.5
#: The worker is replaced after this many times the wait that counts as hung. A call that is using the
#: processor, or that holds up only its own batch, gets longer: it is more likely a generation that will end.
_KILL_IF_SURE, _KILL_IF_UNSURE = 4, 30


class BusyStream(NamedTuple):
    """A stream that has work for the worker."""

    key: int
    uid: str
    seq: int
    unanswered: int


class Hang(NamedTuple):
    step: link.Step
    description: str
    #: Whether the time has come to replace the worker.
    kill: bool


class HangDetector:
    """Watches one handler's workers."""

    def __init__(self, pool: WorkerPool, hung_seconds: float) -> None:
        self._pool, self._hung_seconds = pool, hung_seconds
        self._longest_turn = 0.0
        #: By slot: its oldest blocking step at the last look, that step's age when others began to wait,
        #: and when it last used the processor.
        self._watched: dict[Slot, tuple[link.Step, float, float]] = {}
        #: The frames, as uid and `seq`, that were running when a worker was last replaced for a hang.
        self._suspects: set[tuple[str, int]] = set()

    def look(self, slot: Slot, activity: link.Activity, busy: Collection[BusyStream]) -> Hang | None:
        step, before = oldest_blocking(activity), self._watched.pop(slot, None)
        if before is not None and not (step and _continues(step, before[0])):
            if before[0].kind == link.TURN:
                self._longest_turn = max(self._longest_turn, before[0].seconds)
            before = None
        if step is None:
            return None
        _, alone_until, computed_at = before or (step, 0.0, 0.0)
        # Once it counts as hung the others are moved away, which must not make it look harmless.
        if all(each.key == step.key for each in busy) and not slot.hang:
            alone_until = step.seconds
        if activity.computing:
            computed_at = step.seconds
        self._watched[slot] = step, alone_until, computed_at
        waited = min(step.seconds - alone_until, step.silent_seconds)
        if waited < self._hung_seconds:
            return None
        name, longest = self._history(step)
        limit = _FAR_PAST * (_UNKNOWN_METHOD * self._hung_seconds if longest is None else longest)
        if waited < (limit := max(limit, self._hung_seconds)):
            return None
        blocked = step.seconds - computed_at >= self._hung_seconds / 2
        only_its_own = step.key == link.SEVERAL and sum(each.unanswered for each in busy) <= step.seq
        patience = _KILL_IF_SURE if blocked and not only_its_own else _KILL_IF_UNSURE
        frames = {(each.uid, each.seq) for each in busy}
        if kill := not self._suspects.isdisjoint(frames) or waited >= limit * patience:
            self._suspects = frames
        before_now = "has finished no call yet" if longest is None else f"had taken at most {longest:.2g} s"
        return Hang(
            step, f"{name} has run for {step.seconds:.0f} s while streams wait, and {before_now}", kill
        )

    def forget(self, slot: Slot) -> None:
        self._watched.pop(slot, None)

    def _history(self, step: link.Step) -> tuple[str, float | None]:
        if step.kind == link.TURN:
            known = self._pool.totals.outcomes["result"] > 0
            return "the handler's code between two awaits", self._longest_turn if known else None
        calls = [
            (totals.longest_seconds, name)
            for slot in self._pool.slots
            for name, totals in slot.methods.items()
            if link.method_number(name) == step.method
        ]
        return (f"the method {max(calls)[1]}", max(calls)[0]) if calls else ("a batched method", None)


def oldest_blocking(activity: link.Activity) -> link.Step | None:
    steps = [step for step in activity.steps if step.kind in link.BLOCKING and step.seconds]
    return max(steps, key=lambda step: step.seconds, default=None)


def _continues(step: link.Step, earlier: link.Step) -> bool:
    same = (step.kind, step.key, step.seq) == (earlier.kind, earlier.key, earlier.seq)
    return same and step.seconds >= earlier.seconds

"""Chooses the streams to move, so that workers are even."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from streamproc._router.record import StreamName

Worker = TypeVar("Worker")

#: A difference between two workers that is not worth a move, for each of `Weights`.
_TOLERANCES = (0.15, 0.2, 1)


class Weights(NamedTuple):
    """In the order in which they are evened out. Evening one out never upsets an earlier one."""

    real_time: float
    work: float
    streams: int


class Placed(NamedTuple):
    name: StreamName
    weights: Weights
    can_move: bool


def plan_moves(workers: Mapping[Worker, Sequence[Placed]]) -> dict[StreamName, Worker]:
    """Where to move which streams. The heaviest are tried first, so that few have to move."""
    measures = range(len(_TOLERANCES))
    totals = {
        worker: [sum(each.weights[at] for each in own) for at in measures] for worker, own in workers.items()
    }
    movable = [(worker, each) for worker, own in workers.items() for each in own if each.can_move]
    moves: dict[StreamName, Worker] = {}
    for at, tolerance in enumerate(_TOLERANCES):
        mean = sum(total[at] for total in totals.values()) / (len(totals) or 1)
        for source, (name, weights, _) in sorted(
            movable, key=lambda pair: (-pair[1].weights[at], pair[1].weights)
        ):
            if name in moves or totals[source][at] <= mean:
                continue
            target = min(totals, key=lambda worker: totals[worker][at])
            before = [high - low for high, low in zip(totals[source], totals[target], strict=True)]
            after = [abs(gap - 2 * weight) for gap, weight in zip(before, weights, strict=True)]
            # Measures are noisy, so a move that would only turn the difference around is no gain.
            gains = before[at] > tolerance and 0 < weights[at] < before[at] - tolerance / 2
            if gains and all(after[each] <= max(abs(before[each]), _TOLERANCES[each]) for each in range(at)):
                moves[name] = target
                for each, weight in enumerate(weights):
                    totals[source][each] -= weight
                    totals[target][each] += weight
    return moves

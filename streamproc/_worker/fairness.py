"""The one rule by which a crowded queue is shared among API keys and their streams.

Queues are first come, first served until they are crowded. Then each entry is ranked by how long it has
waited, over what it will cost times the number of entries that its key has there. So cheap work passes
costly work, a key gains nothing by having more streams, and whatever waits long enough gets its turn.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import Protocol, TypeVar

#: A queue counts as crowded once an entry has waited this long, and is ranked again this often.
CROWDED_SECONDS = 0.05
#: Nothing is free, or a key with many entries of no known cost would lose nothing by their number.
_LEAST_SECONDS = 1e-5
#: What an entry may take beyond its cost unnoticed, what a key may owe, and the time in which that halves.
_SLACK_SECONDS, _MOST_DEBT_SECONDS, _DEBT_HALF_LIFE_SECONDS = 0.0005, 0.02, 0.25


class Waiter(Protocol):
    @property
    def space(self) -> str:
        """Whose API key."""

    @property
    def since(self) -> float:
        """When it began to wait."""

    @property
    def cost(self) -> float:
        """The seconds that it is expected to take."""


T = TypeVar("T", bound=Waiter)


def fair_order(claims: Collection[T], now: float) -> list[T]:
    crowds = Counter([claim.space for claim in claims])

    def rank(claim: T) -> tuple[float, float]:
        weight = (claim.cost + _LEAST_SECONDS) * crowds[claim.space]
        # Among those that have yet to wait as long as they weigh, the lightest goes first.
        return -max(1.0, (now - claim.since) / weight), weight

    return sorted(claims, key=rank)


class Debts:
    """A cost is only a guess. A key whose entries have lately taken longer than that goes behind the others.

    Otherwise each of its streams that was cheap and turns costly would pass them once.
    """

    def __init__(self) -> None:
        #: By key, the seconds that it owed, and when.
        self._debts: dict[str, tuple[float, float]] = {}

    def note(self, space: str, excess: float, now: float) -> None:
        """An entry of this key has taken `excess` seconds more than its cost."""
        if excess > _SLACK_SECONDS:
            self._debts[space] = self._owed(space, now) + excess, now

    def fair_order(self, claims: Collection[T], now: float) -> list[T]:
        debtors = {space for space in self._debts if self._owed(space, now) > _MOST_DEBT_SECONDS}
        return sorted(fair_order(claims, now), key=lambda claim: claim.space in debtors)

    def _owed(self, space: str, now: float) -> float:
        seconds, then = self._debts.get(space, (0.0, now))
        return seconds * math.exp2((then - now) / _DEBT_HALF_LIFE_SECONDS)


def next_cost(cost: float, seconds: float) -> float:
    """The estimate after one more measurement. It falls slowly, as cheap and costly steps often alternate."""
    return seconds if seconds > cost else 0.75 * cost + 0.25 * seconds

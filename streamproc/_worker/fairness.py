"""The one rule by which a crowded queue is shared among API keys and their streams.

A queue is first come, first served until it is crowded. Then it is ranked by highest response ratio: an
entry's waiting time divided by its weight. The weight is the entry's expected cost times the number of
entries from its space, which is its API key's. So cheap work passes costly work, an API key gains nothing
by having more streams, and no entry starves.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import Protocol, TypeVar

#: A queue counts as crowded once an entry has waited this long, and is ranked again this often.
CROWDED_SECONDS = 0.05
#: Added to every cost, so that entries of unknown cost still weigh more when a space has many.
_LEAST_SECONDS = 1e-5
#: An entry may exceed its expected cost by this much without that counting as an overrun.
_SLACK_SECONDS = 0.0005
#: A space is demoted while the sum of its overruns, which decays with this half-life, is above the limit.
_MAX_OVERRUN_SECONDS, _HALF_LIFE_SECONDS = 0.02, 0.25


class Waiter(Protocol):
    @property
    def space(self) -> str:
        """The space of the API key that it belongs to."""

    @property
    def since(self) -> float:
        """When it began to wait."""

    @property
    def cost(self) -> float:
        """The seconds that it is expected to take."""


T = TypeVar("T", bound=Waiter)


def fair_order(entries: Collection[T], now: float) -> list[T]:
    entries_by_space = Counter([entry.space for entry in entries])

    def rank(entry: T) -> tuple[float, float]:
        weight = (entry.cost + _LEAST_SECONDS) * entries_by_space[entry.space]
        # Ratios below 1 count as equal, so among entries that have hardly waited the lightest goes first.
        return -max(1.0, (now - entry.since) / weight), weight

    return sorted(entries, key=rank)


class Overruns:
    """Ranks a space last while its entries take longer than their expected cost.

    Without this, many streams that all turn from cheap to costly would each be served ahead of others once.
    """

    def __init__(self) -> None:
        #: For each space, the sum of its overruns in seconds, and when that was last updated.
        self._overruns: dict[str, tuple[float, float]] = {}

    def note(self, space: str, excess: float, now: float) -> None:
        """Record that an entry of this space took `excess` seconds more than expected."""
        if excess > _SLACK_SECONDS:
            self._overruns[space] = self._recent_overrun(space, now) + excess, now

    def fair_order(self, entries: Collection[T], now: float) -> list[T]:
        demoted = {
            space for space in self._overruns if self._recent_overrun(space, now) > _MAX_OVERRUN_SECONDS
        }
        return sorted(fair_order(entries, now), key=lambda entry: entry.space in demoted)

    def _recent_overrun(self, space: str, now: float) -> float:
        seconds, then = self._overruns.get(space, (0.0, now))
        return seconds * math.exp2((then - now) / _HALF_LIFE_SECONDS)


def next_cost(cost: float, seconds: float) -> float:
    """The estimate after one more measurement. It falls slowly, as cheap and costly steps often alternate."""
    return seconds if seconds > cost else 0.75 * cost + 0.25 * seconds

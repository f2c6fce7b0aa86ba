"""What the counters of lines and of zones have in common."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streamproc_tracking._counting.geometry import Size, in_fractions
from streamproc_tracking._types import Floats

Event = dict[str, Any]

#: The most labels that are counted apart at one place. A client's class numbers are not bounded.
MAX_LABELS = 100


class Standing(NamedTuple):
    """What a place needs to know of an object, apart from its ground point."""

    id: int
    label: str
    #: How far it must go past a line, or out of a zone.
    margin: float
    #: Whether its track has enough boxes for its label and its size to be believed.
    settled: bool
    #: Whether its ground point has just been corrected, which is no movement.
    revised: bool


class Positions(NamedTuple):
    """One frame's objects."""

    objects: list[Standing]
    #: Each one's ground point, in the pixels of a picture of `size`.
    points: Floats
    size: Size | None
    #: Seconds on a clock that never goes back, and since the frame before.
    clock: float
    step: float


@dataclass
class PlaceCounter(abc.ABC):
    """Snapshots store these fields."""

    corners: list[list[float]]
    totals: dict[str, int]
    by_label: dict[str, dict[str, int]] = field(default_factory=dict)
    #: What is remembered of each track, by ID, as a plain tuple.
    tracks: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    #: The size of the first picture that these corners were used on.
    drawn_on: Size | None = None

    @abc.abstractmethod
    def see(self, seen: Positions) -> Iterator[Event]:
        """Count a frame. An event that happened before it has the field `ago`, in seconds."""

    @abc.abstractmethod
    def end(self, id: int) -> Iterator[Event]:
        """Count the end of a track that is in `tracks`."""

    def withdraw(self, id: int) -> Iterator[Event]:
        """Forget a track in `tracks` whose label has turned out to be one that is not counted."""
        del self.tracks[id]
        return iter(())

    def points(self, size: Size | None) -> Floats:
        """The corners in a picture of this size. They keep their place in the scene if the size changes."""
        corners = np.array(self.corners)
        if size is None:
            return corners
        self.drawn_on = self.drawn_on or size
        return np.asarray(corners * size / (1 if in_fractions(self.corners) else self.drawn_on))

    def corners_at(self, size: Size | None) -> list[list[float]]:
        """A copy of the corners as they were given, but with pixels scaled to a picture of this size."""
        if self.drawn_on in (None, size) or in_fractions(self.corners):
            return [[*corner] for corner in self.corners]
        scaled: list[list[float]] = self.points(size).round(2).tolist()
        return scaled

    def add(self, label: str, count: str, amount: int = 1) -> None:
        self.totals[count] += amount
        if label in self.by_label or (amount > 0 and len(self.by_label) < MAX_LABELS):
            counts = self.by_label.setdefault(label, dict.fromkeys(self.totals, 0))
            counts[count] += amount
            if not any(counts.values()):
                del self.by_label[label]

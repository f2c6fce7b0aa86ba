"""Counts the objects that cross a line."""

from collections.abc import Iterator
from typing import NamedTuple

from streamproc_tracking._counting.geometry import against_line
from streamproc_tracking._counting.place import Event, PlaceCounter, Positions

#: With frames further apart than this, waiting for the next would make a crossing over half a second late.
_SLOW_SECONDS = 0.25


class _Passer(NamedTuple):
    label: str
    #: The side on which it last was beyond the margin, or first was seen.
    was_in: bool
    distance: float
    along: float
    #: Whether it last changed sides between the line's ends, and not around one.
    through: bool


class LineCounter(PlaceCounter):
    def see(self, seen: Positions) -> Iterator[Event]:
        distances, alongs = (each.tolist() for each in against_line(seen.points, self.points(seen.size)))
        for each, distance, along in zip(seen.objects, distances, alongs, strict=True):
            is_in = distance > 0
            if each.revised or each.id not in self.tracks:
                self.tracks[each.id] = each.label, is_in, distance, along, False
            last = _Passer(*self.tracks[each.id])
            was_in, through = last.was_in, last.through
            if is_in != (last.distance > 0):
                share = last.distance / (last.distance - distance)
                through = 0 <= last.along + share * (along - last.along) <= 1
            strode = seen.step > _SLOW_SECONDS and abs(distance - last.distance) > 2 * each.margin
            if is_in != was_in and each.settled and (abs(distance) > each.margin or strode):
                was_in = is_in
                if through:
                    yield self._cross(each.id, each.label, is_in)
            self.tracks[each.id] = each.label, was_in, distance, along, through

    def end(self, id: int) -> Iterator[Event]:
        # At a door, people vanish just past the line.
        last = _Passer(*self.tracks.pop(id))
        if last.through and last.was_in != (last.distance > 0):
            yield self._cross(id, last.label, not last.was_in)

    def _cross(self, id: int, label: str, inwards: bool) -> Event:
        self.add(label, way := "in" if inwards else "out")
        return {"type": way, "id": id, "label": label}

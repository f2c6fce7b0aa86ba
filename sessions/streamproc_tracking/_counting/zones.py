"""Counts the objects that visit a zone."""

from collections.abc import Iterator
from typing import NamedTuple

from streamproc_tracking._counting.geometry import outside_zone
from streamproc_tracking._counting.place import Event, PlaceCounter, Positions


class _Visitor(NamedTuple):
    #: The label that it is counted under, or None while its track is too new to be counted.
    label: str | None
    entered: float
    last_inside: float
    #: The label in its `enter`, if that was another.
    entered_as: str | None = None


class ZoneCounter(PlaceCounter):
    def see(self, seen: Positions) -> Iterator[Event]:
        distances = outside_zone(seen.points, self.points(seen.size)).tolist()
        for each, distance in zip(seen.objects, distances, strict=True):
            if each.revised and each.id in self.tracks and self.tracks[each.id][0] is None and distance:
                del self.tracks[each.id]  # Only its first, wrong boxes were in the zone.
            if distance and each.id not in self.tracks:
                continue
            label, entered, last_inside, entered_as = _Visitor(
                *self.tracks.get(each.id, (None, seen.clock, seen.clock))
            )
            if label is None and each.settled:
                self._count(label := each.label, 1)
                yield {"type": "enter", "id": each.id, "label": label, "ago": seen.clock - entered}
            elif label is not None and label != each.label:
                self._count(label, -1)
                self._count(each.label, 1)
                label, entered_as = each.label, entered_as or label
            self.tracks[each.id] = label, entered, last_inside if distance else seen.clock, entered_as
            if distance > each.margin and label is not None:
                yield from self.end(each.id)

    def end(self, id: int) -> Iterator[Event]:
        label, entered, last_inside, entered_as = _Visitor(*self.tracks.pop(id))
        if label is not None:
            self.add(label, "inside", -1)
            event = {"type": "leave", "id": id, "label": label, "seconds": round(last_inside - entered, 3)}
            yield event if entered_as in (None, label) else event | {"entered_as": entered_as}

    def withdraw(self, id: int) -> Iterator[Event]:
        for event in self.end(id):
            self.add(event["label"], "entered", -1)
            yield event | {"withdrawn": True}

    def _count(self, label: str, amount: int) -> None:
        self.add(label, "inside", amount)
        self.add(label, "entered", amount)

"""Turns one stream's tracks into events at its lines and zones, and keeps their counts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from streamproc_tracking._counting.places import (
    Places,
    against_line,
    in_fractions,
    outside_zone,
)
from streamproc_tracking._types import Floats

#: How far an object must go past a line, or out of a zone, as a share of its size. Swaying stays within it.
_MARGIN = 0.2
#: Labels that are counted apart at one place. A client's class numbers are not bounded.
_MAX_LABELS = 100
_RECALLED = 256

Event = dict[str, Any]


class Positions(NamedTuple):
    """One frame's tracks, with a row in each field for each."""

    ids: list[int]
    labels: list[str]
    #: The bottom centres of their boxes.
    feet: Floats
    margins: list[float]
    #: Seconds on a clock that never goes back.
    clock: float


@dataclass
class _PlaceCounter:
    corners: list[list[float]]
    totals: dict[str, int]
    by_label: dict[str, dict[str, int]] = field(default_factory=dict)
    #: What is remembered of each track, by ID, as the fields of a `_Passer` or a `_Visitor`.
    tracks: dict[int, tuple[Any, ...]] = field(default_factory=dict)

    def _add(self, label: str, count: str, amount: int = 1) -> None:
        self.totals[count] += amount
        if label in self.by_label or len(self.by_label) < _MAX_LABELS:
            self.by_label.setdefault(label, dict.fromkeys(self.totals, 0))[count] += amount


class _Passer(NamedTuple):
    label: str
    #: The side on which it last was beyond the margin, or first was seen.
    was_in: bool
    distance: float
    along: float
    #: Whether it last changed sides between the line's ends, and not around one.
    through: bool


class _LineCounter(_PlaceCounter):
    def see(self, seen: Positions, corners: Floats) -> Iterator[Event]:
        distances, alongs = (each.tolist() for each in against_line(seen.feet, corners))
        for id, label, margin, distance, along in zip(
            seen.ids, seen.labels, seen.margins, distances, alongs, strict=True
        ):
            is_in = distance > 0
            last = _Passer(*self.tracks.get(id, (label, is_in, distance, along, False)))
            was_in, through = last.was_in, last.through
            if is_in != (last.distance > 0):
                share = last.distance / (last.distance - distance)
                through = 0 <= last.along + share * (along - last.along) <= 1
            if is_in != was_in and abs(distance) > margin:
                was_in = is_in
                if through:
                    yield self._cross(id, label, is_in)
            self.tracks[id] = label, was_in, distance, along, through

    def end(self, id: int) -> Iterator[Event]:
        # At a door, people vanish just past the line.
        last = _Passer(*self.tracks.pop(id))
        if last.through and last.was_in != (last.distance > 0):
            yield self._cross(id, last.label, not last.was_in)

    def _cross(self, id: int, label: str, inwards: bool) -> Event:
        self._add(label, way := "in" if inwards else "out")
        return {"type": way, "id": id, "label": label}


class _Visitor(NamedTuple):
    #: As it entered, so that it leaves the count that it joined.
    label: str
    entered: float
    last_inside: float


class _ZoneCounter(_PlaceCounter):
    def see(self, seen: Positions, corners: Floats) -> Iterator[Event]:
        distances = outside_zone(seen.feet, corners).tolist()
        for id, label, margin, distance in zip(seen.ids, seen.labels, seen.margins, distances, strict=True):
            if distance > margin and id in self.tracks:
                yield from self.end(id)
            elif distance == 0 and id in self.tracks:
                self.tracks[id] = *self.tracks[id][:2], seen.clock
            elif distance == 0:
                self.tracks[id] = label, seen.clock, seen.clock
                self._add(label, "inside")
                self._add(label, "entered")
                yield {"type": "enter", "id": id, "label": label}

    def end(self, id: int) -> Iterator[Event]:
        visitor = _Visitor(*self.tracks.pop(id))
        self._add(visitor.label, "inside", -1)
        seconds = round(visitor.last_inside - visitor.entered, 3)
        yield {"type": "leave", "id": id, "label": visitor.label, "seconds": seconds}


@dataclass
class StreamCounter:
    lines: dict[str, _LineCounter] = field(default_factory=dict)
    zones: dict[str, _ZoneCounter] = field(default_factory=dict)
    #: How many there have been. An event's number is part of its key.
    events: int = 0
    #: The latest, for a client that takes over from one that never read them.
    recent: list[Event] = field(default_factory=list)
    #: The last frame's time, and how far the stream's time has gone back in all.
    time: float = 0.0
    gone_back: float = 0.0
    #: The last picture's width and height.
    size: tuple[int, int] | None = None

    def places(self) -> dict[str, _LineCounter | _ZoneCounter]:
        return {**self.lines, **self.zones}

    def set_places(self, lines: Places | None, zones: Places | None) -> None:
        """None keeps those of a kind. A name that stays keeps its counts."""
        if lines is not None:
            self.lines = {
                name: self.lines.get(name) or _LineCounter([], {"in": 0, "out": 0}) for name in lines
            }
            for name, line in self.lines.items():
                if line.corners != lines[name]:
                    # A line that is moved over somebody has not been crossed.
                    line.corners, line.tracks = lines[name], {}
        if zones is not None:
            self.zones = {
                name: self.zones.get(name) or _ZoneCounter([], {"inside": 0, "entered": 0}) for name in zones
            }
            for name, zone in self.zones.items():
                zone.corners = zones[name]

    def start_from(self, counts: dict[str, dict[str, int]]) -> None:
        """Take the running totals from an earlier session's `counts`. Who is inside is seen afresh."""
        for name, place in self.places().items():
            for count, value in counts.get(name, {}).items():
                if not 0 <= value < 2**53:
                    raise ValueError(f"the count {count!r:.40} of {name!r} cannot be {value}")
                if count in place.totals and count != "inside":
                    place.totals[count] = value

    def count(self, result: dict[str, Any], size: tuple[int, int] | None, time: float, uid: str) -> None:
        """Add the events of a frame's result to it, and the counts."""
        if not (places := self.places()):
            return
        self.gone_back += max(self.time - time, 0)
        if size and size != self.size:
            for line in self.lines.values():
                line.tracks.clear()  # Every box has jumped.
        self.time, self.size = time, size or self.size
        seen = self._sighting(result["tracks"])
        times = {"time": time} | ({"wall_time": result["wall_time"]} if "wall_time" in result else {})
        result["events"] = []
        for name, place in places.items():
            corners = np.array(place.corners) * (
                self.size if self.size and in_fractions(place.corners) else 1
            )
            ended = [event for id in result["ended"] if id in place.tracks for event in place.end(id)]
            for event in [*ended, *place.see(seen, corners)]:
                self.events += 1
                result["events"].append({"key": f"{uid}-{self.events}", "name": name, **event, **times})
        if result["events"]:
            self.recent = [*self.recent, *map(dict, result["events"])][-_RECALLED:]
        result["counts"] = {name: dict(place.totals) for name, place in places.items()}
        result["label_counts"] = {
            name: {label: dict(counts) for label, counts in place.by_label.items()}
            for name, place in places.items()
        }

    def _sighting(self, tracks: list[dict[str, Any]]) -> Positions:
        x1, y1, x2, y2 = np.array([track["box"] for track in tracks]).reshape(-1, 4).T
        feet = np.stack([(x1 + x2) / 2, y2], axis=1)
        if self.size:
            # Feet below the picture count as just within it, where a zone can reach.
            feet = feet.clip(0.5, np.array(self.size) - 0.5)
        return Positions(
            ids=[track["id"] for track in tracks],
            labels=[track["label"] for track in tracks],
            feet=feet,
            margins=(_MARGIN * np.sqrt(np.abs((x2 - x1) * (y2 - y1)))).tolist(),
            clock=self.time + self.gone_back,
        )

    def snapshot(self) -> dict[str, Any]:
        lines, zones = (
            {name: _copy(vars(each)) for name, each in kind.items()} for kind in (self.lines, self.zones)
        )
        return vars(self) | {"lines": lines, "zones": zones}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        counter = cls(**saved)
        counter.lines = {name: _LineCounter(**_copy(line)) for name, line in saved.get("lines", {}).items()}
        counter.zones = {name: _ZoneCounter(**_copy(zone)) for name, zone in saved.get("zones", {}).items()}
        return counter


def count_entries(result: dict[str, Any]) -> int:
    """The events and the counts by label that `StreamCounter.count` has added to a result."""
    by_label = sum(map(len, result.get("label_counts", {}).values()))
    return by_label + len(result.get("events", ())) + len(result.get("recalled", ()))


def _copy(fields: dict[Any, Any]) -> dict[Any, Any]:
    """Only dicts are changed in place, and a deep copy would cost more than all else in a snapshot."""
    return {key: _copy(value) if isinstance(value, dict) else value for key, value in fields.items()}

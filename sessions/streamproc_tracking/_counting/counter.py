"""Turns one stream's tracks into events at its lines and zones, and keeps their counts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from streamproc_tracking._counting.geometry import Places, Size, check_in_view, check_together, check_units
from streamproc_tracking._counting.ground_point import GroundPoint
from streamproc_tracking._counting.lines import LineCounter
from streamproc_tracking._counting.place import MAX_LABELS, Event, PlaceCounter, Positions, Standing
from streamproc_tracking._counting.zones import ZoneCounter
from streamproc_tracking._types import Rows

#: How far an object must go past a line, or out of a zone, as a share of its size. Swaying stays within it.
_MARGIN = 0.2
_RECALLED = 256
#: Tracks that end after a longer gap between frames, as in an outage, are dated at the frame before it.
_GAP_SECONDS = 3.0


class TrackedObject(NamedTuple):
    """A track as the counter takes it."""

    id: int
    label: str
    #: Its last box as the detector gave it, in the first picture's pixels, and the track's age then.
    box: list[float]
    age: float
    #: Whether it has been seen often enough for its label to be believed.
    settled: bool


@dataclass
class StreamCounter:
    """Snapshots store these fields."""

    lines: dict[str, PlaceCounter] = field(default_factory=dict)
    zones: dict[str, PlaceCounter] = field(default_factory=dict)
    #: By track ID.
    ground: dict[int, GroundPoint] = field(default_factory=dict)
    #: How many events there have been. An event's number is part of its key.
    events: int = 0
    #: The latest events, for a client that takes over from one that never read them.
    recent: list[Event] = field(default_factory=list)
    #: The last frame's times, and how far the stream's time has gone back in all.
    time: float = 0.0
    wall_time: float | None = None
    gone_back: float = 0.0
    #: The last picture's size, and the first one's.
    size: Size | None = None
    first_size: Size | None = None

    def places(self) -> dict[str, PlaceCounter]:
        return self.lines | self.zones

    def current_corners(self) -> Places:
        return {name: place.corners_at(self.size) for name, place in self.places().items()}

    def check(self, frames: list[tuple[Places | None, Places | None, Size | None, Rows | None]]) -> None:
        """Raise ValueError if the places do not fit frames with these lines, zones, sizes and bare boxes."""
        lines = {name: line.corners for name, line in self.lines.items()}
        zones = {name: zone.corners for name, zone in self.zones.items()}
        checked = {name: place.corners for name, place in self.places().items() if place.drawn_on}
        size = self.size
        for new_lines, new_zones, new_size, boxes in frames:
            lines = lines if new_lines is None else new_lines
            zones = zones if new_zones is None else new_zones
            check_together(lines, zones)
            if size := new_size or size:
                for name, corners in (lines | zones).items():
                    if checked.get(name) != corners:
                        check_in_view(name, corners, size)
                        checked[name] = corners
            elif (lines or zones) and boxes is not None and len(boxes):
                check_units(lines | zones, boxes)

    def set_places(self, lines: Places | None, zones: Places | None) -> list[Event]:
        """Replace those that are not None, and give the removed ones' last events. Counts go by name."""
        if lines is None and zones is None:
            return []
        before = self.places()
        if lines is not None:
            self.lines = {
                name: self.lines.get(name) or LineCounter([], {"in": 0, "out": 0}) for name in lines
            }
        if zones is not None:
            self.zones = {
                name: self.zones.get(name) or ZoneCounter([], {"inside": 0, "entered": 0}) for name in zones
            }
        places = self.places()
        for name, corners in ((lines or {}) | (zones or {})).items():
            if (place := places[name]).corners != corners:
                place.corners, place.drawn_on = corners, None
                if name in self.lines:
                    place.tracks = {}  # A line that is moved over somebody has not been crossed.
        removed = {name: place for name, place in before.items() if places.get(name) is not place}
        return [
            {"name": name, **event}
            for name, place in removed.items()
            for id in [*place.tracks]
            for event in place.end(id)
        ]

    def start_from(self, counts: dict[str, Any], label_counts: dict[str, Any]) -> None:
        """Take the running totals of an earlier session. Who is inside is seen afresh."""
        for name, place in self.places().items():
            place.totals = _carried(place.totals, counts.get(name, {}), name)
            labels = [*label_counts.get(name, {}).items()][:MAX_LABELS]
            place.by_label = {label[:100]: _carried(place.totals, given, name) for label, given in labels}

    def set_frame(self, time: float, wall_time: float | None, size: Size | None) -> float:
        """Go on to a frame with a picture or boxes, and give the seconds since the last."""
        step = time - self.time
        self.gone_back += max(-step, 0)
        self.time, self.wall_time, self.size = time, wall_time, size or self.size
        self.first_size = self.first_size or size
        return step

    def count(
        self, objects: list[TrackedObject], ended: list[int], unwanted: list[int], step: float
    ) -> list[Event]:
        """The events of a frame. `unwanted` tracks go on, but their labels are no longer counted."""
        if not (places := self.places()):
            self.ground.clear()
            return []
        seen, events = self._positions(objects, step), []
        for name, place in places.items():
            gone = [event for id in ended if id in place.tracks for event in place.end(id)]
            gone = [event | {"ago": step} for event in gone] if step > _GAP_SECONDS else gone
            gone += [event for id in unwanted if id in place.tracks for event in place.withdraw(id)]
            events += [{"name": name, **event} for event in [*gone, *place.see(seen)]]
        for id in [*ended, *unwanted]:
            self.ground.pop(id, None)
        return events

    def report(self, events: Iterable[Event], uid: str) -> dict[str, Any]:
        """The fields that a result gains: these events with their keys and times, and the counts."""
        numbered = []
        for event in events:
            self.events += 1
            ago = event.pop("ago", 0)
            times = {"time": self.time - ago} | (
                {} if self.wall_time is None else {"wall_time": self.wall_time - ago}
            )
            numbered.append({"key": f"{uid}-{self.events}", **event, **times})
        if numbered:
            self.recent = [*self.recent, *map(dict, numbered)][-_RECALLED:]
        if not (places := self.places()) and not numbered:
            return {}
        return {
            "events": numbered,
            "counts": {name: dict(place.totals) for name, place in places.items()},
            "label_counts": {name: _copy(place.by_label) for name, place in places.items()},
        }

    def _positions(self, objects: list[TrackedObject], step: float) -> Positions:
        across, down = (
            np.divide(self.size, self.first_size).tolist() if self.size and self.first_size else (1, 1)
        )
        standing, points = [], []
        for id, label, box, age, settled in objects:
            if ground := self.ground.get(id):
                ground.see(box, age)
            else:
                ground = self.ground[id] = GroundPoint.start(box, age)
            margin = _MARGIN * ground.scale * (across * down) ** 0.5
            standing.append(Standing(id, label, margin, settled and not ground.disputed, ground.revised))
            points.append((ground.x.smooth * across, ground.y.smooth * down))
        feet = np.array(points).reshape(-1, 2)
        if self.size:
            # Feet below the picture count as just within it, where a zone can reach.
            feet = feet.clip(0.5, np.array(self.size) - 0.5)
        return Positions(standing, feet, self.size, self.time + self.gone_back, step)

    def snapshot(self) -> dict[str, Any]:
        return vars(self) | {
            "lines": {name: _copy(vars(line)) for name, line in self.lines.items()},
            "zones": {name: _copy(vars(zone)) for name, zone in self.zones.items()},
            "ground": {id: point.snapshot() for id, point in self.ground.items()},
        }

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        counter = cls(**saved)
        counter.lines = {name: LineCounter(**_copy(line)) for name, line in saved.get("lines", {}).items()}
        counter.zones = {name: ZoneCounter(**_copy(zone)) for name, zone in saved.get("zones", {}).items()}
        for place in counter.places().values():
            # Version 2 lacks this. Its running streams are not refused for their places now.
            place.drawn_on = place.drawn_on or counter.size
        counter.ground = {id: GroundPoint.restore(point) for id, point in saved.get("ground", {}).items()}
        return counter


def count_entries(result: dict[str, Any]) -> int:
    """How many events and counts by label a result holds."""
    by_label = sum(map(len, result.get("label_counts", {}).values()))
    return by_label + len(result.get("events", ())) + len(result.get("recalled", ()))


def _carried(fields: dict[str, int], given: dict[str, int], name: str) -> dict[str, int]:
    for count, value in given.items():
        if not 0 <= value < 2**53:
            raise ValueError(f"the count {count!r:.40} of {name!r} cannot be {value}")
    return {count: 0 if count == "inside" else given.get(count, 0) for count in fields}


def _copy(fields: dict[Any, Any]) -> dict[Any, Any]:
    """Copies nested dicts only. Nothing else is changed in place, and a deep copy would be slow."""
    return {key: _copy(value) if isinstance(value, dict) else value for key, value in fields.items()}

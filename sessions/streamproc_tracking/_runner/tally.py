"""The client's own record of one source's counts, which outlives a session and, in a file, the process."""

import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from streamproc import SetupError
from streamproc_tracking._runner.store import CountStore, Event, OpenVisit, SourceProgress
from streamproc_tracking._runner.totals import IntervalTotals

#: Events are committed at once. The time watched, and that of visits that go on, is committed this often.
_COMMIT_SECONDS = 2.0
#: While the store fails, as on a full disk, this many events wait in memory.
_MAX_UNSAVED = 100_000
#: A gap between frames of over this many seconds, and this many of the source's steps, was not watched.
_GAP_SECONDS, _GAP_STEPS = 3.0, 3


class SourceTally:
    def __init__(self, name: str, store: CountStore, is_camera: bool, say: Callable[[str], None]) -> None:
        self._name, self._store, self._is_camera, self._say = name, store, is_camera, say
        if not is_camera:
            store.forget_recording(name)  # It is tracked from its start again.
        self.progress = (store.progress().get(name) if is_camera else None) or SourceProgress()
        #: Whether a later process can carry on from this tally.
        self.is_kept = is_camera and store.path is not None
        #: Why the last commit failed, if it did.
        self.problem = ""
        self._totals = IntervalTotals(store.interval) if store.interval else None
        self._unsaved: deque[Event] = deque(maxlen=_MAX_UNSAVED)
        self._commit_at = 0.0
        self._wall_time: float | None = None

    def carried_options(self) -> dict[str, Any]:
        """The options with which a new session carries on from here."""
        done = self.progress
        counts = {"counts": done.counts, "label_counts": done.label_counts} if done.counts else {}
        return counts | ({"first_id": done.next_id} if done.next_id > 1 else {})

    def begin_session(self, uid: str | None) -> None:
        self.progress.uid, self.progress.last_key = uid, None
        self.commit()

    def take(self, result: dict[str, Any], frame: dict[str, Any] | None = None, fps: float = 1.0) -> None:
        done, before = self.progress, self.progress.counts
        # An earlier process may have died before it read the last of the recalled events.
        recalled = result.get("recalled", [])
        keys = [event["key"] for event in recalled]
        events = recalled[keys.index(done.last_key) + 1 if done.last_key in keys else 0 :] + result.get(
            "events", []
        )
        done.last_key = events[-1]["key"] if events else done.last_key
        ids = [each["id"] for each in (*result["tracks"], *events)]
        done.next_id = max(done.next_id, max(ids, default=0) + 1)
        done.counts, done.label_counts = result.get("counts", {}), result.get("label_counts", {})
        for event in events:
            self._count(event)
            # A zone that has just been removed is no longer in the counts.
            counts = done.counts.get(event["name"]) or _emptied(before.get(event["name"], {}))
            self._unsaved.append({"camera": self._name, **event, "counts": counts})
        if frame:
            self._watch(result["tracks"], frame, fps)
        if ((events or done.counts != before) and not self.problem) or time.monotonic() >= self._commit_at:
            self.commit()

    def end_visits(self) -> dict[str, Any] | None:
        """The result that a session would have given at its close, for one that was lost or given up."""
        done = self.progress
        events: list[Event] = []
        for visit in done.visits.values():
            enter = visit.enter
            times = {name: enter[name] + visit.seconds for name in ("time", "wall_time") if name in enter}
            leave: Event = {
                "key": f"{enter['key']}.left",
                "type": "leave",
                "seconds": round(visit.seconds, 3),
            }
            events.append(enter | leave | times)
        if not events:
            return None
        result = {"tracks": [], "ended": sorted({event["id"] for event in events}), "detected": False}
        by_label = {
            place: {label: _emptied(counts) for label, counts in labels.items()}
            for place, labels in done.label_counts.items()
        }
        counts = {place: _emptied(counts) for place, counts in done.counts.items()}
        return result | {"events": events, "counts": counts, "label_counts": by_label}

    def commit(self) -> None:
        rows = self._totals.rows if self._totals else {}
        self._commit_at = time.monotonic() + _COMMIT_SECONDS
        try:
            self._store.commit(self._name, self.progress if self._is_camera else None, rows, [*self._unsaved])
        except SetupError as error:
            if self.problem != str(error):
                self._say(f"{error}; up to {_MAX_UNSAVED:,} events wait in memory until it works again")
            self.problem = str(error)
        else:
            self.problem = ""
            rows.clear()
            self._unsaved.clear()

    def _count(self, event: Event) -> None:
        visits, key = self.progress.visits, f"{event['id']} {event['name']}"
        if event["type"] == "enter":
            visits[key] = OpenVisit(dict(event))
            return
        visit = visits.pop(key, None) if event["type"] == "leave" else None
        if not self._totals or "wall_time" not in event or event.get("withdrawn"):
            return
        place, label, wall_time = event["name"], event["label"], event["wall_time"]
        if event["type"] == "leave":
            entered = visit.enter["wall_time"] if visit else wall_time - event["seconds"]
            self._totals.add_visit(place, label, entered, event["seconds"], has_left=True)
        elif event["type"] in ("in", "out"):
            self._totals.add_crossing(place, label, event["type"], wall_time)

    def _watch(self, tracks: list[dict[str, Any]], frame: dict[str, Any], fps: float) -> None:
        labels, inside = {each["id"]: each["label"] for each in tracks}, Counter[tuple[str, str]]()
        for visit in self.progress.visits.values():
            if (label := labels.get(visit.enter["id"])) is not None:
                visit.enter["label"] = label
                visit.seconds = max(visit.seconds, frame["time"] - visit.enter["time"])
                inside[visit.enter["name"], label] += 1
        if self._totals:
            last, now = self._wall_time, frame["wall_time"]
            self._wall_time = now
            since = last if last and 0 <= now - last <= max(_GAP_SECONDS, _GAP_STEPS / fps) else now
            for place in self.progress.counts:
                self._totals.add_watching(place, since, now)
            for (place, label), count in inside.items():
                self._totals.note_inside(place, label, count, now)


def _emptied(counts: dict[str, int]) -> dict[str, int]:
    return counts | {"inside": 0} if "inside" in counts else counts

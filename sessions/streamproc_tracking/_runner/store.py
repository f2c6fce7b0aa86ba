"""The SQLite file in which `track` keeps each camera's progress, the totals, and a site's waiting events."""

import contextlib
import itertools
import json
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from streamproc import SetupError
from streamproc_tracking._runner.totals import AMOUNTS, Amounts, IntervalTotals, TotalsKey

Event = dict[str, Any]

_VERSION = 2
_AMOUNTS = [f'"{name}"' for name in AMOUNTS]
_FROM_NOTHING = """
CREATE TABLE waiting (number INTEGER PRIMARY KEY AUTOINCREMENT, receiver TEXT NOT NULL, event TEXT NOT NULL);
CREATE INDEX by_receiver ON waiting (receiver, number);
CREATE TABLE cameras (name TEXT PRIMARY KEY, counts TEXT NOT NULL, keys TEXT NOT NULL);
"""
_FROM_VERSION_1 = f"""
CREATE TABLE progress (source TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE totals (
    start, "end", source, place, label, recorded, {", ".join(_AMOUNTS)},
    PRIMARY KEY (start, "end", source, place, label, recorded)
) WITHOUT ROWID;
"""
_ADD_TOTALS = f"""
INSERT INTO totals VALUES ({", ".join("?" * (6 + len(AMOUNTS)))})
ON CONFLICT (start, "end", source, place, label, recorded) DO UPDATE SET
{", ".join(f"{name} = {name} + excluded.{name}" for name in _AMOUNTS[:-1])}, peak = max(peak, excluded.peak)
"""


class OpenVisit(msgspec.Struct):
    #: The `enter` event, with the track's latest label.
    enter: Event
    #: From then to when its track was last seen.
    seconds: float = 0.0


class SourceProgress(msgspec.Struct):
    """What has been read of a camera's stream. It is stored as JSON."""

    #: The session's, and the key of the last event that came from it.
    uid: str | None = None
    last_key: str | None = None
    next_id: int = 1
    counts: dict[str, dict[str, int]] = {}
    label_counts: dict[str, dict[str, dict[str, int]]] = {}
    #: By the track's ID and the zone's name.
    visits: dict[str, OpenVisit] = {}


class CountStore:
    """Any thread may use it, and only one process. Trouble with the file raises `SetupError`."""

    def __init__(self, path: Path | None = None, interval: int | None = None) -> None:
        """Without a path it is in memory. Without an `interval`, in seconds, no totals are added to it."""
        self.path, self.interval, self._lock = path, interval, threading.RLock()
        try:
            self._db = sqlite3.connect(path or ":memory:", timeout=0, check_same_thread=False)
            self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            self._upgrade()
            # A commit then outlives the process, and no camera waits for the disk.
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        except sqlite3.Error as error:
            in_use = f"another `streamproc track` is running with {path}"
            raise SetupError(in_use if "locked" in str(error) else f"cannot use {path}: {error}") from None

    def _upgrade(self) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        is_empty = not self._db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
        if version == _VERSION:
            return
        if not (is_empty or version == 1):
            raise sqlite3.DatabaseError(f"it has format {version}, and this release reads up to {_VERSION}")
        with self._db as db:
            db.executescript(f"BEGIN; {_FROM_NOTHING * is_empty} {_FROM_VERSION_1}")
            for name, counts, keys in db.execute("SELECT * FROM cameras").fetchall():
                # A key is the session's uid, a hyphen and a number.
                key = (json.loads(keys) or [None])[-1]
                self._save(
                    name, SourceProgress(key and key.rpartition("-")[0], key, counts=json.loads(counts))
                )
            db.execute("DROP TABLE cameras")
            db.execute(f"PRAGMA user_version = {_VERSION}")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise SetupError(f"cannot use {self.path}: {error}") from None

    def progress(self) -> dict[str, SourceProgress]:
        """Of every camera, by name."""
        with self._transaction() as db:
            rows = db.execute("SELECT * FROM progress").fetchall()
        return {name: msgspec.json.decode(text, type=SourceProgress) for name, text in rows}

    def commit(
        self,
        source: str,
        progress: SourceProgress | None,
        totals: Mapping[TotalsKey, Amounts],
        events: list[Event],
    ) -> None:
        """All of it or nothing, so that no crash counts an event twice. A recording has no `progress`."""
        with self._transaction() as db:
            if progress is not None:
                self._save(source, progress)
            for (start, end, place, label), row in totals.items():
                key = [start, end, source, place, label, progress is None]
                db.execute(_ADD_TOTALS, key + [row[name] for name in AMOUNTS])
            self._queue(events)

    def _save(self, source: str, progress: SourceProgress) -> None:
        self._db.execute(
            "REPLACE INTO progress VALUES (?, ?)", [source, msgspec.json.encode(progress).decode()]
        )

    def _queue(self, events: list[Event]) -> None:
        """A site's outbox keeps the events for its receivers here, as the last step of a commit."""

    def forget_recording(self, source: str) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM totals WHERE source = ? AND recorded", [source])

    def has_totals(self) -> bool:
        with self._transaction() as db:
            return db.execute("SELECT 1 FROM totals LIMIT 1").fetchone() is not None

    def totals(self) -> Iterator[tuple[str, TotalsKey, Amounts]]:
        """Each row with its source, in order. Visits that have not ended are counted as far as they go."""
        assert self.interval
        with self._transaction() as db:
            rows, progress = db.execute("SELECT * FROM totals").fetchall(), self.progress()
        for source, each in progress.items():
            ongoing = IntervalTotals(self.interval)
            for visit in each.visits.values():
                enter = visit.enter
                ongoing.add_visit(
                    enter["name"], enter["label"], enter["wall_time"], visit.seconds, has_left=False
                )
            for (start, end, place, label), row in ongoing.rows.items():
                rows.append((start, end, source, place, label, False, *(row[name] for name in AMOUNTS)))
        for (start, end, source, place, label), same in itertools.groupby(sorted(rows), lambda row: row[:5]):
            *summed, peaks = zip(*(row[6:] for row in same), strict=True)
            amounts = zip(AMOUNTS, [*map(sum, summed), max(peaks)], strict=True)
            yield source, TotalsKey(start, end, place, label), defaultdict(float, amounts)

"""What a site keeps on disk: the events that each receiver lacks, and each camera's last counts."""

import contextlib
import json
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from streamproc import SetupError

Event = dict[str, Any]

_VERSION = 1
#: Keys that are remembered for each camera. It is more than a stream recalls after an adoption.
_KEYS = 512
_SCHEMA = f"""
BEGIN;
CREATE TABLE waiting (number INTEGER PRIMARY KEY AUTOINCREMENT, receiver TEXT NOT NULL, event TEXT NOT NULL);
CREATE INDEX by_receiver ON waiting (receiver, number);
CREATE TABLE cameras (name TEXT PRIMARY KEY, counts TEXT NOT NULL, keys TEXT NOT NULL);
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class EventOutbox:
    """Any thread may use it, and only one process. Trouble with the file raises `SetupError`."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._limits: Mapping[str, int] = {}
        self._dropped: Counter[str] = Counter()
        try:
            self._db = sqlite3.connect(path, timeout=0, check_same_thread=False)
            self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            if not self._db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                self._db.executescript(_SCHEMA)
            if (version := self._db.execute("PRAGMA user_version").fetchone()[0]) != _VERSION:
                raise sqlite3.DatabaseError(f"it has format {version}, and this release reads {_VERSION}")
            # A commit outlives the process, and costs a camera no wait for the disk.
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            counted = self._db.execute("SELECT receiver, count(*) FROM waiting GROUP BY receiver")
            self._waiting: Counter[str] = Counter(dict(counted.fetchall()))
        except sqlite3.Error as error:
            in_use = f"another `streamproc track` is running this site: {path} is in use"
            other = f'cannot use {path}: {error}; state = "FILE" in the site file moves it'
            raise SetupError(in_use if "locked" in str(error) else other) from None

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            before = self._waiting.copy(), self._dropped.copy()
            try:
                with self._db:
                    yield self._db
            except sqlite3.Error as error:
                self._waiting, self._dropped = before
                raise SetupError(f"cannot use {self._path}: {error}") from None

    def address_to(self, limits: Mapping[str, int]) -> None:
        """The receivers of events from now on, and how many may wait for each."""
        self._limits = limits

    def add(self, camera: str, events: list[Event], counts: dict[str, Any]) -> None:
        """Queue those of the events that are new. A full backlog loses its oldest."""
        with self._transaction() as db:
            row = db.execute("SELECT keys FROM cameras WHERE name = ?", [camera]).fetchone()
            keys = json.loads(row[0]) if row else []
            new = {event["key"]: json.dumps(event) for event in events if event["key"] not in keys}
            keys = json.dumps([*keys, *new][-_KEYS:])
            db.execute("REPLACE INTO cameras VALUES (?, ?, ?)", [camera, json.dumps(counts), keys])
            for receiver, limit in self._limits.items():
                rows = [(receiver, text) for text in new.values()]
                db.executemany("INSERT INTO waiting (receiver, event) VALUES (?, ?)", rows)
                over = max(0, self._waiting[receiver] + len(rows) - limit)
                oldest = "SELECT number FROM waiting WHERE receiver = ? ORDER BY number LIMIT ?"
                db.execute(f"DELETE FROM waiting WHERE number IN ({oldest})", [receiver, over])
                self._waiting[receiver] += len(rows) - over
                self._dropped[receiver] += over

    def counts(self, camera: str) -> dict[str, Any]:
        with self._transaction() as db:
            row = db.execute("SELECT counts FROM cameras WHERE name = ?", [camera]).fetchone()
        return json.loads(row[0]) if row else {}

    def oldest(self, receiver: str, count: int) -> dict[int, Event]:
        """By number, for `delivered`."""
        with self._transaction() as db:
            query = "SELECT number, event FROM waiting WHERE receiver = ? ORDER BY number LIMIT ?"
            return {number: json.loads(text) for number, text in db.execute(query, [receiver, count])}

    def delivered(self, receiver: str, up_to: int) -> None:
        with self._transaction() as db:
            gone = db.execute("DELETE FROM waiting WHERE receiver = ? AND number <= ?", [receiver, up_to])
            self._waiting[receiver] -= gone.rowcount

    def waiting(self) -> Counter[str]:
        with self._lock:
            return +self._waiting

    def dropped(self) -> Counter[str]:
        """Since this process began."""
        with self._lock:
            return +self._dropped

"""The events that each receiver lacks. They are queued in the same commit as the counts that they changed."""

import json
import threading
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from streamproc_tracking._runner.store import CountStore, Event


class BacklogLimit(NamedTuple):
    events: float
    bytes: float


class EventOutbox(CountStore):
    def __init__(self, path: Path, interval: int | None = None) -> None:
        super().__init__(path, interval)
        #: The receivers of events from now on.
        self.limits: Mapping[str, BacklogLimit] = {}
        #: Notified when events have been queued.
        self.news = threading.Condition(self._lock)
        self._dropped: Counter[str] = Counter()
        self._count_waiting()

    def _count_waiting(self) -> None:
        with self._transaction() as db:
            query = "SELECT receiver, count(*), sum(length(event)) FROM waiting GROUP BY receiver"
            rows = db.execute(query).fetchall()
        self._waiting, self._bytes = (Counter({row[0]: row[column] for row in rows}) for column in (1, 2))

    def _queue(self, events: list[Event]) -> None:
        """A backlog that is over its limit loses its oldest events."""
        texts = [json.dumps(event) for event in events]
        added, added_bytes, dropped = Counter[str](), Counter[str](), Counter[str]()
        for receiver, limit in self.limits.items() if texts else ():
            self._db.executemany(
                "INSERT INTO waiting (receiver, event) VALUES (?, ?)", [(receiver, x) for x in texts]
            )
            added[receiver], added_bytes[receiver] = len(texts), sum(map(len, texts))
            while (
                self._waiting[receiver] + added[receiver] > limit.events
                or self._bytes[receiver] + added_bytes[receiver] > limit.bytes
            ):
                added_bytes[receiver] -= self._delete(self._oldest(receiver, 1, 0))[1]
                added[receiver] -= 1
                dropped[receiver] += 1
        # The sums in memory change only once the commit has succeeded.
        self._db.commit()
        self._waiting.update(added)
        self._bytes.update(added_bytes)
        self._dropped.update(dropped)
        if texts:
            self.news.notify_all()

    def oldest(self, receiver: str, count: int, skip: int = 0) -> dict[int, Event]:
        """By number, for `remove`."""
        with self._transaction():
            return {number: json.loads(text) for number, text in self._oldest(receiver, count, skip).items()}

    def remove(self, receiver: str, numbers: Collection[int]) -> None:
        with self._lock:
            with self._transaction():
                count, size = self._delete(numbers)
            self._waiting[receiver] -= count
            self._bytes[receiver] -= size

    def _oldest(self, receiver: str, count: int, skip: int) -> dict[int, str]:
        query = "SELECT number, event FROM waiting WHERE receiver = ? ORDER BY number LIMIT ? OFFSET ?"
        return dict(self._db.execute(query, [receiver, count, skip]))

    def _delete(self, numbers: Collection[int]) -> tuple[int, int]:
        """Gives how many of these events were still there, and their bytes."""
        rows = f"FROM waiting WHERE number IN ({','.join(map(str, numbers))})"
        count, size = self._db.execute(f"SELECT count(*), total(length(event)) {rows}").fetchone()
        self._db.execute(f"DELETE {rows}")
        return count, int(size)

    def resend(self, receiver: str, events: list[Event]) -> None:
        """Queue events for one receiver only."""
        with self._transaction() as db:
            rows = [(receiver, json.dumps(event)) for event in events]
            db.executemany("INSERT INTO waiting (receiver, event) VALUES (?, ?)", rows)
        with self.news:
            self._count_waiting()
            self.news.notify_all()

    def waiting(self) -> Counter[str]:
        with self._lock:
            return +self._waiting

    def dropped(self) -> Counter[str]:
        """Since this process began."""
        with self._lock:
            return +self._dropped

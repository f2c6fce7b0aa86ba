"""Counts tracks into SQLite, each exactly once, even when a worker is killed.

    streamproc serve count=examples/count_tracks.py:CountTracks --set count.database=counts.sqlite
    sqlite3 counts.sqlite 'SELECT camera, label, count(*) FROM tracks GROUP BY 1, 2'

A replay runs `process` again, so `UPDATE ... SET n = n + 1` would count twice. A row that is keyed by
`stream.uid` and the track's ID can be written any number of times.
"""

import contextlib
import sqlite3
from typing import Any

import streamproc
from streamproc_tracking import Tracking


class CountTracks(Tracking):
    def __init__(self, device: str, database: str = "counts.sqlite", **settings: Any) -> None:
        super().__init__(device, **settings)
        self.database = database
        self.write("CREATE TABLE IF NOT EXISTS tracks (uid, id, camera, label, PRIMARY KEY (uid, id))", [()])

    async def process(self, stream: streamproc.Stream, frame: Any) -> Any:
        result = await super().process(stream, frame)
        if rows := [(stream.uid, track["id"], stream.id, track["label"]) for track in result["tracks"]]:
            await stream.run_in_thread(self.write, "INSERT OR IGNORE INTO tracks VALUES (?, ?, ?, ?)", rows)
        return result

    def write(self, statement: str, rows: list[tuple]) -> None:
        with contextlib.closing(sqlite3.connect(self.database, timeout=30)) as database, database:
            database.executemany(statement, rows)

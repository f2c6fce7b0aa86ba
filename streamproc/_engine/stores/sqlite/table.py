"""The sessions of one server, in SQLite."""

import contextlib
import logging
import sqlite3
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from streamproc._engine.stores.backend import (
    LARGE_BYTES,
    Change,
    NoOwner,
    SleeperQuery,
    SleepingSession,
    StoreError,
    Wake,
)
from streamproc._engine.stores.sqlite import schema
from streamproc._protocol import manifest
from streamproc._router.record import Record, StoreUsage, StreamName

logger = logging.getLogger("streamproc")

#: SQLite's names for a database in a file that no other process can open, and for one in memory.
TEMPORARY, IN_MEMORY = "", ":memory:"
#: Space that the log, and the file's free pages, may each keep for reuse.
SLACK_BYTES = 4 * 2**20
#: A limit on a file's size, or a quota, shows as a failed write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_TOOBIG)
#: Each statement hands the GIL back and forth with the gateway, so rows go many at a time.
_ROWS_PER_STATEMENT = 200
#: SQLite copies what a statement is given, so this bounds the memory for a large snapshot.
_PARTS_PER_STATEMENT = 64

_SAVE_SESSIONS = """
INSERT INTO sessions VALUES {} ON CONFLICT (uid) DO UPDATE
SET header = excluded.header, checksum = excluded.checksum, snapshot = excluded.snapshot
"""
_SAVE_STREAMS = """
INSERT INTO streams VALUES {} ON CONFLICT (uid) DO UPDATE SET (live, bytes, asleep, held, since, unsaved) =
    (excluded.live, excluded.bytes, excluded.asleep, excluded.held, excluded.since, excluded.unsaved)
"""
_STORED_PARTS = "SELECT uid, group_concat(hex(digest)) FROM parts WHERE uid IN (VALUES {}) GROUP BY uid"
_DELETE_PARTS = """
DELETE FROM parts WHERE rowid IN
(SELECT parts.rowid FROM (VALUES {}) JOIN parts ON (uid, digest) = (column1, column2))
"""
_READ = (
    "SELECT uid, asleep, unsaved, header, checksum, snapshot FROM streams JOIN sessions USING (uid) WHERE "
)
_VISIBLE = "(:space IS NULL OR space = :space) AND :handler IN ('', handler)"
_FOUND = f"{_VISIBLE} AND (asleep OR NOT held) AND (:search = '' OR instr(folded_id, :search))"
_SLEEPERS = f"""
SELECT space, handler, id, uid, live FROM streams WHERE {_FOUND}
AND ({{handler}}, id, space) > (:a, :b, :c) ORDER BY {{handler}}, id, space LIMIT :limit
"""
_COUNT_FOUND = f"SELECT count(*) FROM streams WHERE {_FOUND}"
_COUNT_SLEEPERS = f"SELECT coalesce(sum(asleep), 0) FROM usage WHERE {_VISIBLE}"


class SqliteTable:
    """A `Backend`. By itself it ends with the server; `Folder` makes it last."""

    def __init__(self, name: str, was_closed: bool = True) -> None:
        self._name = name
        # A cached statement would keep copies of the snapshots that it last wrote.
        self._db = db = sqlite3.connect(
            name, isolation_level=None, check_same_thread=False, cached_statements=0
        )
        try:
            schema.set_up(db, name, was_closed)
            self._configure()
            # Some builds overwrite what is deleted, and then a delete needs as much room as the write did.
            db.execute("PRAGMA secure_delete = FAST")
            self._tidy()
            # The time that the server was down does not count against the sessions that it had.
            db.execute("UPDATE streams SET held = 0, since = ? WHERE held", [time.time()])
            ((self._epoch,),) = db.execute("UPDATE runs SET count = count + 1 RETURNING count")
        except BaseException:
            db.close()
            raise

    def _configure(self) -> None:
        self._db.execute("PRAGMA journal_mode = MEMORY")

    def close(self) -> None:
        self._db.close()

    # Reading

    def find(self, names: Sequence[StreamName]) -> list[Record | None]:
        found = {name: self._read("(space, handler, id) = (?, ?, ?)", name) for name in set(names)}
        return [found[name] for name in names]

    def read(self, uid: str) -> Record | None:
        return self._read("uid = ?", [uid])

    def read_parts(self, uid: str, digests: Sequence[bytes]) -> dict[bytes, bytes]:
        query = "SELECT digest, data FROM (VALUES {}) JOIN parts ON (uid, digest) = (column1, column2)"
        with self._translated("read"):
            try:
                return manifest.verified(dict(self._for_rows(query, [(uid, each) for each in digests])))
            except sqlite3.OperationalError:
                raise
            except (sqlite3.DatabaseError, TypeError):
                return {}

    def uids(self) -> list[str]:
        return [uid for (uid,) in self._db.execute("SELECT uid FROM streams")]

    def _read(self, condition: str, values: Sequence[str]) -> Record | None:
        with self._translated("read"):
            try:
                row = self._db.execute(_READ + condition, values).fetchone()
                return row and self._record(*row)
            except sqlite3.OperationalError:
                raise
            except (sqlite3.DatabaseError, *schema.DAMAGE) as error:
                what = "the session %r in %s is damaged (%s); it is skipped, and left in the file"
                logger.error(what, values[-1], self._name, error)
                return None

    def _record(
        self, uid: str, asleep: int, unsaved: bytes, header: bytes, checksum: int, inline: bytes | None
    ) -> Record:
        pieces = "SELECT data FROM pieces WHERE uid = ? ORDER BY number"
        snapshot = [piece for (piece,) in self._db.execute(pieces, [uid])] if inline is None else [inline]
        if schema.checksum(header, snapshot) != checksum:
            raise sqlite3.DatabaseError("its checksum is wrong")
        return Record(*schema.decode_header(header), snapshot, self._epoch)._replace(
            asleep=bool(asleep), unsaved=schema.decode_unsaved(unsaved)
        )

    def usage(self) -> StoreUsage:
        usage = StoreUsage(Counter(), Counter())
        with self._translated("read"):
            for space, handler, size, asleep in self._db.execute("SELECT * FROM usage WHERE bytes"):
                usage.bytes[space, handler] += size
                usage.asleep_by_handler[handler] += asleep
        return usage

    def sleepers(self, query: SleeperQuery) -> tuple[list[SleepingSession], int]:
        terms = query._asdict() | dict(zip("abc", query.after, strict=True))
        # A search reads every row, which an index makes much slower. The plus keeps SQLite from using it.
        page = _SLEEPERS.format(handler="+handler" if query.search else "handler")
        with self._translated("read"):
            rows = self._db.execute(page, terms).fetchall()
            ((total,),) = self._db.execute(_COUNT_FOUND if query.search else _COUNT_SLEEPERS, terms)
        return [SleepingSession(StreamName(*name), uid, bool(live)) for *name, uid, live in rows], total

    def overdue(self, keep_seconds: Mapping[str, float], limit: int) -> list[tuple[str, str]]:
        """The uid and ID of sessions that have been untouched for longer than their handler keeps them."""
        query = "SELECT uid, id FROM streams WHERE handler = ? AND since < ? LIMIT ?"
        with self._translated("read"):
            terms = [(handler, time.time() - keep, limit) for handler, keep in keep_seconds.items()]
            return [row for each in terms for row in self._db.execute(query, each)]

    # Writing

    def write(self, changes: Sequence[Change]) -> set[str]:
        with self._translated("write to"):
            self._make_room(changes)
            self._commit(changes)
        if any(change.to is None or change.size > LARGE_BYTES for change in changes):
            self._tidy(only_if_sparse=True)
        return set()

    def _commit(self, changes: Sequence[Change]) -> None:
        db, now, sessions, streams = self._db, time.time(), [], []
        deleted = [[uid] for uid, _, to in changes if to is None]
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not changes:
                db.execute(f"PRAGMA user_version = {schema.FORMAT_VERSION}")  # always writes a page
            saved = [[uid] for uid, _, to in changes if isinstance(to, Record)]
            self._for_rows("DELETE FROM pieces WHERE uid IN (VALUES {})", deleted + saved)
            self._for_rows("DELETE FROM parts WHERE uid IN (VALUES {})", deleted)
            self._write_parts({uid: to for uid, _, to in changes if isinstance(to, Record)})
            self._for_rows("DELETE FROM sessions WHERE uid IN (VALUES {})", deleted)
            self._for_rows("DELETE FROM streams WHERE uid IN (VALUES {})", deleted)
            released = [[uid] for uid, _, to in changes if isinstance(to, NoOwner)]
            self._for_rows(f"UPDATE streams SET held = 0, since = {now} WHERE uid IN (VALUES {{}})", released)
            for uid, _, to in changes:
                if isinstance(to, Wake):
                    values = msgspec.msgpack.encode(to.unsaved), uid
                    db.execute("UPDATE streams SET asleep = 0, held = 1, unsaved = ? WHERE uid = ?", values)
                elif isinstance(to, Record):
                    header, size = schema.encode_header(to), sum(map(len, to.snapshot))
                    if large := size > LARGE_BYTES:
                        pieces = [(uid, *piece) for piece in enumerate(to.snapshot)]
                        db.executemany("INSERT INTO pieces VALUES (?, ?, ?)", pieces)
                    inline = None if large else b"".join(to.snapshot)
                    sessions.append((uid, header, schema.checksum(header, to.snapshot), inline))
                    size += sum(manifest.sizes(to.snapshot).values())
                    streams.append(
                        schema.stream_row(to.identity, len(header) + size, to.asleep, to.unsaved, now)
                    )
            self._for_rows(_SAVE_SESSIONS, sessions)
            self._for_rows(_SAVE_STREAMS, streams)

    def _write_parts(self, records: Mapping[str, Record]) -> None:
        for uid, digests in self._for_rows(_STORED_PARTS, [[uid] for uid in records]):
            unlisted = (
                set(map(bytes.fromhex, digests.split(","))) - manifest.sizes(records[uid].snapshot).keys()
            )
            self._for_rows(_DELETE_PARTS, [(uid, digest) for digest in unlisted])
        new = [(uid, *part) for uid, record in records.items() for part in record.parts.items()]
        self._for_rows("INSERT OR REPLACE INTO parts VALUES {}", new, _PARTS_PER_STATEMENT)

    def _for_rows(
        self, statement: str, rows: Sequence[Sequence[Any]], at_once: int = _ROWS_PER_STATEMENT
    ) -> list[Any]:
        """Run it with the rows in place of its `{}`."""
        found: list[Any] = []
        for start in range(0, len(rows), at_once):
            some = rows[start : start + at_once]
            places = ", ".join([f"({', '.join('?' * len(some[0]))})"] * len(some))
            found += self._db.execute(statement.format(places), [value for row in some for value in row])
        return found

    @contextlib.contextmanager
    def _translated(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._tidy()
            raise self._failure(
                str(error), getattr(error, "sqlite_errorcode", None) in _NO_ROOM, verb
            ) from None

    def _failure(self, cause: str, full: bool, verb: str = "write to") -> StoreError:
        text = f"the server cannot {verb} its state folder: {cause}"
        return StoreError("full" if full else "other", text, self._name)

    # Space

    def _make_room(self, changes: Sequence[Change]) -> None:
        """Raise `StoreError` if the changes must not be tried."""

    def _free_bytes(self) -> int:
        return sys.maxsize

    def _replaced_bytes(self, uid: str, record: Record) -> int:
        """What writing the record frees."""
        stored = sum(size for (size,) in self._db.execute("SELECT bytes FROM streams WHERE uid = ?", [uid]))
        kept = sum(
            size for digest, size in manifest.sizes(record.snapshot).items() if digest not in record.parts
        )
        return int(max(0, stored - kept))

    def _tidy(self, only_if_sparse: bool = False) -> None:
        """Give the disk back the file's free pages and the log, as far as that can be done now."""
        db = self._db
        with contextlib.suppress(sqlite3.Error):
            free, pages, page_bytes, can_shrink = db.execute(
                "SELECT * FROM pragma_freelist_count, pragma_page_count, pragma_page_size, pragma_auto_vacuum"
            ).fetchone()
            sparse = free * page_bytes > SLACK_BYTES and 4 * free > pages
            if only_if_sparse and not sparse:
                return
            if can_shrink:
                self._shrink(free, page_bytes)
            elif sparse:  # an early file of format 1, which was made without auto_vacuum
                db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        with contextlib.suppress(sqlite3.Error):
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _shrink(self, pages: int, page_bytes: int) -> None:
        """In steps, since each page that is moved needs room in the log first."""
        while pages > 0:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            pages -= (step := min(pages, max(16, self._free_bytes() // page_bytes // 4)))
            self._db.executescript(f"PRAGMA incremental_vacuum({step})")
